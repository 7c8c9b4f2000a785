"""Whole programs become PTX with no card, and on a card give the reference's results."""

import numpy as np
import pytest

import accy
from accy import nn
from accy.array import tracing
from accy.backends.cuda.architecture import A100, H100
from accy.backends.plan import Launch, walk
from accy.compiler.pipeline import plan_program


def classifier_gradient(x, w, labels):
    def loss(w):
        return nn.cross_entropy(nn.gelu(nn.layer_norm(x) @ w), labels, reduction="mean")

    return accy.value_and_grad(loss)(w)


def half_attention(x, w, labels):
    heads = x.astype(accy.bfloat16).reshape(2, 2, 17, 40)
    return nn.attention(heads, heads, heads, causal=True).astype(accy.float32)


def loops(x, w, labels):
    def step(state, label):
        state = accy.cond(label % 2 == 0, lambda: state + x[label], lambda: accy.tanh(state))
        return state, state.sum()

    state, sums = accy.scan(step, x[0], labels)
    return accy.while_loop(lambda y: abs(y).sum() > 1, lambda y: y / 2, state), accy.cumulative_sum(sums)


def indexing(x, w, labels):
    return accy.zeros((24, 40)).at[labels].add(x), x.T[::-1].at[3, labels].set(x[:, 0]), accy.sort(x[0])


PROGRAMS = [classifier_gradient, half_attention, loops, indexing]


def arguments():
    rng = np.random.default_rng(0)
    return rng.standard_normal((68, 40), "f"), rng.standard_normal((40, 24), "f"), rng.integers(0, 24, 68)


@pytest.mark.parametrize("architecture", [A100, H100], ids=["sm_80", "sm_90a"])
@pytest.mark.parametrize("function", PROGRAMS)
def test_programs_assemble(assemble, function, architecture):
    plan = plan_program(tracing.trace(function, *arguments()).program, architecture.target)
    kernels = {step.kernel for step in walk(plan.steps) if isinstance(step, Launch)}
    assert len(kernels) > 1
    for kernel in kernels:
        assert ".entry" in assemble(kernel, architecture)


@pytest.mark.parametrize("function", PROGRAMS)
def test_programs_agree_with_the_reference(card, function):
    jitted, tolerance = accy.jit(function), 3e-2 if function is half_attention else 1e-4
    expected = jitted(*(accy.asarray(x, device="reference") for x in arguments()))
    for _ in range(2):
        found = jitted(*(accy.asarray(x, device=card) for x in arguments()))
        for x, y in zip(accy.tree.leaves(found), accy.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(np.asarray(x), np.asarray(y), rtol=tolerance, atol=tolerance)


def test_more_than_two_billion_elements(card, thorough):
    if not thorough:
        pytest.skip("takes 5 GB; run with --thorough")
    x = accy.jit(lambda one: (accy.arange(2**31 + 5) % 251).astype(accy.uint8) + one)(
        accy.ones((), dtype=accy.uint8, device=card)
    )
    assert np.asarray((x + 1)[-3:]).tolist() == [i % 251 + 2 for i in range(2**31 + 2, 2**31 + 5)]
    assert int((x == 1).sum()) == (2**31 + 4) // 251 + 1
