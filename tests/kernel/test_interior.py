import numpy as np
import pytest

import accy
from accy import kernel as k
from accy.base import dtypes, extents
from accy.kernel import ir
from accy.kernel.hardware import Target
from accy.kernel.interior import split_interior
from accy.kernel.vectorize import vectorize

SHIFTS = {
    "zeros": lambda xp, x: xp.pad(x, 2)[1:-3, 4:] + xp.pad(x, 70)[70:-70, :-140],
    "edges": lambda xp, x: xp.pad(x, 1, "edge")[2:, :-2] - xp.pad(x, 1, "edge")[:-2, 2:],
    "rolled": lambda xp, x: xp.roll(x, (1, -3), (0, 1)) * xp.roll(x[:, ::-1], 65, 1),
    "joined": lambda xp, x: xp.concatenate([x[:, :5] + 1, x[::-1], x[:, 7:9]], 1),
}


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("name", SHIFTS)
def test_the_interior_meets_the_border(name, dtype):
    x = np.random.default_rng(0).integers(99, size=(61, 900)).astype(dtype)
    for dynamic in (False, True):
        found = accy.jit(lambda x: SHIFTS[name](accy, x), dynamic=dynamic)(x)
        np.testing.assert_array_equal(found, SHIFTS[name](np, x))


@pytest.mark.parametrize("n", [2**16, extents.symbol("n", 2, 2**20, hint=2**16)], ids=str)
def test_the_interior_has_no_mask(n):
    with k.Builder("shift", Target(False, 1, 32, 2**20)) as builder:
        out, x = (k.parameter(dtypes.float32, (n,), writable) for writable in (True, False))
        for i in k.vectorized(n, 8):
            out[i] = k.branch(i < k.lift(n) - 1, lambda i=i: x[i + 1], lambda: 0.0)
    loop = vectorize(split_interior(builder.kernel())).body[0]
    masks = [
        [
            len(op.operands) - 1
            for op in ir.ops(arm)
            if op.name == "load" and op.operands[0].memory is x.memory
        ]
        for arm in ir.blocks_of(loop.body[-1])
    ]
    assert masks == [[0], [1]]
