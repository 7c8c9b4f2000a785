import collections
import dataclasses
import functools
import gc
import sys
import weakref

import numpy as np
import pytest

import accy


def repeated(function, *args):
    """The result of a call that is past the ones that compile it and set up its native path."""
    return [function(*args) for _ in range(4)][-1]


def test_structures_closures_and_passed_through_arguments(device):
    held, x, y = (accy.asarray(np.arange(5000.0) * n, device=device) for n in (1, 2, 3))
    function = accy.jit(lambda x, y: {"same": y, "new": (x * held, x * held)})
    for a, b in [(x, y), (y, x)]:
        found = repeated(function, a, b)
        np.testing.assert_array_equal(found["same"], b)
        np.testing.assert_array_equal(found["new"], [np.asarray(a) * np.asarray(held)] * 2)


def test_earlier_results_stay_as_they_were(device):
    step, found = accy.jit(lambda x: x + 1), [accy.zeros(3, device=device)]
    for _ in range(9):
        found.append(step(found[-1]))
    assert [float(x[0]) for x in found] == list(range(10))


def test_other_forms_and_settings_get_their_own_code(device):
    function, x = accy.jit(lambda x: x / 2), accy.arange(4, device=device)
    assert repeated(function, x).dtype == accy.float32
    with accy.default_dtype(accy.float64):
        assert function(x).dtype == accy.float64
    assert (function(x[:2]).shape, function(x.named("i")).names) == ((2,), ("i",))


def test_a_failed_check_raises_and_nothing_leaks():
    function, x = accy.jit(lambda x, i: x[i]), accy.arange(4)
    good, bad = accy.asarray([1]), accy.asarray([9])
    repeated(function, x, good)
    counted = (x, x._form, x._data, bad._data)
    before = [sys.getrefcount(item) for item in counted]
    for _ in range(10):
        with pytest.raises(IndexError):
            function(x, bad)
        result = weakref.ref(function(x, good))
    gc.collect()
    assert result() is None and [sys.getrefcount(item) for item in counted] == before


def test_python_scalars_are_read_afresh(device):
    function, x = (
        accy.jit(lambda x, a, n, flag: (x * a + n + flag, n)),
        accy.ones(2, accy.int8, device=device),
    )
    found = [function(x, 0.5 * n, n, n % 2 == 0) for n in range(8)]
    assert [(float(y[0]), int(n)) for y, n in found] == [(1.5 * n + (n % 2 == 0), n) for n in range(8)]
    assert repeated(accy.add, x, 100).tolist() == [101, 101]
    for too_large in (200, 2**70):
        with pytest.raises(OverflowError):
            accy.add(x, too_large)


def test_static_values_that_are_equal_stay_apart():
    function, x = accy.jit(lambda x, a: x * a[0], static_argnums=1), accy.asarray([True])
    for _ in range(2):
        found = [repeated(function, x, (a,)) for a in (1, 1.0, True, 0.0, -0.0)]
        assert [repr(y.item()) for y in found] == ["1", "1.0", "True", "0.0", "-0.0"]


def test_keywords_in_any_order():
    function, x, y = accy.jit(lambda a, b: a - b), accy.ones(1), accy.zeros(1)
    for _ in range(5):
        function(b=x, a=x), function(a=x, b=x)
    assert (function(b=x, a=y).item(), function(a=x, b=y).item()) == (-1, 1)


def test_containers_are_told_apart():
    function, x = accy.jit(lambda *trees: trees), accy.ones(())
    for trees in [((x,), x), ((x, x),), ([x], x), ((), x, x), (None, x, x), ([[[[[[x]]]]]], x)] * 2:
        assert repeated(function, *trees) == trees
    endless = []
    endless.append(endless)
    with pytest.raises(RecursionError):
        function(endless)


def test_a_warm_call_still_names_its_own_line():
    x, good, bad = accy.arange(4), accy.asarray([1]), accy.asarray([9])
    repeated(accy.take, x, good)
    for call in (
        lambda: x.take(bad),
        lambda: x.take(bad),
    ):
        with pytest.raises(IndexError, match=f"test_shortcut.py:{call.__code__.co_firstlineno}$"):
            call()


def test_transforms_of_a_jitted_function_are_traced_once():
    traces, x = [], accy.arange(3.0)

    @functools.partial(accy.jit, static_argnums=1)
    def power(x, n):
        traces.append(n)
        return x**n

    for _ in range(3):
        assert accy.vmap(accy.grad(power), (0, None))(x, 2).tolist() == [0, 2, 4]
        assert accy.vmap(accy.grad(power), (0, None))(x, 3).tolist() == [0, 3, 12]
    assert traces == [2, 3]
    scales = [1.0]
    wrapper = functools.wraps(power)(lambda x, n: scales[-1] * power(x, n))
    assert accy.grad(wrapper)(1.0, 2) == 2
    scales.append(5.0)
    assert accy.grad(wrapper)(1.0, 2) == 10


def test_tiny_results_are_aligned_for_streaming_stores():
    """Code for symbolic lengths may be scheduled for large arrays, and then be called on tiny ones."""
    double = accy.jit(lambda x: 2 * x)
    assert {double(accy.ones(16))._data.address % 64 for _ in range(20)} == {0}


def test_warm_calls_rebuild_every_kind_of_container():
    Pair = collections.namedtuple("Pair", "a b")
    Scaled = accy.tree.register_dataclass(dataclasses.make_dataclass("Scaled", ["scale", "x"]), ["x"])
    a, b, c = map(accy.asarray, (1, 2, 3))
    identity = accy.jit(lambda tree: tree)
    for tree in [
        {"z": a, "'\n": {2: b, (1,): None}, "": {}},
        [Pair(b, (a,)), Scaled(("s", 1), c), (), []],
        (collections.OrderedDict(z=a, a=b), collections.deque([c], 2), collections.defaultdict(list, z=a)),
        (collections.OrderedDict(z=a, a=b), collections.deque([c], 2), collections.defaultdict(set, z=a)),
        {str(n): (a, b, c)[n % 3] for n in range(40, 0, -1)},
        [{"x": a}, {"y": b, "z": c}],
        [{"x": a, "y": b}, {"z": c}],
        [{"x": a}, {"y": b, "z": c, "more": a}],
    ]:
        assert repr(repeated(identity, tree)) == repr(tree)


def test_dicts_in_any_order_that_warmed_up_on_one_array(device):
    function = accy.jit(lambda tree, **rest: 100 * tree["a"] + 10 * tree["z"]["b"] + rest["y"] - rest["c"])
    one, two, three, four = (accy.asarray(n, device=device) for n in range(1, 5))
    repeated(lambda: function({"z": {"b": one}, "a": one}, y=one, c=one))
    repeated(lambda: function({"a": one, "z": {"b": one}}, c=one, y=one))
    assert function({"z": {"b": two}, "a": one}, y=four, c=three) == 121
    assert function({"a": one, "z": {"b": two}}, c=three, y=four) == 121
    with pytest.raises(KeyError):
        function({"a": one, "z": {"other": two}}, c=three, y=four)


def test_a_warm_call_sees_each_field_of_a_dataclass():
    Scaled = accy.tree.register_dataclass(dataclasses.make_dataclass("Scaled", ["scale", "x"]), ["x"])
    function, given = accy.jit(lambda a: a.scale * a.x), Scaled(2, accy.asarray(3))
    assert repeated(function, given) == 6
    given.x = accy.asarray(4)
    assert function(given) == 8
    for given.scale, wanted in [(3, "12"), (3.0, "12.0"), (0.0, "0.0"), (-0.0, "-0.0"), (2, "8")]:
        assert repr(repeated(function, given).item()) == wanted


def test_warm_calls_take_numpy_arrays_in_every_form(device):
    function, square = accy.jit(lambda x, y: x + y), np.arange(16, dtype=np.float32).reshape(4, 4)
    zero, unaligned = accy.zeros((), device=device), np.zeros(65, np.uint8)[1:].view(np.float32).reshape(4, 4)
    unaligned[...] = square
    forms = [square, square.T, square[::-1], unaligned, square.astype(">f4"), square.view(np.int32)]
    for x in [*forms, square.reshape(2, 8), square[:0], square[1, 1, ...], square[1, 2]] * 2:
        assert np.array_equal(repeated(function, x, zero), x.astype(np.float32))
    with pytest.raises(TypeError, match="masked"):
        function(np.ma.array(square), zero)


@pytest.mark.parametrize("length", [3, 50_000])
def test_a_numpy_argument_is_neither_changed_nor_shared(length):
    x = np.ones(length)
    returned = repeated(accy.jit(lambda x: (x, x.reshape(1, -1))), x)
    added = repeated(accy.jit(lambda x: x.at[0].add(1), donate_argnums=0), x)
    assert (x == 1).all() and added[0] == 2
    x[:] = 7
    assert all((result == 1).all() for result in returned)


def test_containers_and_numpy_arrays_do_not_leak():
    Box = accy.tree.register_dataclass(dataclasses.make_dataclass("Box", ["tag", "x"]), ["x"])
    Pair = collections.namedtuple("Pair", "a b")
    x, values, tag = accy.ones(2), np.ones(2), (1, "tag")
    function, pair = accy.jit(lambda tree: sum(accy.tree.leaves(tree))), Pair(x, values)
    trees = [{"box": Box(tag, pair), "last": last} for last in (x, values[::-1], {1: x})]
    for tree in trees:
        repeated(function, tree)
    counted = (x, values, values.dtype, tag, pair, *(tree["box"] for tree in trees))
    before = [sys.getrefcount(item) for item in counted]
    assert [repeated(function, tree).tolist() for tree in trees] == [[3, 3]] * 3
    assert [sys.getrefcount(item) for item in counted] == before
