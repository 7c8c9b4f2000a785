import numpy as np
import pytest

import accy
from accy.array import tracing
from accy.backends.cuda.architecture import H100
from accy.compiler.pipeline import plan_program

CASES = [
    ((3, 5001), (1, 0), "f4"),
    ((4100, 2), (1, 0), "f2"),
    ((300, 70), (1, 0), "f4"),
    ((301, 70), (1, 0), "f2"),
    ((2, 259, 33), (0, 2, 1), "f4"),
    ((201, 3, 11), (2, 1, 0), "f2"),
    ((101, 70), (1, 0), "f4"),
    ((64, 512), (1, 0), "f2"),
    ((9, 1, 40, 33), (3, 1, 2, 0), "i1"),
    ((40, 1, 9, 33), (3, 1, 2, 0), "i1"),
    ((3, 20, 5, 30), (0, 2, 3, 1), "f8"),
    ((500, 3, 3), (0, 2, 1), "f4"),
    ((3, 2, 2, 20, 24), (0, 3, 1, 4, 2), "f2"),
]


@pytest.mark.parametrize(("shape", "axes", "dtype"), CASES, ids=str)
@pytest.mark.parametrize("place", ["cpu", "simulator", "cuda"])
def test_with_work_on_both_sides(request, place, shape, axes, dtype):
    if place == "cuda":
        request.getfixturevalue("card")
    rng = np.random.default_rng(0)
    x = rng.integers(-9, 9, shape).astype(dtype)
    y = rng.integers(-9, 9, x.transpose(axes).shape).astype(dtype)

    def function(x, y):
        return (x * x).transpose(axes) + y, (x > 0).transpose(axes)

    found = accy.jit(function)(accy.asarray(x, device=place), y)
    for got, expected in zip(found, function(x, y), strict=True):
        np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(accy.permute_dims(accy.asarray(x, device=place), axes), x.transpose(axes))


def test_a_gpu_block_is_not_spent_on_each_tiny_matrix():
    program = tracing.trace(lambda x: x.mT, np.zeros((4096, 3, 3), "f")).program
    (launch,) = plan_program(program, H100.target).steps
    assert launch.kernel.blocks * launch.kernel.threads <= 4096 * 9


def test_no_rows_of_a_symbolic_length(compiled):
    function = compiled(lambda x: x.T, accy.spec(accy.float32, ("n", 18)))
    assert function(np.ones((0, 18), "f"))[0].shape == (18, 0)
