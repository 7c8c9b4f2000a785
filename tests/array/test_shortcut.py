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
        [{"x": a}, {"y": b, "z": c}],
        [{"x": a, "y": b}, {"z": c}],
        [{"x": a}, {"y": b, "z": c, "more": a}],
    ]:
        assert repr(repeated(identity, tree)) == repr(tree)
