import numpy as np
import pytest

import accy
from accy import catalog as c
from accy import float32, nn
from accy import kernel as k
from accy.base.errors import DeviceError, DTypeError, KernelError, ShapeError

MARK = 100
"""What the kernels here add to the right answer, to show that they ran."""


@k.define
def marked_silu(out: k.Out, x: k.In):
    for i in k.parallel(out.shape[0]):
        out[i] = x[i] / (1 + k.exp(-x[i])) + MARK


@k.define
def marked_rms_norm(out: k.Out, x: k.In, weight: k.In, query):
    for row in k.parallel(x.shape[0]):
        total = k.convert(0, x.dtype)
        for j in range(x.shape[1]):
            total += x[row, j] * x[row, j]
        for j in range(x.shape[1]):
            out[row, j] = x[row, j] * weight[j] / k.sqrt(total / x.shape[1] + query.eps) + MARK


def silu(x):
    return x / (1 + np.exp(-x))


def ramp(*shape):
    return np.linspace(-2, 2, np.prod(shape), dtype=np.float32).reshape(shape)


def marks(function, x, device="cpu"):
    """What a function that should be SiLU adds to it."""
    return round(float(np.mean(np.asarray(function(accy.asarray(x, device=device))) - silu(x))))


def adding(mark):
    return lambda x: nn.silu(x) + mark


def test_a_kernel_runs_eagerly_and_under_every_transform(compiling):
    x, jitted = ramp(3, 5), accy.jit(nn.silu)
    functions = [
        nn.silu,
        jitted,
        accy.trace(nn.silu, x),
        accy.vmap(nn.silu),
        accy.vmap(accy.vmap(nn.silu), in_axes=1, out_axes=1),
        lambda x: accy.vjp(nn.silu, x)[0],
        lambda x: accy.jvp(accy.vmap(nn.silu), (x,), (x,))[0],
        lambda x: accy.scan(lambda carry, row: (carry, nn.silu(row)), 0, x)[1],
    ]
    assert {marks(f, x, compiling) for f in functions} == {0}
    entry = c.register(c.Activation, marked_silu, function="silu", dtype=float32)
    assert [marks(f, x, compiling) for f in functions] == [MARK] * len(functions)
    assert marks(nn.silu, x.astype(np.float64), compiling) == marks(nn.silu, x, "reference") == 0
    c.unregister(entry)
    assert {marks(f, x, compiling) for f in functions} == {0}


def test_the_gradient_uses_the_kernels_value_and_the_definitions_derivative(compiling):
    c.register(c.Activation, marked_silu, function="silu")
    x = ramp(7)
    found = accy.grad(lambda x: accy.sum(nn.silu(x) ** 2))(accy.asarray(x, device=compiling))
    slope = (silu(x.astype(float) + 1e-6) - silu(x.astype(float) - 1e-6)) / 2e-6
    np.testing.assert_allclose(found, 2 * (silu(x) + MARK) * slope, rtol=1e-4)


def test_a_kernel_may_read_its_query_and_be_mapped_over_some_operands(compiling):
    c.register(c.RowNormalization, marked_rms_norm, function="rms_norm", weight=True)
    x, weights = ramp(4, 6), ramp(3, 6)
    found = accy.vmap(lambda w, x: nn.rms_norm(x, w, eps=0.5), in_axes=(0, None))(
        accy.asarray(weights, device=compiling), x
    )
    expected = x / np.sqrt((x * x).mean(1, keepdims=True) + 0.5) * weights[:, None] + MARK
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: accy.jit(f, dynamic=True)], ids=["eager", "dynamic"])
def test_a_static_entry_serves_its_own_size_alone(wrap):
    c.register(c.Activation("silu", float32, 24), marked_silu)
    shapes = [(5, 7), (3, 7), (4, 6), (5, 6), (2, 12), (20,), (21,), (24,), (25,)]
    function = wrap(nn.silu)
    assert [marks(function, ramp(*shape)) for shape in shapes] == [MARK * (np.prod(s) == 24) for s in shapes]


def test_the_most_specific_entry_wins_and_then_the_latest():
    c.register(c.Activation("silu", float32, 8), marked_silu, target="static", version=3)
    c.register(c.Activation, marked_silu, function="silu", target="earlier")
    c.register(c.Activation, marked_silu, function="silu", target="later")
    found = c.select(c.Activation("silu", float32, 8))
    assert (found.target, found.version, found.registered) == ("static", 3, True)
    assert c.select(c.Activation("silu", float32, 9)).target == "later"
    assert not c.select(c.Activation("gelu", float32, 8)).registered
    assert c.select(c.Activation("silu", float32, 0)) is c.select(c.Activation("silu", "int32", 8)) is None
    assert c.find("static", 3).family == "activation" and c.find("static", 1) is None
    assert marks(found, ramp(8)) == MARK


def test_a_function_may_use_the_op_itself_constants_and_lengths():
    table = accy.asarray([1.0, 2.0])
    c.register(c.Activation, lambda x: nn.silu(x) + table[int(x.shape[0] > 10)], function="silu")
    assert [marks(nn.silu, ramp(n)) for n in (9, 11, 10)] == [1, 2, 1]


def test_a_kernel_costs_one_compile_for_many_lengths_unless_it_needs_them():
    @k.define
    def unrolled_silu(out: k.Out, x: k.In):
        for _ in k.parallel(1):
            for i in k.unrolled(out.shape[0]):
                out[i] = x[i] / (1 + k.exp(-x[i])) + MARK

    for kernel, compiles in ((marked_silu, 2), (unrolled_silu, 4)):
        c.register(c.Activation, kernel, function="silu")
        function = accy.jit(nn.silu, dynamic=True)
        assert [marks(function, ramp(n)) for n in (3, 4, 5, 6)] == [MARK] * 4
        assert function.cache_info().misses == compiles


def test_registering_again_replaces_the_entry():
    for mark in (1, 2):
        c.register(c.Activation, adding(mark), function="silu", target="mine")
        assert marks(nn.silu, ramp(4)) == mark
    assert sum(entry.registered for entry in c.entries()) == 1


def test_a_kernel_for_one_kind_of_device_leaves_the_other_alone():
    c.register(c.Activation, marked_silu, function="silu", devices="gpu")
    assert (marks(nn.silu, ramp(4), "cpu"), marks(nn.silu, ramp(4), "simulator")) == (0, MARK)


def test_mistakes_are_named():
    with pytest.raises(DTypeError, match="expected a query"):
        c.register(marked_silu, c.Activation)
    with pytest.raises(DTypeError, match="has the fields function, dtype, size, but got length"):
        c.register(c.Activation, marked_silu, length=3)
    with pytest.raises(DTypeError, match="a kernel or a function"):
        c.register(c.Activation, "silu")
    with pytest.raises(DTypeError, match=r"has the functions relu, silu.*but got 'SiLU'"):
        c.register(c.Activation, marked_silu, function="SiLU")
    with pytest.raises(DTypeError, match="would never run"):
        c.register(c.Activation("silu", "int32", 8), marked_silu)
    with pytest.raises(DeviceError, match="devices are among"):
        c.register(c.Activation, marked_silu, devices="tpu")
    with pytest.raises(KernelError, match="accy's own"):
        c.register(c.Activation, marked_silu, target="gather")
    with pytest.raises(KernelError, match="not a registered kernel"):
        c.unregister(c.find("gather"))
    c.register(c.Fused, marked_silu)
    with pytest.raises(KernelError, match=r"read \(float32\[4\], float32\[4\]\)"):
        accy.jit(nn.swiglu)(ramp(4), ramp(4))
    c.register(c.Activation, lambda x: x[1:])
    with pytest.raises(ShapeError, match=r"must return \(float32\[4\]\), but gave \(float32\[3\]\)"):
        nn.gelu(ramp(4))
