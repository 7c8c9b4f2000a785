"""Pytrees in safetensors files. Each array is stored under its path, and the containers as JSON."""

from __future__ import annotations

import collections
import json
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from accy.array import pytree
from accy.array.context import as_dtype
from accy.array.core import Array, form_of, from_numpy, to_host
from accy.array.functions.manipulation import permute_dims
from accy.array.named import unique, with_names
from accy.array.tracing import require_operand
from accy.base.errors import AccyError, DTypeError, FileError, ShapeError
from accy.base.records import MALFORMED, Record

_OUTLINE = "accy.tree"
_MAPPINGS = {
    "dict": dict,
    "collections.OrderedDict": collections.OrderedDict,
    "collections.defaultdict": dict,
}
_SEQUENCES = {"list": list, "tuple": tuple, "collections.deque": collections.deque}


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`. So that appears whole or not at all.

    As when a file is opened for writing, a link is followed and the old file's permissions stay.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise FileError(f"{path} is a folder or a device, so it cannot be replaced; name a file")
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.touch(exist_ok=False)
    except OSError as error:  # The folder is missing or read-only.
        error.filename = str(path)
        raise
    try:
        mode = (target if target.exists() else partial).stat().st_mode
        partial.chmod(0o600)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_file(path: str | os.PathLike[str], arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    from safetensors.numpy import save_file

    with replacing(path) as partial:
        save_file(arrays, partial, metadata=metadata)


def read_file(
    path: str | os.PathLike[str], check: Callable[[dict[str, str]], None] = lambda _: None
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays and metadata of a safetensors file. `check` sees the metadata before any array is read."""
    import safetensors

    Path(path).open("rb").close()  # For the usual OSError.
    try:
        with safetensors.safe_open(path, "numpy") as file:
            check(metadata := file.metadata() or {})
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        return {key: x.view(as_dtype(x.dtype)) for key, x in arrays.items()}, metadata
    except AccyError:
        raise
    except (safetensors.SafetensorError, *MALFORMED) as error:
        raise FileError(f"{path} is not a whole safetensors file of arrays: {error}") from error


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Writes `tree` to a safetensors file, which appears whole or not at all."""
    arrays: dict[str, np.ndarray] = {}

    def leaf(x: Any, at: tuple[Any, ...]) -> Record:
        require_operand(x, f"the leaf {pytree.spelled(at)} of a saved tree")
        key = unique(_key(at), arrays, ["__metadata__"])  # Different paths can spell the same.
        arrays[key] = np.asarray(to_host(x), order="C")
        return {"array": key, "names": x.names if isinstance(x, Array) else None}

    write_file(path, arrays, {_OUTLINE: json.dumps(outline_of(tree, leaf))})


def _key(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _marked(value: Any) -> Record:
    return {"text": str(value)}


def outline_of(
    tree: Any,
    leaf: Callable[[Any, tuple[Any, ...]], Record],
    other: Callable[[Any], Record] = _marked,
    path: tuple[Any, ...] = (),
) -> Record:
    """Describes `tree` for JSON.

    `leaf` describes each leaf that JSON cannot hold, given its path too, and `other` each such static value.
    """
    children, structure = pytree.children(tree)
    if tree is None or isinstance(tree, int | float | str):
        return {"value": tree}
    if structure.is_leaf():
        return leaf(tree, path)
    items = {
        key: outline_of(x, leaf, other, (*path, key))
        for key, x in zip(structure.entries(), children, strict=True)
    }
    kind = type(tree)
    meta = pytree.registered[kind].meta if kind in pytree.registered else ()
    return {
        "type": _name(kind),
        "fields": getattr(tree, "_fields", None),
        "items": [[_plain(key, other), items[key]] for key in (tree if isinstance(tree, dict) else items)],
        "meta": {field: _plain(getattr(tree, field), other) for field in meta},
    }


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def _plain(value: Any, other: Callable[[Any], Record] = _marked) -> Record:
    """A static value for JSON."""
    if type(value) is tuple:
        return [_plain(x, other) for x in value]
    return value if value is None or type(value) in (bool, int, float, str) else other(value)


def _static(value: Any) -> Any:
    if isinstance(value, dict):
        raise FileError(f"the file only has the text of the static value {value['text']}; pass `like=`")
    return tuple(map(_static, value)) if isinstance(value, list) else value


def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Reads a tree from a safetensors file, onto the default device. No code in the file is ever run.

    With `like`, the result has that tree's containers and devices, and the file must match its shapes and
    dtypes. Without it a defaultdict loads as a dict. A file that another library wrote gives a flat dict.
    """
    arrays, metadata = read_file(path)
    try:
        text = metadata.get(_OUTLINE)
        flat = {"type": "dict", "items": [[key, {"array": key}] for key in arrays]}
        outline = json.loads(text) if text else flat
        if like is None:
            return tree_of(outline, lambda x: _leaf(x, arrays))
        return _matched(outline, arrays, like, flat=not text)
    except AccyError:
        raise
    except MALFORMED as error:
        raise FileError(f"{path} is not a whole safetensors file of arrays: {error}") from error


def _leaf(outline: Record, arrays: dict[str, np.ndarray], device: Any = None) -> Any:
    if "value" in outline:
        return outline["value"]
    return with_names(from_numpy(arrays[outline["array"]], device), outline.get("names"))


def tree_of(outline: Record, leaf: Callable[[Record], Any]) -> Any:
    """The inverse of `outline_of`."""
    if "type" not in outline:
        return outline["value"] if "value" in outline else leaf(outline)
    name, items = outline["type"], {_static(key): tree_of(x, leaf) for key, x in outline["items"]}
    if name.startswith("accy."):  # accy's own dataclasses are registered when their package is imported.
        getattr(sys.modules["accy"], name.split(".")[1])
    if kind := {_name(kind): kind for kind in pytree.registered}.get(name):
        return kind(**items, **{key: _static(x) for key, x in outline["meta"].items()})
    if outline.get("fields"):
        return _named_tuple(name, tuple(outline["fields"]))._make(items.values())
    if name in _MAPPINGS:
        return _MAPPINGS[name](items)
    if name not in _SEQUENCES:
        raise FileError(f"the file holds a {name}, which is not registered; import it first, or pass `like=`")
    return _SEQUENCES[name](items.values())


def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """The class that was saved, if its module has been imported, and otherwise one like it."""
    module, _, title = name.rpartition(".")
    found = vars(sys.modules[module]).get(title) if module in sys.modules else None
    is_same = (
        isinstance(found, type) and issubclass(found, tuple) and getattr(found, "_fields", None) == fields
    )
    return found if is_same else collections.namedtuple(title, fields)


def _matched(outline: dict[str, Any], arrays: dict[str, np.ndarray], like: Any, flat: bool) -> Any:
    def leaves(node: dict[str, Any], path: tuple[str, ...]) -> Any:
        if "type" not in node and node != {"value": None}:
            yield path, node
        for key, child in node.get("items", ()):
            yield from leaves(child, (*path, repr(key)))

    stored = dict(leaves(outline, ()))

    def read(path: tuple[Any, ...], model: Any) -> Any:
        node = stored.pop((repr(_key(path)),) if flat else tuple(repr(_plain(key)) for key in path), None)
        if node is None:
            raise FileError(f"`like` has {_key(path)!r}, but the file does not")
        x = _leaf(node, arrays, model.device if isinstance(model, Array) else None)
        if not isinstance(x, Array) or not hasattr(model, "shape"):
            if getattr(x, "shape", ()) != getattr(model, "shape", ()):
                raise ShapeError(f"the file has {x!r} at {_key(path)!r}, but `like` has {model!r}")
            return x
        names = getattr(model, "names", None)
        x = permute_dims(x, names) if names and set(names) == set(x.names or ()) else x
        if (x.dtype, x.shape, x.names) != (model.dtype, model.shape, names):
            error = DTypeError if x.dtype != model.dtype else ShapeError
            raise error(f"the file has {x._form} at {_key(path)!r}, but `like` has {form_of(model)}")
        return x

    tree = pytree.map_with_path(read, like)
    if stored:
        raise FileError(f"the file has {_key(next(iter(stored)))}, but `like` does not")
    return tree
