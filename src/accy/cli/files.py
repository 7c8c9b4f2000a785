"""What the commands on saved programs share: names for a tree's leaves, and errors without a traceback."""

import sys
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

from accy.array import pytree
from accy.array.named import unique
from accy.array.transforms.program import Program
from accy.base.errors import AccyError


def labelled(tree: Any) -> dict[str, Any]:
    """The leaves in order, by their dotted paths. One that is the whole tree is the "result"."""
    leaves, structure = pytree.flatten(tree)
    found: dict[str, Any] = {}
    for accessor, leaf in zip(structure.accessors(), leaves, strict=True):
        name = ".".join(str(getattr(step, "field", step.entry)) for step in accessor) or "result"
        found[unique(name, found)] = leaf
    return found


def inputs_of(program: Program) -> dict[str, Any]:
    """In the order of the arguments, where a dict's leaves would be sorted."""
    return labelled(OrderedDict(program.arguments))


@contextmanager
def reporting() -> Iterator[None]:
    try:
        yield
    except (AccyError, OSError, MemoryError) as error:
        print("Error:", error.args[0] if isinstance(error, AccyError) else error, file=sys.stderr)
        raise typer.Exit(1) from None
