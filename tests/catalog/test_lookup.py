import numpy as np
import pytest
import scipy.special

import accy
from accy import catalog as c
from accy import float32, int32
from accy.base.errors import DTypeError, ShapeError


def test_every_entry_is_found_by_its_own_name_and_version():
    entries = c.entries()
    assert len({entry.target for entry in entries}) == len(entries)
    for entry in entries:
        assert c.find(entry.target, entry.version) == c.find(entry.target) == entry
        assert c.find(entry.target, entry.version + 1) is None
    assert c.find("no such kernel", 1) is None


@pytest.mark.parametrize(
    "query",
    [
        c.Activation("silu", int32, 8),
        c.Activation("silu", float32, 0),
        c.Activation("silu", float32, -1),
        c.Activation("cosine", float32, 8),
        c.Fused("silu", float32, 8),
        c.MatrixProduct(float32, 4, 4, 0),
        c.MatrixProduct(accy.bool, 4, 4, 4),
        c.BatchedProduct(float32, int32, 1, 8, 8, 8),
        c.Layout(float32, (2, 3), (0, 0)),
        c.Layout(float32, (2, 3), (0, 2)),
        c.Reduction("subtract", float32, 2, 3, 1),
        c.Scan("subtract", float32, 2, 3, 1),
        c.RowNormalization("softmax", float32, 2, 3, weight=True),
        c.Attention(float32, 1, 3, 2, 4, 4, 8, 8),
        c.Random("dice", 8),
        c.Stencil(float32, 1, (4, 4), (3,), "valid"),
    ],
    ids=str,
)
def test_an_unsupported_query_gives_none(query, compiling):
    assert c.select(query, compiling) is None


def test_a_name_or_version_narrows_the_search():
    query = c.Activation("silu", float32, 8)
    found = c.select(query)
    assert c.select(query, target=found.target, version=found.version) == found
    assert c.select(query, version=found.version + 1) is None
    assert c.select(query, target="gather") is None


def test_dtypes_and_lengths_may_be_spelled_in_any_usual_way():
    expected = c.select(c.Layout(float32, (2, 3), (1, 0)))
    assert c.select(c.Layout("float32", [np.int64(2), 3], [1, 0])) == expected
    assert c.select(c.Layout(np.float32, (2, 3), (1, 0))) == expected


@pytest.mark.parametrize(
    ("function", "meaning"),
    [
        ("gelu", lambda x: x * scipy.special.ndtr(x)),
        ("gelu_tanh", lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))),
        ("sigmoid", scipy.special.expit),
        ("softplus", lambda x: np.logaddexp(x, 0)),
        ("log_sigmoid", scipy.special.log_expit),
    ],
)
def test_each_activation_is_the_one_named(function, meaning, compiling):
    x = np.linspace(-3, 3, 13)
    found = c.select(c.Activation(function, x.dtype, 13), compiling)(x)
    np.testing.assert_allclose(found, meaning(x), atol=1e-12)


def test_the_default_schedule_is_the_first_candidate(compiling):
    found = c.select(c.MatrixProduct(float32, 512, 512, 512), compiling)
    assert found.schedule == found.schedules[0]
    assert len(found.schedules) == len(set(found.schedules)) > 1


def test_a_selected_kernel_can_be_mapped(compiling):
    found, x = c.select(c.Scan("add", float32, 1, 20, 1), compiling), np.ones((3, 1, 20, 1), np.float32)
    np.testing.assert_array_equal(accy.vmap(found)(accy.asarray(x, device=compiling)), x.cumsum(2))


def test_mistakes_are_named():
    with pytest.raises(DTypeError, match=r"expected a query.*Activation"):
        c.select("silu")
    with pytest.raises(DTypeError, match="lengths of a query are integers"):
        c.select(c.Activation("silu", float32, 2.5))
    with pytest.raises(ShapeError, match=r"takes \(float32\[8\]\).*but got \(float32\[7\]\)"):
        c.select(c.Activation("silu", float32, 8))(np.ones(7, np.float32))
