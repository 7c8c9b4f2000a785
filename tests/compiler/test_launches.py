import numpy as np
import pytest

import accy


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(), (3,), (1001,)])
def test_a_kernel_full_of_maths_calls_one_copy_of_each(dtype, shape):
    def chain(xp, x):
        for _ in range(14):
            x = xp.atan2(xp.sin(x), 1.5) + 1
        return x

    x = np.random.default_rng(0).normal(size=shape).astype(dtype)
    jitted = accy.jit(chain, static_argnums=0)
    np.testing.assert_allclose(jitted(accy, x), chain(np, x), rtol=20 * np.finfo(dtype).eps)
    assert accy.explain(jitted, accy, x).stage("llvm").count("call void @sin") >= 14
