import collections
import dataclasses
import functools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import accy
from accy.base.errors import DeviceError, DTypeError, ShapeError, TracingError


def test_pytrees_go_in_and_out(device):
    @accy.jit
    def step(state, *, rate):
        return {"w": [w - rate * state["b"] for w in state["w"]], "none": None, "count": 3}

    with accy.default_device(device):
        for rate in (0.5, 0.25):
            result = step({"w": [accy.ones(3), np.zeros(3, "f")], "b": accy.arange(3.0)}, rate=rate)
    assert [w.tolist() for w in result["w"]] == [[1, 0.75, 0.5], [0, -0.25, -0.5]]
    assert (result["none"], result["count"].item(), result["count"].device.name) == (None, 3, device)
    assert step.cache_info() == (1, 1)


def test_a_function_sees_dicts_in_their_own_order():
    first = accy.jit(lambda items: next(iter(items.values())))
    one, two = accy.asarray(1), accy.asarray(2)
    found = [first(items).item() for items in ({"a": one, "b": two}, {"b": two, "a": one}) * 2]
    assert (found, first.cache_info().misses) == ([1, 2, 1, 2], 2)


@pytest.mark.filterwarnings("ignore:.*has been compiled")
def test_layouts_that_differ_are_told_apart():
    Pair = collections.namedtuple("Pair", "a b")
    Scaled = accy.tree.register_dataclass(dataclasses.make_dataclass("Scaled", ["x", "scale"]), ["x"])
    x, y = accy.ones(2), np.ones(2, np.float32)
    trees = [
        x,
        y,
        1,
        None,
        [],
        [x],
        (x,),
        [x, x],
        [[x], 0.5],
        Pair(x, y),
        {"x": x},
        collections.deque([x, x]),
    ]
    identity = accy.jit(lambda tree: tree)
    for tree in [*trees, Scaled(x, 1), Scaled(x, 1.0)] * 2:
        assert repr(identity(tree)) == repr(accy.tree.map(accy.asarray, tree))


def test_static_arguments_by_position_or_name():
    @functools.partial(accy.jit, static_argnames="kind")
    def pick(x, kind):
        return x.max() if kind == "max" else x.min()

    x = accy.arange(3)
    assert [pick(x, "max").item(), pick(x, kind="min").item(), pick(x, "max").item()] == [2, 0, 2]
    assert pick.cache_info().misses == 2


def test_methods_and_nesting():
    class Model:
        scale = 3

        @accy.jit(static_argnums=0)
        def apply(self, x):
            return accy.jit(lambda y: y * self.scale + x)(x)

    assert Model().apply(accy.ones(2)).tolist() == [4, 4]


def test_a_static_dataclass_is_compared_by_its_fields():
    Settings = dataclasses.make_dataclass("Settings", ["scale"], frozen=True)
    scaled = accy.jit(lambda x, settings: x * settings.scale, static_argnums=1)
    found = [scaled(accy.arange(2), Settings(scale)).dtype for scale in (1, 1, 1.0)]
    assert (found, scaled.cache_info().misses) == ([accy.int64, accy.int64, accy.float32], 2)


def test_closed_over_arrays_are_parameters_on_the_calls_device(device):
    table, host = accy.arange(5000.0, device="reference"), np.ones(5000, np.float32)
    result = accy.jit(lambda i: table[i] + accy.asarray(host)[i])(accy.asarray(7, device=device))
    assert (result.item(), result.device.name) == (8, device)


def test_donated_memory_is_reused():
    step = accy.jit(lambda cache, at: {"keys": cache["keys"].at[at].set(1)}, donate_argnums=0)
    cache = {"keys": accy.zeros(1000)}
    address = np.asarray(cache["keys"]).ctypes.data
    for at in range(3):
        cache = step(cache, at)
    assert (np.asarray(cache["keys"]).ctypes.data, cache["keys"].sum()) == (address, 3)


def test_settings_are_part_of_the_key():
    third = accy.jit(lambda n: n / 3)
    with accy.default_dtype(accy.float64):
        assert third(1).item() == 1 / 3
    assert third(1).dtype == accy.float32
    with accy.precision("tf32"):
        assert "tf32=True" in str(accy.trace(accy.matmul, *[accy.spec("float32", (2, 2))] * 2))


def test_threads_share_a_function():
    function = accy.jit(lambda x, n: (x * n).sum())
    with ThreadPoolExecutor(4) as pool:
        totals = pool.map(lambda n: function(accy.ones(100), n).item(), range(200))
    assert list(totals) == [100 * n for n in range(200)]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: accy.jit(lambda x: x if x.sum() > 0 else -x)(x), TracingError, "cond.*static_argnums"),
        (lambda x: accy.jit(lambda x, n: x[:n])(x, 2), TracingError, "static_argnums"),
        (lambda x: accy.jit(np.asarray)(x), TracingError, "traced"),
        (lambda x: accy.jit(lambda x: x[x > 0])(x), TracingError, "compact"),
        (lambda x: accy.jit(accy.nonzero)(x), TracingError, "compact"),
        (lambda x: accy.jit(accy.unique_values)(x), TracingError, "compact"),
        (lambda x: accy.jit(lambda x, s: x)(x, "text"), DTypeError, "argument s .*static_argnums"),
        (lambda x: accy.jit(lambda p: p)({"a": [x, len]}), DTypeError, r"argument p\['a'\]\[1\] "),
        (lambda x: accy.jit(lambda p: p)(dataclasses.make_dataclass("P", "x")(x)), DTypeError, "register_"),
        (lambda x: accy.jit(lambda x: "text")(x), DTypeError, "result .* must be an array"),
        (lambda x: accy.jit(lambda x: x, static_argnums=0)(x), TracingError, "hashable"),
        (lambda x: accy.jit(lambda x: x, static_argnames="y"), TracingError, "'y'"),
        (lambda x: accy.jit(lambda x: x + x[1:])(x), ShapeError, r"float32\[3\] and float32\[2\]"),
        (lambda x: x & x.astype(int), DTypeError, r"float32\[3\] and int64\[3\]"),
        (
            lambda x: x + x.to_device("reference"),
            DeviceError,
            r"float32\[3\] on cpu and float32\[3\] on reference",
        ),
        (lambda x: accy.jit(accy.add)(x, x.to_device("reference")), DeviceError, "one device"),
        (lambda x: x.to_device("tpu"), DeviceError, "no device 'tpu'"),
        (lambda x: x.__setitem__(0, 1), DTypeError, r"x.at\[i\].set\(v\)"),
        (lambda x: accy.zeros(-2), ShapeError, "negative"),
        (lambda x: accy.zeros((2**40, 2**40)), ShapeError, "at most"),
        (lambda x: accy.zeros(2.5), DTypeError, "integer"),
    ],
)
def test_mistakes_name_their_cause_and_line(call, error, words):
    with pytest.raises(error, match=f"(?s){words}.*test_jit.py:{call.__code__.co_firstlineno}"):
        call(accy.ones(3))


def test_a_traced_array_must_not_escape():
    kept = []
    accy.jit(lambda x: kept.append(x + 1))(accy.ones(3))
    for use in (accy.exp, lambda leaked: accy.jit(lambda: leaked + 1)()):
        with pytest.raises(TracingError, match="after the function"):
            use(kept[0])


def test_many_batch_sizes_cost_two_compiles(device):
    weights = np.linspace(0, 1, 12, dtype=np.float32).reshape(4, 3)

    def loss(xp, x, y):
        return xp.mean((xp.tanh(x @ weights) - y[:, None]) ** 2, axis=0) * x.shape[0]

    function = accy.jit(functools.partial(loss, accy), dynamic=True)
    rng = np.random.default_rng(0)
    with accy.default_device(device):
        for n in rng.permutation(200) + 1:
            x, y = rng.normal(size=(n, 4)).astype("f"), rng.normal(size=n).astype("f")
            np.testing.assert_allclose(function(x, y), loss(np, x, y), rtol=1e-4)
    assert function.cache_info().misses == 2


@pytest.mark.parametrize(
    ("function", "compiles"),
    [
        (lambda xp, x: x[1:] - x[:-1], 2),
        (lambda xp, x: x[::-2] / len(x.shape) + x[-1], 2),
        (lambda xp, x: xp.concat([x, xp.arange(x.shape[0], dtype=x.dtype)]).reshape(2, -1), 2),
        (lambda xp, x: xp.roll(x, 2) / x.size, 2),
        (lambda xp, x: x[:5], 3),
        (lambda xp, x: x if x.shape[0] > 5 else -x, 3),
        (lambda xp, x: x if x.shape[0] % 2 else -x, 3),
        (lambda xp, x: x * math.sqrt(x.shape[0]), 7),
        (lambda xp, x: x * len(x), 7),
        (lambda xp, x: x * len(f"{x.shape[0]}"), 7),
        (lambda xp, x: sum(x[i] for i in range(x.shape[0])), 7),
    ],
)
def test_python_that_looks_at_a_length_gets_its_own_code(function, compiles):
    compiled = accy.jit(functools.partial(function, accy), dynamic=True)
    for n in (3, 4, 9, 8, 2, 7, 10, 9):
        x = np.arange(n, dtype=np.float32) ** 2
        found = compiled(accy.asarray(x, device="reference"))
        np.testing.assert_allclose(found, function(np, x), rtol=1e-6, strict=True)
    assert compiled.cache_info().misses == compiles


def test_dynamic_lengths_that_stop_agreeing():
    add = accy.jit(accy.add, dynamic=True)
    for a, b in [(2, 2), (3, 3), (4, 1), (1, 5), (6, 6), (0, 0)]:
        assert add(np.ones(a), np.ones(b)).shape == np.broadcast_shapes(a, b)
    with pytest.raises(ShapeError, match=r"float64\[7\] and float64\[8\]"):
        add(np.ones(7), np.ones(8))


def test_a_dynamic_length_never_turns_negative():
    function = accy.jit(lambda x: accy.ones(x.shape[0] - 5).sum(), dynamic=True)
    assert [function(np.ones(n)).item() for n in (9, 8, 5)] == [4, 3, 0]
    with pytest.raises(ShapeError, match="negative"):
        function(np.ones(3))


def test_related_dynamic_lengths_share_code():
    function = accy.jit(lambda edges, values: (edges[1:] * values).sum(), dynamic=True)
    assert [function(np.ones(n + 1), np.ones(n)).item() for n in range(2, 9)] == list(range(2, 9))
    assert function.cache_info().misses == 2


def test_spec_symbols_need_no_guards_for_everyday_code(device):
    def function(xp, x):
        return (x[1:] - x[:-1]).reshape(-1).sum() + x[-1].mean() + xp.max(x) / x.shape[0]

    compiled = accy.trace(functools.partial(function, accy), accy.spec("float64", ("n", 3))).compile(device)
    for n in (1, 2, 50):
        x = np.random.default_rng(n).normal(size=(n, 3))
        assert compiled(x).item() == pytest.approx(function(np, x))
    with pytest.raises(TracingError, match="symbolic length"):
        accy.trace(len, accy.spec("float32", ("n",)))


def test_spec_symbols_are_taken_to_be_long_where_shapes_have_to_meet():
    def function(xp, x):
        return x + xp.concatenate([x[:1], x[2:] - x[:-2], x[-1:]])

    program, x = accy.trace(functools.partial(function, accy), accy.spec("float64", ("n",))), np.arange(5.0)
    for n in (2, 3, 5):
        assert program(x[:n]).tolist() == function(np, x[:n]).tolist()
    with pytest.raises(ShapeError, match="the program needs"):
        program(x[:1])
