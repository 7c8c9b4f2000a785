"""What is guessed of an operand's layout, against NumPy's strides for the same views."""

import numpy as np
import pytest

import accy
from accy.library.matmul import views

VIEWS = {
    "transposed": lambda xp, x: xp.permute_dims(x, (2, 0, 1)),
    "joined": lambda xp, x: xp.permute_dims(x, (2, 0, 1)).reshape(8, 24),
    "joined across a gap": lambda xp, x: xp.permute_dims(x, (1, 0, 2)).reshape(24, 8),
    "cut": lambda xp, x: x[:, 1:5].reshape(4, 2, 16),
    "joined across a cut": lambda xp, x: x[:, 1:5].reshape(16, 8),
    "strided": lambda xp, x: x[::2, :, ::2],
    "repeated": lambda xp, x: xp.broadcast_to(x[:, :1], (3, 4, 5, 8)),
}


@pytest.mark.parametrize("name", VIEWS)
def test_steps(name):
    x = np.zeros((4, 6, 8), np.int8)
    view = VIEWS[name](np, x)
    (node,) = accy.trace(lambda x: VIEWS[name](accy, x), x)._recorded.program.results
    expected = [step // x.itemsize for step in view.strides] if np.shares_memory(view, x) else None
    assert views.steps(node) == expected
