"""Forms that NumPy's and JAX's users write without thinking, and the mistakes that they make."""

import copy
import pickle

import numpy as np
import pytest

import accy


def test_dtypes_are_numpys_and_can_be_called():
    assert accy.float32 == np.float32 and np.dtype("f4") == accy.float32 and accy.int8 != accy.uint8
    assert np.zeros(1, accy.bfloat16).dtype in {accy.bfloat16} and accy.int16.itemsize == 2
    assert pickle.loads(pickle.dumps(accy.float16)) == accy.float16
    assert accy.issubdtype(accy.bfloat16, accy.floating) and not accy.issubdtype(accy.bool, accy.integer)
    assert accy.sin(accy.float32(1e10)).item() == pytest.approx(-0.48750603)
    assert accy.jit(lambda x: accy.int8(x * 2))(accy.float64([1.7, 99])).tolist() == [3, 127]


def test_an_arrays_device_names_the_same_device(device):
    x = accy.ones(2, device=device)
    assert (accy.ones(2, device=x.device) + accy.asarray([1, 2], device=x.device) + x).tolist() == [3, 4]


def test_a_list_of_floats_takes_the_other_operands_dtype(device):
    for add in (accy.add, accy.jit(lambda x, _: accy.add(x, [0.1]))):
        assert add(accy.zeros(1, accy.float64, device=device), [0.1]).item() == 0.1
        assert add(accy.zeros(1, accy.float16, device=device), [0.1]).dtype == accy.float16
    with accy.default_device(device):
        assert accy.sort([2.0, 1]).tolist() == [1, 2]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, accy.copy, lambda x: x.astype(x.dtype)])
def test_a_copy_outlasts_donation_and_writes_to_its_source(duplicate):
    x, source = accy.zeros(3), np.zeros(3)
    copies = duplicate(x), duplicate(accy.from_dlpack(source)), accy.jit(duplicate)(x)
    accy.jit(lambda x: x + 1, donate_argnames="x")(x)
    source += 1
    assert [y.tolist() for y in copies] == [[0, 0, 0]] * 3


def test_an_export_cannot_be_made_writable():
    with pytest.raises(ValueError, match="WRITEABLE"):
        np.asarray(accy.ones(2)).setflags(write=True)


def test_more_updates(device):
    x, index = accy.asarray([8.0, 4, 2], device=device), np.array([0, 0, 2])
    assert x.at[index].divide(2, indices_are_sorted=True).tolist() == [2, 4, 1]
    assert x.at[index].apply(accy.negative).tolist() == [-8, 4, -2]


def test_ranges_and_positions():
    np.testing.assert_allclose(accy.logspace(-2, 1, 4), [0.01, 0.1, 1, 10], rtol=1e-7)
    mask = np.eye(3)[::-1]
    np.testing.assert_array_equal(accy.argwhere(mask), np.argwhere(mask))
    np.testing.assert_array_equal(accy.flatnonzero(mask), np.flatnonzero(mask))
    assert accy.map(lambda pair: pair[0] @ pair[1], (mask, mask)).tolist() == [1, 1, 1]


def test_leaky_activations():
    x = np.array([-2.0, 0.5, 900])
    np.testing.assert_allclose(accy.nn.leaky_relu(x, 0.1), [-0.2, 0.5, 900])
    np.testing.assert_allclose(accy.vmap(accy.grad(accy.nn.elu))(x), [np.exp(-2), 1, 1])


def test_quantiles_by_name():
    x = np.arange(6.0).reshape(2, 3)
    found = accy.percentile(accy.asarray(x).named("a", "b"), accy.asarray([10, 50]).named("q"), "b")
    np.testing.assert_allclose(found.unnamed("q", "a"), np.percentile(x, [10, 50], 1))


def test_keys_that_are_equal_stay_apart():
    function = accy.jit(lambda tree: next(iter(tree)) * accy.asarray(True))
    assert [function({key: None}).dtype for key in (1, 1.0, True)] == [accy.int64, accy.float32, accy.bool]


def test_outside_jit_python_may_read_what_has_no_derivative():
    scale = accy.ones(3)
    assert accy.grad(lambda x: x * float(scale.sum()))(1.0) == 3


def escaped():
    kept = []
    accy.jit(kept.append)(1.0)
    return kept[0]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: accy.sum(None), "sum needs an array, but got None"),
        (lambda x: x.at[0].set(None), "needs an array, but got None"),
        (lambda x: accy.stack({"a": x}), "object"),
        (lambda x: x.named("a").sum("b"), "no axis called 'b'"),
        (lambda x: x[{"a": 0}], "has no names"),
        (lambda x: x.astype(int).at[0].multiply(0.5), "convert it with astype"),
        (lambda x: accy.split(x, 1.5), "must be an integer"),
        (lambda x: accy.round(x, 1.5), "whole number"),
        (lambda x: accy.tensordot(x, x, -1), "number of axes"),
        (lambda x: accy.max(x, where=x > 0), "initial"),
        (lambda x: accy.percentile(x, 101), r"\[0, 100\]"),
        (lambda x: accy.asarray([np.ma.array([1.0], mask=[True])]), "masked"),
        (lambda x: escaped() + 1, "had returned"),
        (lambda x: accy.jit(lambda x: x)(2**70), "does not fit"),
        (lambda x: accy.jit(np.sin)(x), "accy's functions"),
        (lambda x: accy.jit(lambda x, i: x[i : i + 1])(x, 0), "dynamic_slice"),
        (lambda x: accy.grad(float)(1.0), "no value yet"),
        (lambda x: accy.cond(True, x, x), "needs a function"),
        (lambda x: accy.vmap(accy.add)(x, x[1:]), r"float32\[3\] and float32\[2\]"),
        (lambda x: accy.scan(lambda c, _: (c, c), 0, x, axis="time"), "axis called 'time'"),
        (lambda x: accy.fori_loop(0, 2, lambda i, c: [c], x), r"fori_loop .* float32\[3\], but got \[\*\]"),
        (lambda x: accy.tree.map(accy.add, [x], (x,)), r"\[\*\] and \(\*,\)"),
        (lambda x: accy.trace(accy.sin, 1)(2.5), r"int64\[\], but got float32"),
        (lambda x: accy.jit(accy.trace(accy.sin, x))(x.astype(int)), r"float32\[3\], but got int64"),
        (
            lambda x: accy.trace(accy.add, *(accy.spec("f4", n) for n in "mn")),
            r"float32\[m\] and float32\[n\]",
        ),
        (lambda x: accy.trace(accy.max, accy.spec("f4", "n"))(x[:0]), "needs n - 1 >= 0"),
        (lambda x: accy.trace(lambda x: x.reshape(-1, 2), accy.spec("f4", "n"))(x), "== 0"),
        (lambda x: accy.trace(lambda x: x if x.size > 2 else 0, accy.spec("f4", "n")), "symbolic length"),
    ],
)
def test_mistakes_name_their_cause_and_line(call, words):
    with pytest.raises(accy.AccyError, match=f"(?s){words}.*test_everyday.py:{call.__code__.co_firstlineno}"):
        call(accy.ones(3))
