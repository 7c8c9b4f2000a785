import collections
import dataclasses
import os
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.numpy

import accy


@accy.tree.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    weight: accy.Array
    activation: str = dataclasses.field(default="tanh", metadata={"static": True})


class State(NamedTuple):
    step: int
    key: accy.Array


def model():
    return {
        "layers": [Layer(accy.arange(6.0).reshape(2, 3).astype(accy.bfloat16).named("in", "out"), "exp")],
        "state": State(7, accy.random.key(1)),
        3: (None, accy.zeros((0, 2), bool), accy.asarray(2.5, accy.float64)),
        "layers.0.weight": accy.ones(1),
    }


def described(tree):
    def leaf(path, x):
        return repr((path, x))

    return sorted(accy.tree.leaves(accy.tree.map_with_path(leaf, tree)))


def test_dataclasses_pass_through_transforms():
    gradient = accy.jit(accy.grad(lambda layer: getattr(accy, layer.activation)(layer.weight).sum()))
    found = gradient(Layer(accy.zeros(2), "sin"))
    assert (found.weight.tolist(), found.activation) == ([1, 1], "sin")


def test_ravel_and_back():
    tree = {"a": accy.ones((2, 2), accy.float16).named("x", "y"), "b": (accy.arange(3), 0.5)}
    vector, unravel = accy.tree.ravel(tree)
    assert vector.tolist() == [1, 1, 1, 1, 0, 1, 2, 0.5]
    assert described(unravel(vector)) == described(accy.tree.map(accy.asarray, tree))


@pytest.mark.parametrize("with_like", [False, True])
def test_save_and_load(tmp_path, with_like):
    accy.tree.save(tmp_path / "model", model())
    found = accy.tree.load(tmp_path / "model", model() if with_like else None)
    assert described(found) == described(model())
    assert (found["layers"][0].activation, found["state"].step, found[3][0]) == ("exp", 7, None)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_like_gives_the_device(tmp_path, device):
    accy.tree.save(tmp_path / "x", [np.ones(2)])
    assert accy.tree.load(tmp_path / "x", [accy.zeros(2, "float64", device=device)])[0].device.name == device


def test_a_failed_save_leaves_the_old_file(tmp_path):
    accy.tree.save(tmp_path / "x", [1])
    with pytest.raises(TypeError):
        accy.tree.save(tmp_path / "x", [object()])
    with pytest.raises(FileNotFoundError):
        accy.tree.save(tmp_path / "missing" / "x", [1])
    assert accy.tree.load(tmp_path / "x") == [1]


def test_a_save_keeps_links_permissions_and_what_is_not_a_file(tmp_path):
    private, link, pipe = (tmp_path / name for name in ("private", "latest", "pipe"))
    private.touch(0o600)
    link.symlink_to(private)
    accy.tree.save(link, [2])
    assert (link.is_symlink(), private.stat().st_mode & 0o777, accy.tree.load(private)) == (True, 0o600, [2])
    os.mkfifo(pipe)
    for path in (pipe, tmp_path):
        with pytest.raises(ValueError, match="folder or a device"):
            accy.tree.save(path, [2])
    assert pipe.is_fifo()


@pytest.mark.parametrize(
    ("like", "words"),
    [
        ({"a": np.ones(3), "b": np.ones(2)}, r"float64\[2\] at 'a'.*float64\[3\]"),
        ({"a": np.ones(2, int), "b": np.ones(2)}, "int64"),
        ({"a": np.ones(2)}, "the file has 'b'"),
        ({"c": np.ones(2)}, "`like` has 'c'"),
    ],
)
def test_a_mismatch_is_named(tmp_path, like, words):
    accy.tree.save(tmp_path / "x", {"a": np.ones(2), "b": np.ones(2)})
    with pytest.raises(accy.AccyError, match=words):
        accy.tree.load(tmp_path / "x", like)


def test_files_of_other_libraries_and_damaged_ones(tmp_path):
    path = tmp_path / "x"
    safetensors.numpy.save_file({"block.0": np.arange(3)}, path)
    assert accy.tree.load(path)["block.0"].tolist() == [0, 1, 2]
    assert accy.tree.load(path, {"block": [np.zeros(3, int)]})["block"][0].tolist() == [0, 1, 2]
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        accy.tree.load(path)


def test_containers_and_scalars_come_back_as_they_were(tmp_path):
    tree = State(np.float64(0.1), collections.OrderedDict({1: collections.deque([2]), "1": 3}))
    accy.tree.save(tmp_path / "tree", tree)
    for like in (None, tree):
        found = accy.tree.load(tmp_path / "tree", like)
        assert found == tree and accy.tree.structure(found) == accy.tree.structure(tree)
    (tmp_path / "plain").touch()
    assert (tmp_path / "tree").stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.parametrize(
    "outline",
    [
        "[]",
        '{"type": "list", "items": 3}',
        '{"array": "a", "names": ["i", "j"]}',
        '{"type": "accy.no.Such", "items": []}',
    ],
)
def test_a_damaged_outline_is_refused(tmp_path, outline):
    safetensors.numpy.save_file({"a": np.ones(2)}, tmp_path / "tree", metadata={"accy.tree": outline})
    with pytest.raises(accy.AccyError):
        accy.tree.load(tmp_path / "tree")


def test_an_interrupted_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    accy.tree.save(tmp_path / "tree", 1)
    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        accy.tree.save(tmp_path / "tree", 2)
    assert [accy.tree.load(path) for path in tmp_path.iterdir()] == [1]
