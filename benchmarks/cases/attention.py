"""Attention: causal, masked, written by hand, and decoding from a cache."""

import math

import numpy as np

from benchmarks.case import Work, case

LENGTHS = {"small": (2, 4, 128, 4), "large": (2, 12, 1024, 8), "large_on_gpu": (4, 16, 4096, 16)}
"""The batch, the heads, the length, and the head size in eights."""


def in_both_types(half_tolerance=None, **lengths):
    """Each peer makes one call of its own kernel, which no compiler improves on."""
    lengths["libraries_on_gpu"] = "accy", "torch", "jax"

    def register(make):
        case(
            f"{make.__name__}_bfloat16", dtype="bfloat16", answer="torch", tolerance=half_tolerance, **lengths
        )(make)
        return case(answer="torch", **lengths)(make)

    return register


def heads_of(lib, batch, heads, length, size):
    """In the layout that each library's attention takes."""
    x = lib.rng.standard_normal((batch, heads, length, size), np.float32)
    return lib.array(np.ascontiguousarray(x.swapaxes(1, 2)) if lib.family == "jax" else x)


def attention_of(lib, causal=False):
    """The library's own. It takes `q`, `k`, `v` and perhaps a mask."""
    fused = lib.device != "cpu" and lib.dtype.itemsize == 2 and not lib.exact

    def torch(q, k, v, mask=None):
        backends = lib.xp.nn.attention.SDPBackend
        order = [backends.CUDNN_ATTENTION] * fused + [backends.FLASH_ATTENTION, backends.EFFICIENT_ATTENTION]
        with lib.xp.nn.attention.sdpa_kernel([*order, backends.MATH], set_priority=True):
            grouped = q.shape[1] != k.shape[1]
            return lib.functional.scaled_dot_product_attention(q, k, v, mask, 0, causal, enable_gqa=grouped)

    def jax(q, k, v, mask=None):
        way = "cudnn" if fused else "xla"
        return lib.nn.dot_product_attention(q, k, v, mask=mask, is_causal=causal, implementation=way)

    def accy(q, k, v, mask=None):
        return lib.nn.attention(q, k, v, mask=mask, causal=causal)

    return {"accy": accy, "torch": torch, "jax": jax}.get(lib.family)


def comparable(lib, work):
    """JAX's results are put in the others' layout for the check alone."""
    if lib.family == "jax":
        lib.download = lambda x: np.asarray(x).swapaxes(1, 2)
    return work


@in_both_types(**LENGTHS)
def causal_attention(lib, batch, heads, length, eighths):
    arrays = (heads_of(lib, batch, heads, length, 8 * eighths) for _ in range(3))
    flops = 2 * batch * heads * length**2 * 8 * eighths
    return comparable(lib, lib.work(*arrays, generic=attention_of(lib, causal=True), flops=flops))


# The first queries see few keys, so their gradients are large, and sums of those cancel. FlashAttention's
# roundings to bfloat16 alone, in otherwise exact arithmetic, need up to 0.04 at 128 keys and 0.06 at 4096.
@in_both_types(half_tolerance=8e-2, **LENGTHS)
def causal_attention_gradient(lib, batch, heads, length, eighths):
    """The forward and the backward pass."""
    *arrays, cotangent = (heads_of(lib, batch, heads, length, 8 * eighths) for _ in range(4))
    attention, flops = attention_of(lib, causal=True), 7 * batch * heads * length**2 * 8 * eighths
    if lib.family == "torch":
        attention, arrays = lib.jit(attention), [x.requires_grad_() for x in arrays]
        return Work(lambda: lib.xp.autograd.grad(attention(*arrays), arrays, cotangent), flops=flops)

    def both(q, k, v, cotangent):
        return (lib.jax if lib.family == "jax" else lib.xp).vjp(attention, q, k, v)[1](cotangent)

    return comparable(lib, lib.work(*arrays, cotangent, accy=both, jax=both, flops=flops))


@in_both_types(**LENGTHS | {"large_on_gpu": (8, 16, 1024, 8)})
def padded_attention(lib, batch, heads, length, eighths):
    """Each item of the batch hides some of its last keys."""
    arrays = [heads_of(lib, batch, heads, length, 8 * eighths) for _ in range(3)]
    mask = np.arange(length) <= lib.rng.integers(length // 2, length, (batch, 1, 1, 1))
    mask = np.broadcast_to(mask, (batch, 1, length, length)).copy() if lib.family == "jax" else mask
    flops = 4 * batch * heads * length**2 * 8 * eighths
    return comparable(lib, lib.work(*arrays, lib.array(mask), generic=attention_of(lib), flops=flops))


@in_both_types(small=(1, 2, 128, 8), large=(4, 8, 4096, 16), large_on_gpu=(16, 8, 8192, 16))
def grouped_decoding(lib, batch, key_heads, keys, eighths):
    """One query for each of four heads to a key head."""
    q = heads_of(lib, batch, 4 * key_heads, 1, 8 * eighths)
    k, v = (heads_of(lib, batch, key_heads, keys, 8 * eighths) for _ in range(2))
    return comparable(lib, lib.work(q, k, v, generic=attention_of(lib)))


@case(
    **LENGTHS | {"large_on_gpu": (4, 16, 2048, 8)},
    answer="torch",
    libraries_on_gpu=("accy", "torch.compile", "jax"),
)
def attention_by_hand(lib, batch, heads, length, eighths):
    xp, size = lib.xp, 8 * eighths
    placed = {"device": lib.device} if lib.family == "torch" else {}
    largest = xp.amax if lib.family == "torch" else xp.max

    def generic(q, k, v):
        places = xp.arange(length, **placed)
        scores = xp.where(places <= places[:, None], q @ k.swapaxes(-1, -2) / math.sqrt(size), -math.inf)
        weights = xp.exp(scores - largest(scores, axis=-1, keepdims=True))
        return weights / weights.sum(axis=-1, keepdims=True) @ v

    arrays = (lib.normal(batch, heads, length, size) for _ in range(3))
    return lib.work(*arrays, generic=generic, flops=2 * batch * heads * length**2 * size)
