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
