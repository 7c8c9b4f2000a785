"""A traced function as one safetensors file. docs/saved-programs.md gives the format and its limits."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import string
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from accy.array import context, pytree, saving
from accy.array.context import Guards, Trace
from accy.array.core import Form, from_numpy, to_numpy
from accy.array.tracing import Traced
from accy.array.transforms.trees import Layout, results_of
from accy.base import extents, records
from accy.base.errors import AccyError, FileError, TracingError
from accy.base.extents import Expr
from accy.base.location import Location
from accy.base.records import Record, expect
from accy.library import claims, custom
from accy.tensor import primitives as p
from accy.tensor import saved as graph
from accy.tensor.node import Node, Type
from accy.transforms.rules import Rule

VERSION = 1
MOST_CHARACTERS = 2**26
DEEPEST = 200
"""The limits on the length of the JSON text, and on how far it nests."""

_VERSION, _GRAPH, _CHECKSUM = "accy.version", "accy.program", "accy.sha256"
_FIRST_ORDER = "a saved program keeps custom derivative rules to first order only, and this needs more"

Path = str | os.PathLike[str]
Parts = tuple[Traced, Layout, Guards, tuple[str, ...]]
"""A function, the layout of its arguments, the conditions on their lengths, and their names."""


def save(path: Path, recorded: Traced, inputs: Layout, guards: Guards, names: Sequence[str]) -> None:
    refusal, writer = "the program cannot be saved", _Writer()
    try:
        text = json.dumps(writer.function(recorded, inputs, guards, names), separators=(",", ":"))
    except graph.UnsavableError as error:
        raise FileError(f"{refusal}: {error}") from None
    arrays = {str(number): np.asarray(x, order="C") for number, x in enumerate(writer.arrays)}
    _rebuilt(text, arrays, refusal)  # What could not be loaded, for being past a limit, is not written.
    saving.write_file(path, arrays, {_VERSION: str(VERSION), _GRAPH: text, _CHECKSUM: checksum(text, arrays)})


def load(path: Path) -> Parts:
    arrays, metadata = saving.read_file(path, lambda metadata: _require_program(path, metadata))
    if checksum(metadata[_GRAPH], arrays) != metadata.get(_CHECKSUM):
        raise FileError(f"{path} has been altered or damaged: its checksum does not match")
    recorded, *rest = _rebuilt(metadata[_GRAPH], arrays, f"{path} does not hold a valid program")
    constants: list[Any] = recorded.captured
    return dataclasses.replace(recorded, captured=[from_numpy(x, "cpu") for x in constants]), *rest  # type: ignore[return-value]


def _require_program(path: Path, metadata: dict[str, str]) -> None:
    if _GRAPH not in metadata:
        raise FileError(f"{path} holds arrays but no program; read it with accy.tree.load")
    if (found := metadata.get(_VERSION)) != str(VERSION):
        raise FileError(f"{path} has format version {found!s:.20}, but this accy reads {VERSION}; upgrade it")


def checksum(text: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, x in sorted(arrays.items()):
        digest.update(json.dumps([name, str(x.dtype), x.shape]).encode())
        digest.update(x.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _rebuilt(text: str, arrays: dict[str, np.ndarray], refusal: str) -> Parts:
    """The constants are still NumPy arrays."""
    try:
        if len(text) > MOST_CHARACTERS:
            raise ValueError(f"its graph has over {MOST_CHARACTERS} characters")
        saved = json.loads(text)
        _require_shallow(saved)
        reader = _Reader(
            [arrays[str(number)] for number in range(len(arrays))],
            [Location(expect(file, str), expect(line, int)) for file, line in saved["lines"]],
            {name: extents.symbol(expect(name, str)) for name in saved["symbols"]},
        )
        return reader.function(saved)
    except (AccyError, *records.MALFORMED) as error:
        cause = error.args[0] if isinstance(error, AccyError) else f"{type(error).__name__}: {error}"
        raise FileError(f"{refusal}: {cause}") from error


def _require_shallow(saved: Record) -> None:
    level = [saved]
    for _ in range(DEEPEST):
        inner = (x.values() if type(x) is dict else x for x in level)
        level = [x for items in inner for x in items if type(x) in (dict, list)]
    if level:
        raise ValueError(f"its graph nests over {DEEPEST} deep")


class _Writer(graph.Writer):
    within_rule = False

    def function(self, recorded: Traced, inputs: Layout, guards: Guards, names: Sequence[str]) -> Record:
        with context.changed(trace=context.current().trace or Trace()):
            self.program(recorded.program)
        return {
            "names": names,
            "arguments": self.layout(inputs),
            "results": self.layout(results_of(recorded)),
            "constants": [self.value(to_numpy(x)) for x in recorded.captured],
            "guards": [[self.extent(e), strict, outcome] for (e, strict), outcome in guards.items()],
            "programs": self.programs,
            "symbols": sorted(self.symbols),
            "lines": [[os.path.basename(file), line] for file, line in self.lines],
        }

    def layout(self, layout: Layout) -> Record:
        def leaf(x: Form, _: Any) -> Record:
            return {
                "dtype": str(x.dtype),
                "shape": [*map(self.extent, x.shape)],
                "names": x.names,
                "weak": x.weak,
            }

        def refuse(x: Any) -> NoReturn:
            raise graph.UnsavableError(
                f"keys and static fields must be Python numbers, strings or tuples of them, but one is {x!r}"
            )

        return saving.outline_of(layout.example, leaf, refuse)

    def params(self, node: Node) -> Record:
        if node.op != "custom_call":
            spared = [
                name
                for name, x in node.params.items()
                if isinstance(x, Rule) and x.built_in and self.within_rule
            ]
            return {name: self.value(x) for name, x in node.params.items() if name not in spared}
        return {
            "kernel": custom.write(node, self.lines),
            **{name: self.value(node.params[name]) for name in ("shapes", "batches")},
        }

    def value(self, value: Any) -> Record:
        if not isinstance(value, Rule):
            return super().value(value)
        if self.within_rule:
            return {"no rule": _FIRST_ORDER}
        try:
            programs = value.programs
        except TracingError as error:  # Only taking a derivative would have raised it.
            return {"no rule": error.args[0]}
        self.within_rule = True
        numbers = [*map(self.program, programs)]
        self.within_rule = False
        return {"rule": numbers}


class _Reader(graph.Reader):
    def function(self, saved: Record) -> Parts:
        for program in saved["programs"]:
            self.add(program)
        program = self.programs[-1]
        inputs, outputs = self.layout(saved["arguments"]), self.layout(saved["results"])
        constants: list[Any] = [expect(self.value(x), np.ndarray) for x in saved["constants"]]
        given = (*(x.type for x in inputs.forms), *(Type(x.dtype, x.shape) for x in constants))
        if given != program.parameter_types or tuple(x.type for x in outputs.forms) != program.result_types:
            raise ValueError("its arguments and results are not those of its graph")
        if not {n for x in given for n in x.shape if isinstance(n, Expr)}.issuperset(self.symbols.values()):
            raise ValueError("it has a symbol that is not the length of any argument")
        names = tuple(expect(name, str) for name in saved["names"])
        if not len(names) == len(set(names)) == len(expect(inputs.example, tuple)):
            raise ValueError(f"{names} are not the names of its arguments")
        guards: Any = {
            (records.read_extent(e, self.symbols), expect(strict, bool)): expect(outcome, bool)
            for e, strict, outcome in saved["guards"]
        }
        guards |= {(e, False): True for e in self.needs}
        return Traced(program, constants, outputs.structure, list(outputs.forms)), inputs, guards, names

    def layout(self, saved: Record) -> Layout:
        def leaf(x: Record) -> Form:
            type_ = self.type(x["dtype"], x["shape"])
            names = tuple(expect(name, str) for name in x["names"] or ())
            if names and not len(names) == len(set(names)) == len(type_.shape):
                raise ValueError(f"the axis names {names} do not fit {type_}")
            return Form.of(type_.dtype, type_.shape, names, expect(x["weak"], bool))

        forms, structure = pytree.flatten(saving.tree_of(saved, leaf))
        return Layout(structure, tuple(expect(x, Form) for x in forms))

    def op(self, op: str, operands: list[Node], params: Record) -> Node:
        if op == "custom_call":
            shapes, batches = self.value(params["shapes"]), self.value(params["batches"])
            return custom.read(params["kernel"], self.lines, operands, shapes, batches)
        node = super().op(op, operands, params)
        if op == "print" and [*_fields(node.params["text"])] != [""] * len(operands):
            raise ValueError("a print has other fields than one for each operand")
        if op == "composite" and not claims.is_well_posed(node):
            rules = {
                name: x for name, x in node.params.items() if name in ("jvp", "vjp", "closed", "definition")
            }
            return p.composite(*operands, name="inlined", **rules)
        return node

    def value(self, saved: Record) -> Any:
        match saved:
            case {"rule": [*numbers]}:
                programs = [records.read_item(self.programs, number) for number in numbers]
                return Rule(lambda: programs, built_in=False)
            case {"no rule": str(reason)}:

                def refuse() -> NoReturn:
                    raise TracingError(reason)

                return Rule(refuse, built_in=False)
        return super().value(saved)


def _fields(text: str) -> Iterator[str]:
    """The names of the fields in a format. One that holds further fields gives its specification instead."""
    parsed: Sequence[Any] = list(string.Formatter().parse(text))
    return (spec if "{" in spec else name for _, name, spec, _ in parsed if name is not None)
