"""Eager calls: what they compile, and what they share."""

import copy
import pickle

import numpy as np
import pytest

import accy
from accy.array import tracing
from accy.base.errors import BoundsError


@pytest.fixture
def compiled(monkeypatch):
    """The Programs that have been compiled."""
    programs, compile_for = [], tracing.compile_for
    monkeypatch.setattr(tracing, "compile_for", lambda p, *rest: programs.append(p) or compile_for(p, *rest))
    return programs


@pytest.mark.parametrize(
    "call",
    [
        lambda xp, n: xp.tanh(xp.ones((n, 3)) * (n / 200)).sum(axis=0),
        lambda xp, n: xp.arange(2 * n)[n - 150 : -5],
        lambda xp, n: xp.arange(900)[n],
        lambda xp, n: xp.roll(xp.arange(n, 900), n - 190),
        lambda xp, n: xp.pad(xp.linspace(0, n, n), n - 190),
        lambda xp, n: xp.concat([xp.ones(n), xp.zeros(n + 1)]).reshape(1, -1),
    ],
)
def test_new_lengths_offsets_and_scalars_cost_no_compile(call, compiled, device):
    with accy.default_device(device):
        call(accy, 200)
        compiled.clear()
        for n in range(201, 240):
            np.testing.assert_allclose(call(accy, n), call(np, n), rtol=1e-5)
    assert not compiled


@pytest.mark.parametrize("shape", [(0, 5), (1, 1), (2, 5000), (5000, 3), (128, 128), (127, 4096), (4097, 16)])
def test_every_class_of_length(shape, device):
    x = np.random.default_rng(0).integers(-9, 9, shape)
    array = accy.asarray(x, device=device)
    np.testing.assert_array_equal(array.T * array.sum(1), x.T * x.sum(1))


def test_shared_code_names_the_line_that_failed(device):
    x, good, bad = (accy.asarray(values, device=device) for values in ([1.0, 2.0], [0, 1], [0, 2]))
    first = lambda index: x[index].tolist()  # noqa: E731
    second = lambda index: x[index].tolist()  # noqa: E731
    assert [first(good) for _ in range(5)] == [[1, 2]] * 5
    for function in (second, first) * 4:
        with pytest.raises(BoundsError, match=f":{function.__code__.co_firstlineno}$"):
            function(bad)


def test_reshaping_and_exporting_share_memory():
    x = accy.arange(6)
    assert np.shares_memory(np.asarray(x), np.asarray(x.reshape(2, 3).named("a", "b")))
    assert not np.asarray(x).flags.writeable
    assert not np.shares_memory(np.asarray(x), np.asarray(accy.asarray(x, copy=True)))


@pytest.mark.parametrize("length", [3, 10**5])
def test_later_writes_to_a_source_show_only_without_a_copy(length):
    source = np.zeros(length)
    assert accy.jit(lambda x: x.at[1].set(1), donate_argnums=0)(source).sum() == 1 + source.sum()
    copied, returned, shared = (
        accy.asarray(source),
        accy.jit(lambda x: x)(source),
        accy.asarray(source, copy=False),
    )
    source[0] = 1
    assert (copied[0], returned[0], shared[0]) == (0, 0, 1)
    for needs_copy in (source[::2], [1.0], source.astype(">f8")):
        with pytest.raises(ValueError, match="copy=False"):
            accy.asarray(needs_copy, copy=False)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("bfloat16", "float16", "float32"),
        ("int64", "float16", "float16"),
        ("uint8", "int8", "int16"),
        ("bool", "int8", "int8"),
        ("bfloat16", 0.1, "bfloat16"),
        ("float16", np.float64(0.1), "float16"),
        ("float16", np.float32(0.1), "float32"),
        ("int8", 3, "int8"),
        ("int8", 0.5, "float32"),
        ("bool", 3, "int64"),
    ],
)
def test_promotion(a, b, expected):
    with accy.default_device("reference"):
        x, y = accy.ones(2, a), accy.ones(2, b) if isinstance(b, str) else b
        found = {(x * y).dtype, (y * x).dtype, accy.jit(accy.multiply)(x, y).dtype, accy.result_type(x, y)}
    assert found == {np.dtype(expected)}


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (1.5, "float32"),
        ([1, 2], "int64"),
        ([[1], [2.5]], "float32"),
        ([], "float32"),
        ([True], "bool"),
        (np.ones(1), "float64"),
        (range(3), "int64"),
    ],
)
def test_default_dtypes(data, dtype):
    assert accy.asarray(data).dtype == dtype
    assert accy.asarray(data).tolist() == np.asarray(data).tolist()


def test_lists_of_arrays_stack():
    def rotation(angle):
        return accy.asarray([[accy.cos(angle), 0], [1, accy.sin(angle)]])

    angle = accy.zeros((), accy.float64, device="reference")
    for result in (rotation(angle), accy.jit(rotation)(angle)):
        assert (result.tolist(), result.dtype, result.device.name) == (
            [[1, 0], [1, 0]],
            accy.float64,
            "reference",
        )


def test_arrays_stand_in_for_axes_and_positions():
    x, one = accy.arange(6).reshape(2, 3), accy.asarray(1)
    assert x.sum(one).tolist() == [3, 12]
    assert x[:, :: one + 1].tolist() == [[0, 2], [3, 5]]
    assert [part.shape for part in accy.split(x, np.array([1]), one)] == [(2, 1), (2, 2)]
    assert accy.asarray([one, 0.1], accy.float64).tolist() == [1, 0.1]


def test_python_protocols():
    x = accy.asarray([[1.5, 2], [3, 4]]).named("row", "column")
    assert (
        repr(x)
        == "Array([[1.5, 2. ],\n       [3. , 4. ]], dtype=float32, names=('row', 'column'), device='cpu')"
    )
    assert f"{x.sum():.2f}" == "10.50"
    assert [int(item) for item in accy.arange(3)] == [0, 1, 2]
    assert "abc"[accy.asarray(1)] == "b"
    assert 3 in x
    assert x.device == "cpu" == accy.devices()[0]
    assert (x == None) is False  # noqa: E711
    for twin in (pickle.loads(pickle.dumps(x)), copy.deepcopy(x)):
        assert (twin.tolist(), twin.names) == (x.tolist(), x.names)


def test_numpy_functions_accept_arrays():
    x = accy.asarray([1.0, 4.0])
    assert (np.sum(x), np.mean(x), np.max(x)) == (5, 2.5, 4)
    assert np.sqrt(x).tolist() == [1, 2]
    assert isinstance(np.ones(2) + x, accy.Array)
    total = np.zeros(2)
    total += x
    assert total.tolist() == [1, 4]


def test_einops_works_through_the_array_api():
    einops = pytest.importorskip("einops.array_api")
    x = np.arange(24.0).reshape(2, 3, 4)

    def function(x):
        folded = einops.repeat(einops.rearrange(x, "a b (c d) -> (b a) c d", d=2), "n c d -> n c d r", r=2)
        packed, shapes = einops.pack([folded, folded[:, 0]], "n * r")
        return einops.reduce(einops.unpack(packed, shapes, "n * r")[0], "n c d r -> d n", "mean")

    for found in (function(accy.asarray(x)), accy.jit(function)(x)):
        np.testing.assert_allclose(found, function(x))
