import itertools

import numpy as np
import pytest
import scipy.special

import accy
from accy.base.errors import AccyError

X = np.random.default_rng(0).normal(size=(2, 3, 4))
W = np.random.default_rng(1).normal(size=(4, 5))
ROWS = np.array([[2, 0], [1, 1]])


def w():
    return accy.asarray(W).named("c", "d")


def rows():
    return accy.asarray(ROWS).named("a", "pick")


CASES = {
    "broadcast": (lambda x: w() * x, "abcd", X[..., None] * W),
    "where": (
        lambda x: accy.where(x > 0, x.mean("b"), 0.0),
        "abc",
        np.where(X > 0, X.mean(1, keepdims=True), 0),
    ),
    "sum": (lambda x: x.sum(("c", "a")), "b", X.sum((0, 2))),
    "all axes": (lambda x: x.std(), "", X.std()),
    "argmax": (lambda x: x.argmax("b"), "ac", X.argmax(1)),
    "cumulative": (lambda x: accy.cumulative_sum(x, axis="b"), "abc", X.cumsum(1)),
    "top_k": (lambda x: accy.top_k(x, 2, axis="c")[0], "abc", -np.sort(-X)[..., :2]),
    "diff": (lambda x: accy.diff(x, axis="b", prepend=0), "abc", np.diff(X, axis=1, prepend=0)),
    "roll": (lambda x: accy.roll(accy.flip(x, "a"), 1, "c"), "abc", np.roll(X[::-1], 1, 2)),
    "repeat": (lambda x: accy.repeat(x, accy.asarray([1, 2]), "a"), "abc", np.repeat(X, [1, 2], 0)),
    "pad": (lambda x: accy.pad(x, {"b": (1, 2)}), "abc", np.pad(X, [(0, 0), (1, 2), (0, 0)])),
    "softmax": (lambda x: accy.nn.softmax(x, axis="b"), "abc", scipy.special.softmax(X, 1)),
    "norm": (lambda x: accy.linalg.vector_norm(x, axis="c"), "ab", np.linalg.norm(X, axis=2)),
    "contract": (lambda x: accy.contract(x, w(), "c"), "abd", X @ W),
    "contract in batches": (lambda x: accy.contract(x, x.rename(b="e"), "c"), "abe", X @ X.mT),
    "concat": (lambda x: accy.concat([x, x.T[{"b": slice(1)}]], "b"), "abc", np.concat([X, X[:, :1]], 1)),
    "stack": (lambda x: accy.stack([x, -x.T], "d"), "dabc", np.stack([X, -X])),
    "unstack": (lambda x: accy.unstack(x, axis="b")[1], "ac", X[:, 1]),
    "split_axis": (lambda x: x.split_axis("c", d=2, e=-1), "abde", X.reshape(2, 3, 2, 2)),
    "merge_axes": (lambda x: x.merge_axes(d=("c", "a")), "bd", X.transpose(1, 2, 0).reshape(3, 8)),
    "index": (lambda x: x[{"b": -1, "c": slice(1, None)}], "ac", X[:, -1, 1:]),
    "index array": (lambda x: x[{"b": rows().rename(a="d", pick="e")}], "adec", X[:, ROWS]),
    "index lines up": (lambda x: x[{"b": rows().rename(pick="d")}], "adc", X[[[0], [1]], ROWS]),
    "take": (lambda x: accy.take_along_axis(x, accy.argsort(x, "b"), "b"), "abc", np.sort(X, 1)),
    "update": (
        lambda x: x.at[{"b": 0}].add(x.T.sum("b")),
        "abc",
        X + [[1], [0], [0]] * X.sum(1, keepdims=True),
    ),
    "masked update": (lambda x: x.at[x.T > 0].set(0), "abc", np.minimum(X, 0)),
    "masked rows": (lambda x: x.at[(x.sum(("a", "c")) > 0)].set(0), "abc", X * (X.sum((0, 2)) <= 0)[:, None]),
    "compact": (lambda x: accy.compact(x, (accy.arange(3) != 1).named("b"), size=2)[0], "abc", X[:, ::2]),
    "segments": (
        lambda x: accy.segment_sum(x, accy.zeros({"b": 3}, int), num_segments=1),
        "abc",
        X.sum(1, keepdims=True),
    ),
    "creation": (lambda x: accy.ones({"c": 4}, x.dtype) + accy.zeros_like(x), "abc", np.ones_like(X)),
    "gradient": (accy.grad(lambda x: accy.contract(w(), x, "c").sum()), "abc", np.ones((2, 3, 1)) * W.sum(1)),
    "vmap": (accy.vmap(lambda x: x - x.mean(), in_axes="b"), "abc", X - X.mean((0, 2), keepdims=True)),
    "scan": (
        lambda x: accy.scan(lambda s, y: ((s + y).T, s + y), x[{"b": 0}] * 0, x, axis="b")[1],
        "abc",
        X.cumsum(1),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_order_of_axes_changes_nothing(case):
    function, names, expected = CASES[case]
    with accy.default_device("reference"):
        for order in itertools.permutations("abc"):
            x = accy.asarray(X).named(*"abc").transpose(order)
            for result in [function(x)] + [accy.jit(function)(x) for _ in range(case != "repeat")]:
                np.testing.assert_allclose(result.unnamed(*names), expected, atol=1e-12)


def test_the_left_operand_leads(device):
    a, b = accy.ones({"a": 2, "b": 3}, device=device), accy.ones({"c": 4, "a": 2}, device=device)
    assert ((a + b).names, (b + a).names, (b + a).shape) == (("a", "b", "c"), ("c", "a", "b"), (4, 2, 3))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda x: x + accy.ones(3), "do not mix"),
        (
            lambda x: x + accy.ones({"b": 1}),
            r"'b' has different lengths in float32\[a=2, b=3\] and float32\[b=1\]",
        ),
        (lambda x: x.sum(0), "by name"),
        (lambda x: x.sum("z"), "no axis called 'z'"),
        (lambda x: x.unnamed("a", "b").sum("a"), "no axis called 'a'"),
        (lambda x: accy.sort(x), "by name"),
        (lambda x: accy.concat([x, x]), "by name"),
        (lambda x: x.argmax(), "order of axes"),
        (lambda x: x @ x, "contract"),
        (lambda x: x.reshape(6), "order of axes"),
        (lambda x: x[0], "dict"),
        (lambda x: x.rename(a="b"), "name of its own"),
        (lambda x: x.unnamed("a"), "every axis"),
        (lambda x: x.split_axis("b", c=2, d=-1), "does not split"),
        (lambda x: accy.contract(x, x.sum("b"), "b"), "no axis called 'b'"),
        (lambda x: accy.ones((2, 2)).named("a", "a"), "name of its own"),
        (lambda x: accy.ones((2, 2)).named("a"), "each axis"),
    ],
)
def test_mistakes(mistake, words):
    with accy.default_device("reference"), pytest.raises(AccyError, match=words):
        mistake(accy.ones({"a": 2, "b": 3}))


def test_an_operand_may_keep_its_default():
    x = accy.arange(6.0).reshape(2, 3).named("a", "b")
    assert accy.isclose(x, x.T).all() and accy.trapezoid(x, axis="b").tolist() == [2, 8]
