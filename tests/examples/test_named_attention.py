import numpy as np
import scipy.special

import accy
from examples import named_attention


def test_it_matches_positional_attention(device):
    with accy.default_device(device):
        weights, x = named_attention.random_inputs()
        found = accy.jit(named_attention.attention)(weights, x).unnamed("batch", "time", "embed")
    w, x = accy.tree.map(np.asarray, (weights, x))
    q, k, v = ((x @ w[name]).reshape(8, 32, 4, 16).swapaxes(1, 2) for name in ("query", "key", "value"))
    shares = scipy.special.softmax(np.where(np.tri(32), q @ k.mT / 4, -np.inf), -1)
    expected = (shares @ v).swapaxes(1, 2).reshape(8, 32, 64) @ w["output"].T
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_it_runs(capsys):
    with accy.default_device("reference"):
        named_attention.main()
    assert "has no axis called 'embed'" in capsys.readouterr().out
