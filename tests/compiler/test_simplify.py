import numpy as np
import pytest

import accy
from accy.compiler.simplify import simplify


def ops(function, *shapes):
    program = accy.trace(function, *(accy.spec(accy.float32, shape) for shape in shapes))._recorded.program
    return [(node.op, node.shape) for node in simplify(program).nodes if node.op != "constant"]


def test_equal_work_is_done_once():
    assert [op for op, _ in ops(lambda x: accy.exp(x) + accy.exp(x), (4,))] == ["exp", "add"]


def test_views_that_cancel_are_dropped():
    assert ops(lambda x: x.T.T.reshape(-1).reshape(3, 4) * 1, (3, 4)) == []


def test_work_moves_ahead_of_a_broadcast():
    assert ops(lambda x: accy.exp(accy.broadcast_to(x, (9, 4))), (4,)) == [
        ("exp", (4,)),
        ("broadcast", (9, 4)),
    ]


def test_constants_fold():
    assert ops(lambda x: accy.exp(accy.zeros_like(x)) * x, (4,)) == []


def test_what_would_change_a_zero_or_a_nan_stays():
    for function, op in [
        (lambda x: x + 0, "add"),
        (lambda x: x * 0, "multiply"),
        (lambda x: x / 3, "divide"),
    ]:
        assert (op, (4,)) in ops(function, (4,))


@pytest.mark.parametrize("columns", [[2, 1, 0], [3, -1], [0, 0, 3, 1, 2, 4, 4]], ids=str)
def test_a_few_fixed_columns_need_no_gather(columns):
    x, picked = np.arange(1500).reshape(3, 100, 5), accy.jit(lambda x: x[..., columns])
    assert "gather" not in accy.explain(picked, x).stage("selected")
    np.testing.assert_array_equal(picked(x), x[..., columns])


def test_a_count_that_starts_at_zero_divides_like_data(compiled):
    found = compiled(lambda x: (2 * accy.arange(100) + 3) // accy.arange(100) + x, np.zeros(100, "i4"))
    np.testing.assert_array_equal(found, [0, *((2 * i + 3) // i for i in range(1, 100))])
