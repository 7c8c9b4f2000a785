import numpy as np
import pytest

from accy.base import dtypes
from accy.base.elementwise import ELEMENTWISE, evaluate
from accy.tensor import primitives as p
from accy.tensor.node import Type
from accy.tensor.program import record
from accy.tensor.reference import Reference
from accy.transforms.jvp import jvp

SMOOTH = [op for op, row in ELEMENTWISE.items() if dtypes.float64 in row.dtypes and not row.predicate]
POINTS = np.array([[-2.7, -0.6, 0.3, 0.8, 1.9, 14.2], [1.2, -0.25, 0.7, -1.3, 0.4, 3.0]])


@pytest.mark.parametrize("op", SMOOTH)
def test_two_orders_match_differences(op):
    arguments = list(POINTS[: ELEMENTWISE[op].arity])
    arguments = [x[np.isfinite(evaluate(op, *arguments))] for x in arguments]
    program = record(lambda *xs: [p.apply(op, *xs)], [Type(x.dtype, x.shape) for x in arguments])
    for _ in range(2):
        tangents = [np.full_like(x, 1 + at) for at, x in enumerate(arguments)]
        up, down = (
            Reference().run(program, [x + step * t for x, t in zip(arguments, tangents, strict=True)])[-1]
            for step in (1e-6, -1e-6)
        )
        count = len(program.results)
        program, arguments = (
            jvp(program, [True] * len(arguments), [False] * (count - 1) + [True]),
            arguments + tangents,
        )
        np.testing.assert_allclose(
            Reference().run(program, arguments)[-1], (up - down) / 2e-6, rtol=1e-6, atol=1e-7
        )
