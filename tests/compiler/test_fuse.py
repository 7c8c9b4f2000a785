import numpy as np
import pytest

import accy
from accy.kernel import ir


def softmax(x):
    e = accy.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def layer_norm(x, gain):
    centred = x - x.mean(-1, keepdims=True)
    return centred * accy.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * gain


def adam(p, g, m, v):
    m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g * g
    return p - m / (accy.sqrt(v) + 1e-8), m, v


def nearest(a, b):
    return ((a[:, :, None] - b[:, None]) ** 2).sum(0).min(-1)


ROWS = (2048, 512)
ONE_KERNEL = {
    "chain": (lambda x, y: accy.tanh(x * y + 1) * x, ROWS, ROWS),
    "views": (lambda x: accy.pad(x.T[::-1, 1::2], 1).reshape(-1) + 1, ROWS),
    "softmax": (softmax, ROWS),
    "layer norm": (layer_norm, ROWS, (512,)),
    "residual and norm": (lambda x, y, gain: (x + y, layer_norm(x + y, gain)), ROWS, ROWS, (512,)),
    "sibling reductions": (lambda x: (x.sum(1), (x * x).max(1)), ROWS),
    "several outputs": (adam, ROWS, ROWS, ROWS, ROWS),
    "epilogue": (lambda x, w, b, r: accy.nn.gelu(x @ w + b) + r, ROWS, (512, 512), (512,), ROWS),
    "prologue": (lambda x, w: x[::-1].T @ w.T, (64, 2048), (64, 64)),
    "thin product": (lambda w, x: accy.tanh(w @ x), ROWS, (512,)),
    "draws": (lambda key, x: (accy.random.normal(key, ROWS) * x).sum(1), accy.spec(accy.uint32, (4,)), ROWS),
    "pairs": (nearest, (3, 2048), (3, 4096)),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_is_one_kernel_that_stores_only_its_results(planned, name):
    plan, kernels = planned(*ONE_KERNEL[name])
    assert (len(kernels), plan.arena_bytes) == (1, 0)


def test_softmax_takes_each_exponential_once(planned):
    def multiply_adds(function):
        (kernel,) = planned(function, (2048, 64))[1]
        return sum(isinstance(op, ir.Op) and op.name == "fma" for op in ir.walk(kernel.body))

    assert multiply_adds(softmax) == multiply_adds(lambda x: accy.exp(x).sum(-1)) > 0


def test_a_gpu_reads_even_the_shortest_rows_once(planned):
    _, kernels = planned(softmax, (2**20, 4))
    assert len(kernels) == 1 or kernels[0].threads == 1


def test_costly_work_is_not_repeated_across_a_broadcast(planned):
    plan, kernels = planned(lambda x, y: x * accy.lgamma(y), (4096, 512), (512,))
    assert (len(kernels), plan.arena_bytes) == (2, 512 * 4)


def test_a_long_sum_is_spread_over_the_cores(planned):
    parts, total = planned(lambda x: x.sum(), (2**24,))[1]
    assert parts.blocks >= 8 and total.blocks == 1


def test_equal_layers_share_their_kernels(planned):
    def network(x, *weights):
        for w in weights:
            x = accy.tanh(x @ w)
        return x

    _, kernels = planned(network, ROWS, *[(512, 512)] * 5)
    assert (len(kernels), len(set(kernels))) == (5, 1)


def test_a_long_chain_compiles_without_recursion(planned):
    def chain(x):
        for step in range(1500):
            x = x * x + step
        return x

    assert len(planned(chain, (1024,))[1]) < 30


def test_indices_that_are_written_out_need_no_check(planned, compiled):
    plan, kernels = planned(lambda x: x[:, np.array([2, -3, 1])], (100, 3))
    assert (plan.errors, len(kernels)) == ((), 1)
    with pytest.raises(IndexError):
        compiled(lambda x: x[:, np.array([2, 3, 1])], np.zeros((100, 3)))


def test_a_lookup_reads_one_array_and_not_those_that_it_comes_from(planned):
    _, kernels = planned(lambda x, y, at: (x + y)[at], (10**5,), (10**5,), accy.spec(accy.int32, (10**6,)))
    assert [memory.size for memory in kernels[-1].buffers].count(10**5) == 1


def test_a_product_of_integers_with_a_mask_is_a_choice(planned, compiled):
    def function(x):
        return (x > 2) * x

    _, (kernel,) = planned(function, accy.spec(accy.uint8, (500,)))
    assert "multiply" not in {op.name for op in ir.ops(kernel.body)}
    x = np.arange(200, dtype=np.uint8)
    np.testing.assert_array_equal(compiled(function, x), function(x))


def test_a_strided_view_that_is_read_often_is_copied_first():
    def function(x, y):
        return x * y.T + y[::-1, 0]

    x, y = (np.random.default_rng(0).normal(size=shape) for shape in ((100, 20, 30), (30, 20)))
    assert len(accy.explain(function, x, y).kernels) > 1
    np.testing.assert_allclose(accy.jit(function)(x, y), function(x, y), atol=1e-14)
