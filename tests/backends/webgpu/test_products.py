import numpy as np
import pytest

import accy


@pytest.mark.parametrize("dynamic", [False, True])
def test_operands_that_are_padded_to_whole_tiles(dynamic):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype(np.float32) for shape in ((515, 37), (37, 601)))
    np.testing.assert_array_equal(accy.jit(lambda a, b: a @ b + 1, dynamic=dynamic)(a, b), a @ b + 1)
