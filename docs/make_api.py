"""Writes api.md from the signatures and docstrings: `python docs/make_api.py`."""

import importlib
import inspect
import re
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")
SUBJECTS = ("linalg", "nn", "optim", "random", "sparse", "spatial", "image", "tree", "distributed")
HEAD = """# API reference

Every public function and class, with the first line of its docstring; `help()` has the rest.
`make_api.py` writes this page.
[Kernels](kernels.md), the [catalog](catalog.md) and [`accy.torch`](pytorch.md) have pages of their own.
"""


def public(module: types.ModuleType) -> Iterator[tuple[str, Any]]:
    is_package = hasattr(module, "__path__")
    for name in getattr(module, "__all__", None) or dir(module):
        x = getattr(module, name)
        home = getattr(x, "__module__", "")
        is_own = home.startswith("accy") if is_package else home == module.__name__
        if (
            (inspect.isfunction(x) or inspect.isclass(x))
            and name[0] != "_"
            and (is_own or hasattr(module, "__all__"))
        ):
            yield name, x


def parameters(x: Any) -> str:
    if inspect.isclass(x) and issubclass(x, BaseException):
        return ""
    signature = inspect.signature(x)
    plain = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    is_internal = any(p.name[0] == "_" for p in plain) or x.__name__ == "Array"
    text = "" if is_internal else str(signature.replace(parameters=plain, return_annotation=signature.empty))
    return re.sub(r"<class '(\w+)'>|<object .*?>", lambda found: found[1] or "...", text)


def rows(members: Iterator[tuple[str, Any]]) -> Iterator[str]:
    names: dict[Any, list[str]] = {}
    for name, x in members:
        names.setdefault(x, []).append(name)
    for x, own in names.items():
        first, *aliases = sorted(own, key=lambda name: name != x.__name__)
        summary = (inspect.getdoc(x) or "").partition("\n")[0].replace("|", r"\|")
        also = " Also " + ", ".join(f"`{alias}`" for alias in aliases) + "." if aliases else ""
        yield f"| `{first}{parameters(x)}` | {summary}{also} |"


def page() -> str:
    lines, accy = [HEAD], importlib.import_module("accy")
    for module in (accy, *(getattr(accy, subject) for subject in SUBJECTS)):
        lines += [f"## `{module.__name__}`\n", "| call | meaning |", "|---|---|", *rows(public(module)), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
