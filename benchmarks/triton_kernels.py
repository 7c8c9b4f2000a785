"""The tutorial's kernels in Triton, each with the launch that was fastest in a sweep on Hopper."""

import torch
import triton
import triton.language as tl


@triton.jit
def axpy_kernel(out, a, x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, a * tl.load(x + i, mask=i < n) + tl.load(y + i, mask=i < n), mask=i < n)


def axpy(a, x, y, block=1024, warps=4):
    out, n = torch.empty_like(x), len(x)
    axpy_kernel[(triton.cdiv(n, block),)](out, a, x, y, n, block, num_warps=warps)
    return out


@triton.jit
def transpose_kernel(out, x, m, n, SIDE: tl.constexpr):
    i = tl.program_id(1) * SIDE + tl.arange(0, SIDE)[:, None]
    j = tl.program_id(0) * SIDE + tl.arange(0, SIDE)[None, :]
    inside = (i < m) & (j < n)
    tl.store(out + j * m + i, tl.load(x + i * n + j, mask=inside), mask=inside)


def transpose(x, side=None, warps=8):
    (m, n), out = x.shape, x.new_empty(x.shape[::-1])
    side = side or (128 if m % 16 else 64)
    transpose_kernel[triton.cdiv(n, side), triton.cdiv(m, side)](out, x, m, n, side, num_warps=warps)
    return out


@triton.jit
def softmax_kernel(out, x, n, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * n + j, mask=j < n, other=-float("inf"))
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + tl.program_id(0) * n + j, weights / tl.sum(weights, 0), mask=j < n)


def softmax(x, each=8):
    (m, n), out = x.shape, torch.empty_like(x)
    block = triton.next_power_of_2(n)
    softmax_kernel[(m,)](out, x, n, block, num_warps=min(max(block // (32 * each), 1), 32))
    return out


@triton.jit
def histogram_kernel(counts, x, n, BINS: tl.constexpr, BLOCK: tl.constexpr):
    own = tl.zeros([BINS], tl.int32)
    for start in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
        i = start + tl.arange(0, BLOCK)
        own += tl.histogram(tl.load(x + i, mask=i < n), BINS, mask=i < n)
    tl.atomic_add(counts + tl.arange(0, BINS), own, sem="relaxed")


def histogram(x, bins, block=4096, warps=8, most_programs=1056):
    counts, n = x.new_zeros(bins), len(x)
    histogram_kernel[(min(triton.cdiv(n, block), most_programs),)](counts, x, n, bins, block, num_warps=warps)
    return counts
