import numpy as np
import pytest
from scipy import special

import accy
from accy import nn
from accy.base.errors import DTypeError, ShapeError

LABELS = np.array([3, 0, 18, 7, 7])


def losses(logits, labels=LABELS):
    return -special.log_softmax(logits, -1)[np.arange(len(labels)), labels]


def test_cross_entropy(matches):
    matches(lambda x: nn.cross_entropy(x, LABELS), losses, (5, 19))


def test_cross_entropy_down_columns_with_ignored_rows(matches):
    labels = np.where(LABELS == 7, -100, LABELS)
    matches(
        lambda x: nn.cross_entropy(x, labels, axis=0, ignore_index=-100, reduction="mean"),
        lambda x: losses(x.T)[:3].mean(),
        (19, 5),
    )


def test_cross_entropy_at_the_extremes():
    with accy.default_device("reference"):
        logits = accy.asarray([[3e4, 3e4], [-np.inf, 0]], dtype=accy.float16)
        result = nn.cross_entropy(logits, np.uint8([0, 1]), ignore_index=-100)
        assert result.dtype == accy.float32
        np.testing.assert_allclose(result, [np.log(2), 0], rtol=1e-6)
        assert float(nn.cross_entropy(logits, [1, 1], ignore_index=1, reduction="mean")) == 0


def test_embedding(matches):
    ids = np.array([[1, 4, 1], [0, 1, 6]])
    matches(lambda table: nn.embedding(table, ids), lambda table: table[ids], (7, 19))


def test_one_hot(device):
    ids = accy.asarray(LABELS, device=device)
    np.testing.assert_array_equal(nn.one_hot(ids, 19), np.eye(19, dtype=np.float32)[LABELS], strict=True)
    np.testing.assert_array_equal(
        nn.one_hot(ids, 19, bool, axis=0), np.eye(19, dtype=bool)[LABELS].T, strict=True
    )


@pytest.mark.parametrize("bad", [-1, 4, 2**32])
@pytest.mark.parametrize(
    "function",
    [nn.embedding, nn.cross_entropy, lambda _, ids: nn.one_hot(ids, 4)],
    ids=["embedding", "cross_entropy", "one_hot"],
)
def test_a_class_out_of_range_raises(device, function, bad):
    with pytest.raises(IndexError, match=r"test_labels\.py"):
        np.asarray(function(accy.ones((4, 4), device=device), np.array([0, 1, bad, 2])))


def test_labels_of_the_wrong_kind():
    logits = np.ones((3, 4), np.float32)
    with pytest.raises(DTypeError, match="integer classes"):
        nn.cross_entropy(logits, np.ones(3))
    with pytest.raises(ShapeError, match=r"float32\[3, 4\] and int64\[1\]"):
        nn.cross_entropy(logits, np.array([1]))


def test_named_axes():
    x = np.random.default_rng(0).normal(size=(19, 5))
    with accy.default_device("reference"):
        named, labels = accy.asarray(x).named("word", "batch"), accy.asarray(LABELS).named("batch")
        np.testing.assert_allclose(nn.cross_entropy(named, labels, axis="word").unnamed("batch"), losses(x.T))
        rows = nn.embedding(named.rename(batch="embed"), labels, axis="word")
        np.testing.assert_array_equal(rows.unnamed("batch", "embed"), x[LABELS])
        np.testing.assert_array_equal(
            nn.one_hot(labels, 19, axis="word").unnamed("batch", "word"), np.eye(19)[LABELS]
        )
