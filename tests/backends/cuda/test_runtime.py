"""The CUDA runtime, on plans made by hand."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from accy import kernel as k
from accy.backends import get_device
from accy.backends.cuda.architecture import describe
from accy.backends.host import view
from accy.backends.plan import Branch, HostCall, Launch, Plan, Repeat, Slot, While
from accy.base import dtypes, extents
from accy.base.errors import CheckError, DeviceError
from accy.tensor.node import Type

N, I, J = (extents.symbol(name, 0, 10**6) for name in "nij")  # noqa: E741
X, OUT, FLAG = Slot("argument", 0), Slot("output", 0), Slot("flag", 0)
FIRST, SECOND, CONDITION = Slot("arena", 64), Slot("arena", 64 + 64 * N), Slot("arena", 0)
VECTOR = Type(dtypes.int64, (N,))


@k.define
def affine(out: k.Out, x: k.In, scale, shift):
    for i in k.parallel(out.shape[0]):
        out[i] = scale * x[i] + k.lift(shift)


@k.define
def update(x: k.Out, scale, shift):
    for i in k.parallel(x.shape[0]):
        x[i] = scale * x[i] + k.lift(shift)


@k.define
def total(out: k.Out, x: k.In, y: k.In):
    for i in k.parallel(out.shape[0]):
        out[i] = x[i] + y[i]


@k.define
def starts_below(out: k.Out, x: k.In, limit):
    out[()] = x[0] < limit


@k.define
def check_below(flag: k.Out, x: k.In, limit):
    if x[0] >= limit:
        flag[()] = 1


class Steps:
    def __init__(self, device):
        self.device = device

    def launch(self, definition, slots, *rest, first=VECTOR):
        types = [first] + [VECTOR] * (len(slots) - 1)
        return Launch(definition.instantiate(self.device.target, *types, *rest), slots)

    def copy(self):
        return self.launch(affine, (OUT, X), 1, 0)

    def update(self, scale, shift):
        return self.launch(update, (OUT,), scale, shift)

    def below(self, limit):
        return self.launch(starts_below, (CONDITION, OUT), limit, first=Type(dtypes.bool_, ()))

    def check(self, limit):
        return self.launch(check_below, (FLAG, OUT), limit, first=Type(dtypes.int32, ()))

    def load(self, *steps, checks=False, host=False):
        """A function from a vector to a vector. With `host`, the plan is run step by step."""
        errors = (lambda: CheckError("too large"),) * checks
        steps += (HostCall(lambda: None, (), ()),) * host
        plan = Plan((N,), 1, (8 * N,), (np.arange(8),), errors, 64 + 128 * N, steps, (OUT,))
        executable, device = self.device.load(plan), self.device

        def function(x):
            (result,) = executable([device.upload(np.asarray(x, np.int64))], [len(x)])
            return device.download(result, dtypes.int64, (len(x),)).tolist()

        return function


@pytest.fixture
def steps(card):
    return Steps(card)


both_ways = pytest.mark.parametrize("host", [False, True], ids=["graph", "stepped"])


def test_a_card_older_than_sm_80_is_refused():
    with pytest.raises(DeviceError, match="sm_80 or later, but this is sm_75"):
        describe((7, 5), 13000, 40, 65536)


def test_a_card_that_is_not_there_is_named(card):
    with pytest.raises(DeviceError, match="cuda:99"):
        get_device("cuda:99")


@pytest.mark.parametrize("array", [np.arange(24.0).reshape(4, 6).T[::2], np.float32(3)[...], np.ones((0, 3))])
def test_arrays_come_back_as_they_went(card, array):
    np.testing.assert_array_equal(card.download(card.upload(array), array.dtype, array.shape), array)


def test_pinned_memory_may_change_once_it_is_uploaded(card):
    with card.context:
        source = view(card.memory.pinned.allocate(2**24), dtypes.int64, (2**21,))
    source[:] = 1
    storage = card.upload(source)
    source[::-1] = 2
    assert card.download(storage, source.dtype, source.shape).max() == 1


def test_memory_is_used_again(card):
    address = card.upload(np.ones(1000)).address
    assert address == card.upload(np.ones(999)).address


def test_running_out_of_memory_leaves_the_card_usable(card, steps):
    with card.context, pytest.raises(MemoryError, match="cannot allocate"):
        card.memory.allocate(2**45)
    assert steps.load(steps.copy())([1, 2]) == [1, 2]


def test_a_lender_lives_until_the_work_is_done(card):
    owner = card.upload(np.arange(4))
    loan, alive = card.borrow(owner.address, owner), weakref.ref(owner)
    assert card.download(card.copy(loan.address + 8, 16), dtypes.int64, (2,)).tolist() == [1, 2]
    with pytest.raises(DeviceError, match="aligned"):
        card.borrow(owner.address + 8, owner)
    del owner, loan
    gc.collect()
    assert alive()
    card.order_before(1)
    card.synchronize()
    assert not alive()


def test_one_kernel_at_any_length(steps):
    function = steps.load(steps.launch(affine, (OUT, X), 3, N))
    for n in (5, 0, 1000, 5):
        assert function(range(n)) == [3 * i + n for i in range(n)]


def test_a_graph_follows_its_arguments_lengths_and_arena(card, steps):
    fork = steps.launch(affine, (FIRST, X), 2, 0), steps.launch(affine, (SECOND, X), 3, 1)
    function = steps.load(*fork, steps.launch(total, (OUT, FIRST, SECOND)))
    held = []
    for start, n in enumerate([4, 4, 4, 0, 0, 3000, 3000, 4, 4, 4]):
        held.append(card.upload(np.ones(n)))
        assert function(range(start, start + n)) == [5 * i + 1 for i in range(start, start + n)]


def test_constants_are_read(steps):
    assert steps.load(steps.launch(total, (OUT, X, Slot("constant", 0))))([5, 5, 5]) == [5, 6, 7]


@both_ways
@pytest.mark.parametrize("count", [0, 3, 150, 1100])
def test_repeat_counts(steps, host, count):
    function = steps.load(steps.copy(), Repeat(I, count, (steps.update(-1, I * I),)), host=host)
    for start in (1, 2):
        expected = start
        for i in range(count):
            expected = i * i - expected
        assert function([start]) == [expected]


@both_ways
def test_nested_loops_start_afresh(steps, host):
    inner = Repeat(J, N, (steps.update(1, I * J), steps.update(1, 1)))
    function = steps.load(steps.copy(), Repeat(I, 8, (inner,)), host=host)
    assert function([0] * 70) == [sum(i * j + 1 for i in range(8) for j in range(70))] * 70


@both_ways
def test_branches_inside_a_while(steps, host):
    branch = Branch(CONDITION, (steps.update(1, 3),), (steps.update(2, 0),))
    loop = While((steps.below(100),), CONDITION, (steps.below(10), branch))
    function = steps.load(steps.copy(), loop, steps.below(0), Branch(CONDITION, (), ()), host=host)
    assert [function([start])[0] for start in (0, 7, 500)] == [192, 160, 500]


@both_ways
def test_a_failed_check_stops_a_loop_and_raises_once(card, steps, host):
    endless = While((steps.below(1000),), CONDITION, (steps.update(1, 0), steps.check(5)))
    function = steps.load(steps.copy(), endless, checks=True, host=host)
    for _ in range(2):
        with pytest.raises(CheckError, match="too large"):
            function([7])
        card.synchronize()
        assert function([2000]) == [2000]


def test_the_host_sees_each_iteration_and_may_run_other_programs(steps):
    other = steps.load(steps.launch(affine, (FIRST, X), 9, 0), steps.launch(affine, (OUT, FIRST), 1, 0))
    seen = []
    call = HostCall(lambda x: seen.append(other(x)), (FIRST,), (VECTOR,))
    body = steps.launch(update, (FIRST,), 2, 0), call
    there, back = steps.launch(affine, (FIRST, X), 1, 0), steps.launch(affine, (OUT, FIRST), 1, 0)
    assert steps.load(there, Repeat(I, 2, body), back)([1, 2]) == [4, 8]
    assert seen == [[18, 36], [36, 72]]


def test_threads_share_an_executable(steps):
    function = steps.load(
        steps.launch(affine, (FIRST, X), 2, 0), steps.launch(affine, (OUT, FIRST), 1, 1), steps.update(1, 1)
    )
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda i: function([i] * 9), range(40))) == [[2 * i + 2] * 9 for i in range(40)]
