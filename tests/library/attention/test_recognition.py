"""Attention written by hand gets the kernels, and gives what its ops give one by one."""

import math

import numpy as np
import pytest

import accy
from accy import nn
from accy.array import tracing
from accy.library.attention.recognition import recognise

LENGTH = 24
RNG = np.random.default_rng(0)
BELOW = np.tri(LENGTH, dtype=bool)
SCATTERED = RNG.random((LENGTH, LENGTH)) < 0.5 * (np.arange(LENGTH) != 3)[:, None]
BIAS = RNG.normal(size=(2, 1, 1, LENGTH))


def spelled_out(scores, axis=-1):
    weights = accy.exp(scores - scores.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def by_positions(q, k, v):
    places = accy.arange(LENGTH)
    return spelled_out(accy.where(places > places[:, None], -math.inf, q @ k.mT / 4)) @ v


def grouped(q, k, v):
    scores = 0.3 * accy.einsum("bgqd,bkd->bqgk", q, k[:, 0]) + np.where(BELOW, 0, -np.inf)[:, None]
    return accy.einsum("bqgk,bkd->bgqd", nn.softmax(scores), v[:, 0])


def in_a_loop(q, k, v):
    return accy.scan(lambda x, _: (accy.checkpoint(by_positions)(x, k, v), None), q, accy.arange(2))[0]


def reused(q, k, v):
    weights = nn.softmax(q @ k.mT)
    return weights @ v + weights[..., :1]


WAYS = {  # With whether it is causal, or None if it is not attention.
    "plain": (lambda q, k, v: nn.softmax(q @ k.mT) @ v, False),
    "by positions": (by_positions, True),
    "grouped": (grouped, True),
    "in a loop": (in_a_loop, True),
    "transposed": (lambda q, k, v: (v.mT @ spelled_out(k @ q.mT * -0.5, -2)).mT, False),
    "mapped": (
        accy.vmap(lambda q, k, v: nn.softmax(accy.where(BELOW, q @ k.mT, -math.inf) + BIAS[0]) @ v),
        True,
    ),
    "a learnt scale and bias": (lambda q, k, v: nn.softmax(k[..., :1].mT + q @ k.mT * v.mean()) @ v, False),
    "an empty row": (lambda q, k, v: nn.softmax(accy.where(SCATTERED, q @ k.mT, -math.inf)) @ v, False),
    "a finite filler": (lambda q, k, v: nn.softmax(accy.where(SCATTERED, q @ k.mT, -2.0)) @ v, False),
    "a finite triangle": (lambda q, k, v: nn.softmax(accy.where(BELOW, q @ k.mT, 0.0)) @ v, False),
    "over the queries": (lambda q, k, v: nn.softmax(q @ k.mT, axis=-2) @ v, None),
    "a crossed total": (
        lambda q, k, v: (e := accy.exp((s := q @ k.mT) - s.max(-1)[..., None])) / e.sum(-1)[..., None, :] @ v,
        None,
    ),
    "reused weights": (reused, None),
}


def composites(program):
    for node in program.nodes:
        if node.params.get("name") == "attention":
            yield node
        for value in node.params.values():
            yield from composites(value) if isinstance(value, type(program)) else ()


@pytest.mark.parametrize("way", WAYS)
def test_the_result_and_the_gradients_are_as_written(way, device):
    function, causal = WAYS[way]
    *arrays, cotangent, direction = np.random.default_rng(1).normal(size=(5, 2, 3, LENGTH, 8))
    found = [x.params["causal"] for x in composites(recognise(tracing.trace(function, *arrays).program))]
    assert found == [causal] * (causal is not None)

    with accy.default_device("reference"):  # Forward mode on this device runs the ops as they are.
        value, slope = map(np.asarray, accy.jvp(function, arrays, [direction] * 3))
    cotangent[np.isnan(value)] = 0
    with accy.default_device(device):
        np.testing.assert_allclose(accy.jit(function)(*arrays), value, atol=1e-12)
        gradients = accy.jit(lambda *xs: accy.vjp(function, *xs)[1](cotangent))(*arrays)
    np.testing.assert_allclose(np.sum(sum(map(np.asarray, gradients)) * direction), np.sum(slope * cotangent))


def test_the_gradient_is_fused_too():
    x = accy.spec(accy.float32, (1, 2, LENGTH, 8))
    program = tracing.trace(accy.grad(lambda x: by_positions(x, x, x).sum()), x).program
    assert "attention_gradient" in [node.params.get("name") for node in program.nodes]
