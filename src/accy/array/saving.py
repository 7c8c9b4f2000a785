"""Pytrees in safetensors files. Each array is stored under its path, and the containers as JSON."""

from __future__ import annotations

import collections
import json
import os
import sys
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from accy.array import pytree
from accy.array.context import as_dtype
from accy.array.core import Array, form_of, from_numpy, to_host
from accy.array.functions.manipulation import permute_dims
from accy.array.named import with_names
from accy.array.tracing import require_operand
from accy.base.errors import AccyError, DTypeError, FileError, ShapeError

_OUTLINE = "accy.tree"
_MALFORMED = (AttributeError, LookupError, RecursionError, TypeError, ValueError)
_MAPPINGS = {
    "dict": dict,
    "collections.OrderedDict": collections.OrderedDict,
    "collections.defaultdict": dict,
}
_SEQUENCES = {"list": list, "tuple": tuple, "collections.deque": collections.deque}


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Writes `tree` to a safetensors file, which appears whole or not at all."""
    from safetensors.numpy import save_file

    arrays: dict[str, np.ndarray] = {}
    outline = json.dumps(_outline(tree, (), arrays))
    path = Path(path)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.touch(exist_ok=False)  # A folder that is missing or read-only raises its own OSError here.
        usual = partial.stat().st_mode
        save_file(arrays, partial, metadata={_OUTLINE: outline})
        partial.chmod(usual)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _key(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _outline(tree: Any, path: tuple[Any, ...], arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """Describes `tree` for JSON, and adds its arrays to `arrays`."""
    children, structure = pytree.children(tree)
    if tree is None or isinstance(tree, int | float | str):
        return {"value": tree}
    if structure.is_leaf():
        require_operand(tree, "a saved tree must hold arrays, numbers or strings")
        key = _key(path)
        while key in arrays or key == "__metadata__":  # Different paths can spell the same.
            key += "'"
        arrays[key] = np.asarray(to_host(tree), order="C")
        return {"array": key, "names": getattr(tree, "names", None) if isinstance(tree, Array) else None}
    items = {
        key: _outline(x, (*path, key), arrays) for key, x in zip(structure.entries(), children, strict=True)
    }
    kind = type(tree)
    meta = pytree.registered[kind].meta if kind in pytree.registered else ()
    return {
        "type": _name(kind),
        "fields": getattr(tree, "_fields", None),
        "items": [[_plain(key), items[key]] for key in (tree if isinstance(tree, dict) else items)],
        "meta": {field: _plain(getattr(tree, field)) for field in meta},
    }


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def _plain(value: Any) -> Any:
    """A static value for JSON. One that JSON cannot hold is marked with its text."""
    if type(value) is tuple:
        return list(map(_plain, value))
    return value if value is None or type(value) in (bool, int, float, str) else {"text": str(value)}


def _static(value: Any) -> Any:
    if isinstance(value, dict):
        raise FileError(f"the file only has the text of the static value {value['text']}; pass `like=`")
    return tuple(map(_static, value)) if isinstance(value, list) else value


def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Reads a tree from a safetensors file, onto the default device. No code in the file is ever run.

    With `like`, the result has that tree's containers and devices, and the file must match its shapes and
    dtypes. A file that another library wrote gives a flat dict.
    """
    import safetensors

    Path(path).open("rb").close()  # For the usual OSError.
    try:
        with safetensors.safe_open(path, "numpy") as file:
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            text = (file.metadata() or {}).get(_OUTLINE)
        flat = {"type": "dict", "items": [[key, {"array": key}] for key in arrays]}
        outline = json.loads(text) if text else flat
        return _rebuilt(outline, arrays) if like is None else _matched(outline, arrays, like, flat=not text)
    except AccyError:
        raise
    except (safetensors.SafetensorError, *_MALFORMED) as error:
        raise FileError(f"{path} is not a whole safetensors file of arrays: {error}") from error


def _leaf(outline: dict[str, Any], arrays: dict[str, np.ndarray], device: Any = None) -> Any:
    if "value" in outline:
        return outline["value"]
    values, names = arrays[outline["array"]], outline.get("names")
    return with_names(from_numpy(values.view(as_dtype(values.dtype)), device), names)


def _rebuilt(outline: dict[str, Any], arrays: dict[str, np.ndarray]) -> Any:
    if "type" not in outline:
        return _leaf(outline, arrays)
    name, items = outline["type"], {_static(key): _rebuilt(x, arrays) for key, x in outline["items"]}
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
        if "type" not in node:
            yield from [(path, node)] * (node != {"value": None})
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
