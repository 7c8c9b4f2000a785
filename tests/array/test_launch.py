"""`accy.launch`, eagerly and under the transforms."""

import dataclasses
import linecache
import math
import subprocess
import sys

import numpy as np
import pytest

import accy
from accy import kernel as k
from accy.array import launch as launching
from accy.kernel import matrix

rng = np.random.default_rng(0)


@k.define(target="scaled_sum", version=3)
def axpy(out: k.Out, a: float, x: k.In, y: k.In):
    for i in k.parallel(out.shape[0]):
        out[i] = a * x[i] + y[i]


def scaled_sum(a, x, y):
    return accy.launch(axpy, accy.spec(x.dtype, x.shape), a, x, y)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "int32"])
def test_eagerly_and_in_jit(device, dtype):
    x, y = (accy.asarray(rng.integers(-9, 9, 77), device=device).astype(dtype) for _ in range(2))
    expected = np.asarray(2 * x + y)
    for found in (
        scaled_sum(2, x, y),
        accy.jit(scaled_sum)(2.0, x, y),
        accy.jit(lambda x: scaled_sum(2, x, y))(x),
    ):
        assert (found.device, found.dtype) == (x.device, x.dtype)
        np.testing.assert_array_equal(found, expected)


def test_new_lengths_and_scalars_cost_no_compile():
    @k.define
    def counted(out: k.Out, x: k.In):
        for part in k.tiles(x.shape[0]):
            own = k.zeros(out.shape, out.dtype)
            for i in part:
                own.atomic("add", x[i] % out.shape[0], 1)
            for i in k.together(out.shape[0]):
                out.atomic("add", i, own[i])

    compiles = []
    for n in (200, 301, 999):
        x = np.arange(n)
        np.testing.assert_allclose(scaled_sum(n / 4, x / 1, x / 2), x * (n / 4 + 0.5))
        np.testing.assert_array_equal(accy.launch(counted, accy.spec("int32", 10), x), np.bincount(x % 10))
        compiles.append(launching._cache.compiles)
    assert len(set(compiles)) == 1


def test_a_family_has_compile_time_parameters_and_several_results(device):
    @k.define
    def family(x: k.In, low: k.Out, high: k.Out, shift: int, flip: bool = False, *, function=abs):
        for i in k.parallel(x.shape[0]):
            j = x.shape[0] - 1 - i if flip else i
            low[j], high[j] = divmod(function(x[i]), 1 << shift)[::-1]

    x = accy.asarray(rng.integers(-99, 99, 20), device=device)
    np.testing.assert_array_equal(accy.launch(family, (x, x), x, 3), np.divmod(abs(np.asarray(x)), 8)[::-1])
    found = accy.launch(family, [x, x], x, function=k.negative, flip=True, shift=2)
    np.testing.assert_array_equal(found, np.divmod(-np.asarray(x)[::-1], 4)[::-1])


def test_python_floats_keep_their_precision_in_a_float64_kernel(device):
    @k.define
    def literals(out: k.Out, a: float):
        for i in k.parallel(out.shape[0]):
            total = 0.1
            for _ in range(i):
                total = 0.7
            out[i] = (0.1 if i > 2 else 0.3) + i * 0.1 + 1 / (i + 3) + float(i) / 7 + k.sqrt(i) + total + a

    i = np.arange(6)
    expected = (
        np.where(i > 2, 0.1, 0.3) + i * 0.1 + 1 / (i + 3) + i / 7 + i**0.5 + np.where(i, 0.7, 0.1) + 0.9
    )
    with accy.default_device(device):
        np.testing.assert_allclose(accy.launch(literals, expected, 0.9), expected, rtol=1e-15)


def test_products_are_contracted():
    x = accy.asarray([1 + 2**-12], "float32", "simulator")
    assert scaled_sum(1 + 2**-12, x, -accy.ones_like(x))[0] == 2**-11 + 2**-24


def test_vmap_makes_one_larger_launch(device):
    a, x, y = rng.normal(size=2), rng.normal(size=(3, 50)), rng.normal(size=(50, 2))
    mapped = accy.vmap(accy.vmap(scaled_sum, (None, 0, None)), (0, None, 1))
    with accy.default_device(device):
        np.testing.assert_allclose(mapped(a, x, y), a[:, None, None] * x + y.T[:, None])
        assert accy.vmap(lambda x: scaled_sum(2.0, x, x))(x[:0]).shape == (0, 50)
    assert "scan" not in str(accy.trace(mapped, a, x, y))


def test_a_branch_that_a_lane_does_not_take_raises_nothing(device):
    @k.define
    def pick(out: k.Out, x: k.In, i: int):
        out[()] = x[i]

    def safely(i):
        return accy.cond(i < 3, lambda: accy.launch(pick, i, np.arange(3) + 5, i), lambda: i)

    np.testing.assert_array_equal(accy.vmap(safely)(accy.asarray([1, 77], device=device)), [6, 77])


def test_in_a_loop(device):
    @k.define
    def shifted(out: k.Out, x: k.In, y: k.In):
        for i in k.parallel(out.shape[0] - 1):
            out[i + 1] += x[i] + y[i]

    def step(carry, x):
        return accy.launch(shifted, x, carry, x), accy.launch(shifted, x, x, x)

    xs = rng.integers(9, size=(3, 4))
    last, stack = accy.scan(step, accy.asarray(xs[0], device=device), xs)
    expected = xs[0]
    for x in xs:
        expected = np.r_[0, (expected + x)[:-1]]
    np.testing.assert_array_equal(last, expected)
    np.testing.assert_array_equal(stack, np.pad(2 * xs[:, :-1], [(0, 0), (1, 0)]))


def test_derivatives_come_from_custom_vjp(device):
    x = accy.asarray(rng.normal(size=9), device=device)
    with pytest.raises(TypeError, match="custom_vjp"):
        accy.grad(lambda x: scaled_sum(2.0, x, x).sum())(x)
    tripled = accy.custom_vjp(lambda x: scaled_sum(2.0, x, x))
    tripled.defvjp(lambda x: (tripled(x), None), lambda _, g: (tripled(g),))
    np.testing.assert_allclose(accy.grad(lambda x: (tripled(x) ** 2).sum())(x), 18 * np.asarray(x))


def test_a_program_keeps_the_call_and_its_meaning(device):
    def body(out: k.Out, x: k.In):
        for i in k.parallel(x.shape[0]):
            out[i] = factor * x[i]

    factor, kernel = 3, k.define(body, target="triple", version=2)
    program = accy.trace(lambda x: accy.launch(kernel, x, x) + 1, accy.spec("int64", "n"))
    assert "custom_call" in str(program) and "triple.v2" in str(program)
    for x in (np.arange(5), np.arange(300)):
        np.testing.assert_array_equal(program.compile(device)(x), 3 * x + 1)
        np.testing.assert_array_equal(accy.jit(program)(accy.asarray(x, device=device)), 3 * x + 1)
    factor = None
    np.testing.assert_array_equal(program.compile("reference")(x), 3 * x + 1)


def test_python_builtins_read_naturally():
    @k.define
    def builtins(out: k.Out, x: k.In):
        for i in reversed(range(1, len(x), 2)):
            out[0] = 10 * out[0] + i
        squares = [x[i] ** 2 for i in range(3)]
        out[1], out[2], out[3] = sum(squares, 1), max(squares), round(x[1]) + int(x[2]) + bool(x[0])
        out[4] = (
            sum(n for n in (1, 2, 3))
            + min((4, 5), key=lambda n: -n)
            + k.sqrt(2) ** 2
            + ((x[1] > 0) + (x[3] > 0))
        )

    x = np.array([0, 1.75, -2.5, 3, 4, 5])
    np.testing.assert_allclose(accy.launch(builtins, x[:5], x), [531, 10.3125, 6.25, 0, 15])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("out[0] = math.exp(x[0])", "k.exp"),
        ("out[0] = numpy.exp(x[0])", "cannot do this"),
        ("out[0] = x[0].real", "cannot do this"),
        ("out[0] = x", "computes with numbers"),
        ("out[0] = x[0.5]", "must be an integer"),
        ("out[0] = x[1:]", "must be an integer"),
        ("x[0] = 1", "is an input"),
        ("for value in x: pass", "loops over indices"),
        ("for n, i in enumerate(range(3)): pass", "enumerate"),
        ("[x[i] for i in range(int(x[0]))]", "list cannot"),
        ("k.local(int(x[0]), x.dtype)", "compile-time"),
        ("k.shared(4, 'complex64')", "cannot compute with"),
        ("k.shared(10**9, x.dtype)[0] = 1", "shared memory"),
        ("out[0] = 1 if x[0] else None", "numbers on both sides"),
        ("out[0] = (x[0] > 0).bitcast('uint8')", "bitcast"),
        ("out[0] = k.add(x[0])", "takes 2 operands"),
        ("out[0] = numpy.arange(3)[int(x[0])]", "cannot do this"),
        ("x.reshape(-1)", "negative"),
        ("if x[0] > 0: raise ValueError", "run-time condition"),
        ("for i in k.parallel(3): out[i] = k.block_reduce(x[i])", "k.threads"),
        ("k.threads(32), matrix.warp_product(x[0], x[0], x[0])", "warp_product cannot take"),
        ("k.threads(32), matrix.load_fragments(x.address(0), False)", "load_fragments cannot take"),
        ("matrix.copy_async(out.address(0), x.address(0), 3)", "copy_async cannot take"),
        ("x.vector(0, 0)", "lanes"),
        ("with open('x'): pass", "cannot hold"),
        ("return x[0]", "returns nothing"),
    ],
)
def test_what_is_unsupported_is_refused(line, message, tmp_path):
    path, names = tmp_path / "kernel.py", {"k": k, "math": math, "numpy": np, "matrix": matrix}
    path.write_text(f"@k.define\ndef kernel(out: k.Out, x: k.In):\n    {line}\n")
    exec(compile(path.read_text(), path, "exec"), names)
    with pytest.raises(
        accy.KernelError, match=rf"{message}.*\n  at .*kernel.py:{1 if 'return' in line else 3}"
    ):
        accy.launch(names["kernel"], np.ones(3), np.ones(3))


@dataclasses.dataclass
class Unhashable:
    pass


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: accy.launch(axpy.function, x, 1.0, x, x), "decorated with k.define"),
        (lambda x: axpy(x, 1.0, x, x), "accy.launch"),
        (lambda x: accy.launch(axpy, x, 1.0, x), "missing a required argument: 'y'"),
        (lambda x: accy.launch(axpy, (x, x), 1.0, x, x), "got 2 specs"),
        (lambda x: accy.launch(axpy, (3,), 1.0, x, x), "accy.spec"),
        (lambda x: accy.launch(axpy, x, 1.0, x, x.named("i")), "order of axes"),
        (lambda x: accy.launch(axpy, x, x, x, x), "a scalar for a"),
        (lambda x: accy.launch(axpy, x, 1.0, x, x[None]), "cannot take 1 indices"),
        (lambda x: accy.launch(axpy, x, 1.0, x, x.to_device("reference")), "device"),
        (lambda x: accy.launch(k.define(lambda out, x: 0), x, x, Unhashable()), "unhashable"),
    ],
)
def test_a_bad_call_is_refused(call, message):
    with pytest.raises(accy.AccyError, match=message):
        call(accy.ones(3))


def test_source_is_found_in_a_command_and_missed_clearly_in_exec():
    text = "from accy import kernel as k\n@k.define\ndef ones(out: k.Out):\n    out[0] = 7\n"
    command = f"import accy\n{text}print(accy.launch(ones, accy.spec('int32', 1)).item())"
    assert subprocess.run([sys.executable, "-c", command], capture_output=True, text=True).stdout == "7\n"
    exec(text, names := {})
    with pytest.raises(accy.KernelError, match="linecache"):
        accy.launch(names["ones"], np.zeros(1))


def test_source_is_found_in_a_notebook_cell(monkeypatch):
    for value in (1, 2):
        text, name = f"@k.define\ndef cell(out: k.Out):\n    out[0] = {value}\n", f"<cell {value}>"
        monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(True), name))
        exec(compile(text, name, "exec"), names := {"k": k})
        assert accy.launch(names["cell"], np.zeros(1))[0] == value
