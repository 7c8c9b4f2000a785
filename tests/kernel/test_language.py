"""The front end, against the same functions run by Python itself."""

import numpy as np
import pytest

from accy import kernel as k
from accy.base.dtypes import float32, float64, int32, int64
from accy.base.errors import KernelError
from accy.kernel import ir
from accy.kernel.simulator import GPU


@k.define(schedule=k.thread_blocks(32))
def mapped(out: k.Out, x: k.In, function):
    for i in k.parallel(out.shape[0]):
        out[i] = function(x[i])


def chain_of_branches(n):
    if n < 0:
        result = -1
    elif n % 2 == 0 and not n > 10 or 20 < n <= 25:  # noqa: RUF021
        result = n * 3
    else:
        result = n if n % 3 else 100
    return result


def early_returns(n):
    if n < 3:
        return 7
    n = n * 2
    if n > 40:
        if n % 3 == 0:
            return n
        n += 1
    return -n


def collatz_steps(n):
    steps = 0
    while n > 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


def break_and_continue(n):
    total = 0
    for i in range(50):
        if i % 3 == 0:
            continue
        if i > n:
            break
        total += i
    return total


def break_from_an_endless_loop(n):
    total = 0
    while True:
        n -= 3
        if n % 2:
            continue
        if n < 0:
            break
        total += n
    return total


def break_stops_a_long_loop(n):
    found = -1
    for i in range(10**12):
        if i * i >= n:
            found = i
            break
    return found


def return_stops_nested_loops(n):
    for i in range(1, 10**12):
        for j in range(i):
            if i * j > n:
                return 100 * i + j
    return -1


def break_leaves_only_the_inner_loop(n):
    total = 0
    for i in range(n % 5):
        for j in range(10):
            if j > i:
                break
            total += j
        total += 100
    return total


def return_from_a_while(n):
    while n > 0:
        if n % 7 == 0:
            return n
        n -= 2
    return -5


def stepped_ranges(n):
    total = 0
    for i in range(n, 3, -4):
        total += i
    for i in range(2, n, abs(n) % 3 + 1):
        total -= 2 * i
    return total


def jumps_in_an_unrolled_loop(n):
    total = 0
    for prime in (2, 3, 5, 7):
        if n % prime == 0:
            continue
        if n % prime == 4:
            break
        if n == 3 * prime + 1:
            return -prime
        total += prime
    return total


def swapped_tuple(n):
    pair = (0, 1)
    for _ in range(n):
        pair = (pair[1], pair[0] + pair[1])
    return pair[0]


def inner_function(n):
    def clamped(x, limit=9):
        if x > limit:
            return limit, 1
        return x, n

    a, b = clamped(n)
    return max(a, b, 2) - min(n, 0)


def counter_outlives_its_loop(n):
    i = -1
    for i in range(n):
        if i == 6:
            break
    return i


def flag_set_in_a_loop(n):
    prime = n > 1
    for divisor in range(2, n):
        if n % divisor == 0:
            prime = False
    return 1 if prime else 0


def division_of_negative_indices(n):
    total = 0
    for i in range(-4, 4):
        total += i // 3 + i % 3 * n + (i * n) // -5
    return total


def assignments_in_tests(n):
    steps = last = 0
    while (n := n - 2) > 0:
        if (last := last + n) > 20:
            continue
        steps += 1
    return 1000 * n + 100 * steps + last


def builtins_and_their_options(n):
    zero, one = range(2)
    powers = tuple(n**i for i in range(3))
    total = sum((i for i in range(n)), start=len(list(range(4)))) + sum(powers, start=zero)
    return total + max([*powers, *range(5)], default=one) + divmod(50, abs(n) + 1)[1]


def and_and_or_give_an_operand(n):
    return (n % 3 or 7) + 10 * (n % 2 and n) + (n > 1) * (n < 9)


def a_list_grows_after_a_return(n):
    terms = [1]
    if n < 0:
        return 0
    terms.append(n)
    return sum(terms)


@pytest.mark.parametrize(
    "function",
    [
        assignments_in_tests,
        builtins_and_their_options,
        and_and_or_give_an_operand,
        a_list_grows_after_a_return,
        chain_of_branches,
        early_returns,
        collatz_steps,
        break_and_continue,
        break_from_an_endless_loop,
        break_stops_a_long_loop,
        return_stops_nested_loops,
        break_leaves_only_the_inner_loop,
        return_from_a_while,
        stepped_ranges,
        jumps_in_an_unrolled_loop,
        swapped_tuple,
        inner_function,
        counter_outlives_its_loop,
        flag_set_in_a_loop,
        division_of_negative_indices,
    ],
)
def test_control_flow_means_what_it_means_in_python(run, function):
    x = np.arange(-3, 34)
    assert run(mapped, np.zeros_like(x), x, k.inline(function)).tolist() == [function(n) for n in x.tolist()]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32"])
def test_an_int_that_does_not_fit_compares_correctly(run, dtype):
    def tests(n):
        return (n < 200) + 2 * (n > -1) + 4 * (n == -1) + 8 * (n != 255) + 16 * (n >= 3_000_000_000)

    x = np.arange(-130, 130).astype(dtype)
    assert run(mapped, np.zeros(260, int), x, k.inline(tests)).tolist() == [*map(tests, x.tolist())]


def test_the_middle_of_a_chained_comparison_happens_once(run):
    @k.define
    def counted(out: k.Out):
        out[1] = 0 <= out.atomic("add", 0, 1) < 1

    assert run(counted, np.zeros(2, int32)).tolist() == [1, 1]


def test_a_variable_widens_to_what_its_loop_gives_it(run):
    @k.inline
    def series(x):
        whole, tenth = 0, 0.1
        for _ in range(3):
            whole, tenth = whole + x, tenth * x
        assert whole.dtype == tenth.dtype == float64
        return whole + tenth

    x = np.linspace(0, 1, 9)
    np.testing.assert_array_equal(run(mapped, np.zeros(9), x, series), x + x + x + 0.1 * x * x * x)


def test_a_python_number_takes_the_type_of_the_other_arm(run):
    @k.inline
    def scaled(x):
        factor = k.convert(0.1, x.dtype) if x > 0.5 else 0.3
        return x * factor

    x = np.linspace(0, 1, 9)
    np.testing.assert_array_equal(run(mapped, np.zeros(9), x, scaled), x * np.where(x > 0.5, 0.1, 0.3))


def test_and_does_not_evaluate_what_it_guards(run):
    @k.define
    def rises(out: k.Out, x: k.In):
        for i in k.parallel(out.shape[0]):
            out[i] = i + 1 < x.shape[0] and x[i + 1] > x[i]

    x = np.random.default_rng(0).random(40)
    assert run(rises, np.zeros(40, bool), x).tolist() == [*(x[1:] > x[:-1]), False]


def test_scalars_compile_time_arguments_and_two_axes(run):
    @k.define
    def shifted_transpose(out: k.Out, shift: float, x: k.In, negate):
        for i, j in k.parallel(*out.shape):
            out[i, j] = (-x[j, i] if negate else x[j, i]) + shift

    x = np.arange(19 * 5, dtype=float32).reshape(19, 5)
    result = run(shifted_transpose, np.zeros((5, 19), float32), np.float32(2), x, True)
    np.testing.assert_array_equal(result, 2 - x.T)


def test_local_arrays_take_run_time_indices(run):
    @k.inline
    def commonest_digit(n):
        counts = k.local(4, int32)
        for digit in k.unrolled(4):
            counts[digit] = 0
        while n > 0:
            counts[n % 4] += 1
            n //= 4
        return max(counts[digit] for digit in k.unrolled(4))

    x = np.arange(1, 2000, 37)
    expected = [max(np.base_repr(n, 4).count(digit) for digit in "0123") for n in x]
    assert run(mapped, np.zeros_like(x), x, commonest_digit).tolist() == expected


def test_explicit_vectors(run):
    @k.define
    def reversed_sums(out: k.Out, x: k.In):
        total = 0
        for row in range(x.shape[0]):
            total += x.vector((row, 0), 4)
        out[0] = k.permute(total, k.pack([total[0]] * 4), [3, 2, 1, 4])

    x = np.arange(12, dtype=float32).reshape(3, 4)
    np.testing.assert_array_equal(run(reversed_sums, np.zeros(4, float32), x), x.sum(0)[::-1])


def test_atomics_count_every_thread(run):
    @k.define
    def histogram(out: k.Out, x: k.In):
        for i in k.parallel(x.shape[0]):
            out.atomic("add", x[i], 1)

    x = np.random.default_rng(0).integers(0, 7, 1000)
    np.testing.assert_array_equal(run(histogram, np.zeros(7, int64), x), np.bincount(x))


def test_a_branch_that_ranges_decide_is_not_built():
    @k.define
    def guarded(out: k.Out):
        for i in range(8):
            if i < 8:
                out[i] = 1
            else:
                raise AssertionError

    body = guarded.instantiate(GPU, np.zeros(8)).body
    assert [type(statement) for statement in ir.walk(body)] == [ir.For, ir.Op]


def writes_to_an_input(out: k.Out, x: k.In):
    x[0] = 1  # is an input


def uses_a_name_from_one_arm(out: k.Out, x: k.In):
    if x[0] > 0:
        y = x[1]
    out[0] = y  # on every path


def indexes_with_a_float(out: k.Out, x: k.In):
    out[x[0]] = 1  # must be an integer


def gives_too_many_indices(out: k.Out, x: k.In):
    out[0] = x[0, 0]  # cannot take 2 indices


def shifts_a_float(out: k.Out, x: k.In):
    out[0] = x[0] << 1  # left_shift does not take


def unrolls_a_run_time_count(out: k.Out, x: k.In):
    for i in k.unrolled(x[0].astype(int32)):  # compile-time integer
        out[i] = 0


def branches_in_plain_python(out: k.Out, x: k.In):
    out[0] = sorted([x[0], x[1]])[0]  # decorate that with k.inline


def changes_a_variable_into_a_tuple(out: k.Out, x: k.In):
    y = 0
    for _ in range(4):
        y = (y, y)  # must keep its form


def uses_try(out: k.Out, x: k.In):
    try:  # cannot hold this statement
        out[0] = 1
    finally:
        pass


def asks_for_a_huge_local_array(out: k.Out, x: k.In):
    k.local(1 << 20, float32)  # holds at most


def changes_a_list_in_a_branch(out: k.Out, x: k.In):
    totals = [[x[0]]]
    if x[1] > 0:
        totals[0][0] += 1  # totals cannot be changed in place


def changes_a_dict_in_a_loop(out: k.Out, x: k.In):
    seen = {"count": 0}
    for _ in range(4):
        seen["count"] += 1  # seen cannot be changed in place


def starts_a_variable_as_none(out: k.Out, x: k.In):
    previous = None
    for i in range(4):
        out[i] = 0 if previous is None else previous  # previous must hold a number
        previous = x[i]


def counts_the_items_of_a_generator(out: k.Out, x: k.In):
    count = 0
    for _ in (x[i] for i in range(4)):
        count += 2  # count cannot be carried


def assigns_in_a_skipped_operand(out: k.Out, x: k.In):
    out[0] = x[0] > 0 and (y := x[1]) > y / 2  # may be skipped


def orders_by_a_key(out: k.Out, x: k.In):
    out[0] = max(x[0], x[1], key=abs)  # max takes no key


def lists_a_run_time_loop(out: k.Out, x: k.In):
    out[0] = len(list(enumerate(range(4))))  # a list cannot be made


def takes_a_negative_for_an_unsigned(out: k.Out, x: k.In):
    out[0] = max(x[0].astype("uint8"), -1)  # -1 does not fit uint8


@pytest.mark.parametrize(
    "function",
    [
        changes_a_list_in_a_branch,
        changes_a_dict_in_a_loop,
        starts_a_variable_as_none,
        counts_the_items_of_a_generator,
        assigns_in_a_skipped_operand,
        orders_by_a_key,
        lists_a_run_time_loop,
        takes_a_negative_for_an_unsigned,
        writes_to_an_input,
        uses_a_name_from_one_arm,
        indexes_with_a_float,
        gives_too_many_indices,
        shifts_a_float,
        unrolls_a_run_time_count,
        branches_in_plain_python,
        changes_a_variable_into_a_tuple,
        uses_try,
        asks_for_a_huge_local_array,
    ],
)
def test_a_mistake_is_reported_at_its_line(function, raises_at_comment):
    with raises_at_comment(function):
        k.define(function).instantiate(GPU, np.zeros(4), np.zeros(4))


def test_the_language_needs_a_kernel():
    with pytest.raises(KernelError, match="only be used inside a kernel"):
        k.barrier()
