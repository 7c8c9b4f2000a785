import collections
import json
import random
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open
from safetensors.numpy import save_file

import accy
from accy import kernel as k
from accy.array.transforms import saved
from accy.base.errors import AccyError, FileError
from accy.tensor.program import subprograms

FILES = Path(__file__).with_name("files")
X = np.linspace(-2, 3, 12, dtype=np.float32).reshape(3, 4)
ROWS = accy.spec(accy.float32, ("n", 4))
Pair = collections.namedtuple("Pair", "low high")


@k.define
def shifted(out: k.Out, x: k.In, by: int, factor):
    for i in k.parallel(out.shape[0]):
        out[i] = factor * x[i + by]


@k.define
def row_norms(out: k.Out, x: k.In):
    for i, row in k.rows(*x.shape):
        out[i] = k.sqrt(sum(x[i, j] ** 2 for j in row))


@accy.custom_vjp
def doubled_gradient(x):
    return accy.sin(x)


doubled_gradient.defvjp(lambda x: (doubled_gradient(x), x), lambda x, g: (2 * g * doubled_gradient(x),))


def everything(x, by):
    """Loops, branches, kernels, rules, checks and constants."""
    weights = np.arange(16, dtype=np.float32).reshape(4, 4) / 9
    y = accy.scan(lambda c, row: (accy.tanh(c + row @ weights), c), accy.zeros(4), x)[1]
    y = accy.cond(y.sum() > 0, accy.nn.softmax, accy.negative, y)
    steps = accy.while_loop(lambda n: n < by, lambda n: n + 2, 0)
    norms = accy.launch(row_norms, accy.spec(x.dtype, x.shape[:1]), x)
    moved = accy.vmap(lambda row: accy.launch(shifted, accy.spec(x.dtype, (2,)), row, by, 3.0))(x)
    return {"y": doubled_gradient(y[::-1, 1:]), "pair": Pair(norms, moved), "rest": [steps, x[:, by], None]}


def library(x):
    """Each composite that a family stands in for."""
    image, square = x.reshape(1, 1, 3, 4), x @ x.T + 3 * accy.eye(3)
    ids = (x[0] > -1.5).astype(accy.int32)
    return [
        accy.nn.conv(image, image[..., :2, :2], padding=1),
        accy.nn.max_pool(image, 2),
        accy.grad(lambda q: accy.nn.attention(q, q, q, causal=True).sum())(image),
        accy.nn.layer_norm(x),
        accy.nn.cross_entropy(x.T, ids),
        accy.sort(-x),
        accy.top_k(x, 2)[0],
        accy.compact(x[1], x[1] > 0.5)[0],
        accy.histogram(x, 3, (-2, 3))[0],
        accy.segment_sum(x[0], ids, num_segments=2),
        accy.stencil(x, x[:1, :3]),
        accy.linalg.cholesky(square),
        accy.linalg.solve(square, x),
        accy.image.resize(x, (5, 3)),
        accy.image.gaussian_blur(x, 1.0),
        accy.spatial.neighbor_count(x[:, :2], 3.0),
        accy.random.uniform(accy.random.key(7), (5,)),
    ]


@pytest.fixture
def again(tmp_path):
    def through_a_file(program):
        program.save(tmp_path / "program")
        return accy.load(tmp_path / "program")

    return through_a_file


def assert_same(got, wanted):
    accy.tree.map(lambda a, b: assert_allclose(a, b, rtol=2e-5, atol=2e-6), got, wanted)


def composites(program):
    own = [node.params["name"] for node in program.nodes if node.op == "composite"]
    return own + [name for node in program.nodes for x in subprograms(node) for name in composites(x)]


def test_a_program_survives_at_any_length(again, device):
    loaded = again(again(accy.trace(everything, ROWS, 1)))
    for x in (X, X[:1], np.tile(X, (9, 1))):
        assert_same(loaded(accy.asarray(x, device=device), 2), accy.jit(everything)(x, 2))


def test_library_ops_keep_their_families(again):
    program = accy.trace(library, X)
    loaded = again(program)
    assert composites(loaded._recorded.program) == composites(program._recorded.program)
    assert_same(loaded(X), program(X))


def test_the_first_format_stays_readable(device):
    answers = accy.tree.load(FILES / "answers.safetensors")
    x = accy.asarray(X, device=device)
    assert_same(accy.tree.leaves(accy.load(FILES / "everything-1.safetensors")(x, 1)), answers["everything"])
    assert_same(accy.load(FILES / "library-1.safetensors")(x), answers["library"])


def test_names_constants_and_dtypes_survive(again, device):
    table = accy.asarray(np.arange(5000).reshape(-1, 2), accy.bfloat16).named("word", 'd"m\n{}')
    program = accy.trace(lambda ids: table[{"word": ids}], accy.spec(accy.int32, {"time": "t"}))
    ids = accy.asarray([3, 2499], accy.int32).named("time")
    got = again(program)(ids.to_device(device))
    assert (got.names, got.dtype, got.device) == (("time", 'd"m\n{}'), accy.bfloat16, device)
    assert_array_equal(got, program(ids))


def test_rules_survive_to_first_order(again):
    loaded = again(accy.trace(doubled_gradient, 1.0))
    assert_allclose(accy.grad(loaded)(0.5), 2 * np.sin(0.5), rtol=1e-6)
    with pytest.raises(TypeError, match="first order"):
        accy.grad(accy.grad(loaded))(0.5)


def test_library_rules_leave_higher_derivatives_to_their_definitions(again):
    def function(x):
        image, square = accy.nn.softmax(x).reshape(1, 1, 3, 4), x @ x.T + accy.eye(3)
        parts = accy.nn.conv(image, image[..., :2, :2]), accy.nn.attention(image, image, image)
        return sum((y**2).sum() for y in (*parts, accy.linalg.solve(square, x)))

    def second(f):
        return accy.grad(lambda x: (accy.grad(f)(x) * X).sum())(X)

    assert_allclose(second(again(accy.trace(function, X))), second(function), rtol=1e-3, atol=1e-4)


def test_a_loaded_kernel_is_checked_even_if_it_was_not(again, device):
    unchecked = k.define(shifted.function, checked=False)
    loaded = again(accy.trace(lambda x, by: accy.launch(unchecked, x, x, by, 1.0), X[0], 0))
    with pytest.raises(IndexError, match=r"out of range|outside"):
        np.asarray(loaded(accy.asarray(X[0], device=device), 10**9))


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    accy.trace(accy.sin, X).save(tmp_path / "program")
    monkeypatch.setattr(saved, "MOST_CHARACTERS", 500)
    with pytest.raises(FileError, match="over 500 characters"):
        accy.trace(everything, X, 1).save(tmp_path / "program")
    assert [path.name for path in tmp_path.iterdir()] == ["program"]
    assert_allclose(accy.load(tmp_path / "program")(X), np.sin(X), rtol=1e-6)


def rewritten(source, to, change):
    """Changes the graph, and makes the checksum fit."""
    with safe_open(source, "numpy") as file:
        arrays, metadata = {key: file.get_tensor(key) for key in file.keys()}, file.metadata()  # noqa: SIM118
    graph = json.loads(metadata["accy.program"])
    text = json.dumps(change(graph, metadata) or graph)
    save_file(arrays, to, {**metadata, "accy.program": text, "accy.sha256": saved.checksum(text, arrays)})
    return to


def test_bad_files_are_named(tmp_path):
    good, path = FILES / "everything-1.safetensors", tmp_path / "bad"
    whole = good.read_bytes()
    for content, cause in [
        (b"", "not a whole"),
        (whole[:-1], "not a whole"),
        (whole[:-1] + bytes([whole[-1] ^ 1]), "altered"),
        (whole.replace(b"tanh", b"sinh"), "altered"),
        ((FILES / "answers.safetensors").read_bytes(), "no program"),
    ]:
        path.write_bytes(content)
        with pytest.raises(FileError, match=cause):
            accy.load(path)
    with pytest.raises(FileError, match="version 2"):
        accy.load(rewritten(good, path, lambda _, metadata: metadata.update({"accy.version": "2"})))
    with pytest.raises(FileError, match="nests"):
        accy.load(rewritten(good, path, lambda *_: json.loads("[" * 300 + "]" * 300)))
    with pytest.raises(FileNotFoundError):
        accy.load(tmp_path / "missing")


def test_a_small_file_cannot_stand_for_a_vast_program(tmp_path):
    def doubling(graph, _):
        for number in range(len(graph["programs"]) - 1, 40):
            call = ["composite", [0], {"name": "twice", "definition": {"program": number}}, 0]
            ops = [call, ["projection", [1], {"index": 0}, 0], call, ["projection", [3], {"index": 0}, 0]]
            graph["programs"].append(
                {**graph["programs"][0], "ops": [*ops, ["add", [2, 4], {}, 0]], "results": [5]}
            )

    accy.trace(accy.sin, X).save(tmp_path / "sine")
    with pytest.raises(FileError, match="over 2000000 ops"):
        accy.load(rewritten(tmp_path / "sine", tmp_path / "vast", doubling))


def test_shapes_are_checked_without_the_saved_guards(tmp_path):
    accy.trace(lambda x: x.reshape(3, -1), ROWS).save(tmp_path / "flat")
    loaded = accy.load(
        rewritten(tmp_path / "flat", tmp_path / "bare", lambda graph, _: graph.update(guards=[]))
    )
    assert_array_equal(loaded(X), X)
    with pytest.raises(ValueError, match="the program needs"):
        loaded(X[:1])


def places(record):
    for key in record if isinstance(record, dict) else range(len(record)):
        yield record, key
        if isinstance(record[key], dict | list):
            yield from places(record[key])


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize(("name", "arguments", "runs"), [("everything", (X, 1), 60), ("library", (X,), 10)])
def test_any_change_gives_a_program_or_an_error(tmp_path, thorough, name, arguments, runs):
    """A change that still loads must run, or raise one of accy's errors."""
    odd = [None, True, -1, 0, 1, 2, 65, 2**31, 2**63, 1.5, "", "n", "int8", [], {}, [[]], ["*", "n", "n"]]
    outcomes = collections.Counter()

    def mutate(graph, _):
        found = list(places(graph))
        (record, key), (other, other_key) = rng.choice(found), rng.choice(found)
        near = [record[key] + step for step in (-1, 1, 1000)] if type(record[key]) is int else odd
        record[key] = json.loads(
            json.dumps(rng.choice([rng.choice(odd), rng.choice(near), other[other_key]]))
        )

    for seed in range(runs * (50 if thorough else 1)):
        rng = random.Random(seed)
        try:
            loaded = accy.load(rewritten(FILES / f"{name}-1.safetensors", tmp_path / "fuzzed", mutate))
            outcomes["loaded"] += 1
            if outcomes["loaded"] < 3:
                loaded(*arguments)
            elif thorough:  # Its loops may no longer end.
                loaded.compile("cpu")
        except AccyError as error:
            outcomes[type(error)] += 1
    assert outcomes[FileError] and (outcomes["loaded"] or name == "library")


def test_arguments_keep_their_names(tmp_path):
    accy.trace(lambda self, args0, *args: self - args0 * args[0], X, X, X).save(tmp_path / "f")
    loaded = accy.load(tmp_path / "f")
    assert list(loaded.arguments) == ["self", "args0", "args0'"]
    for call in (loaded, loaded.compile()):
        assert_allclose(call(**{"args0'": X, "args0": 0 * X + 2, "self": 3 * X}), X, atol=1e-6)
    with pytest.raises(TypeError, match=r"takes \('self'.*1 by position and \('other',\)"):
        loaded(X, other=X)
    with pytest.raises(TypeError, match="y by keyword"):
        accy.trace(lambda x, y: x + y, X, y=X)


def test_a_key_that_is_an_object_is_refused(tmp_path):
    with pytest.raises(FileError, match=r"cannot be saved: keys and static fields.*Path"):
        accy.trace(lambda x: {Path("a"): x}, X).save(tmp_path / "f")
    assert not any(tmp_path.iterdir())
