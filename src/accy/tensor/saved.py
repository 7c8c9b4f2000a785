"""Programs as JSON records with their arrays beside them. docs/saved-programs.md gives the format.

The same records are the key of the compile cache. Reading builds every op again through its type rule.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from accy.base import extents, location, records
from accy.base.dtypes import DType
from accy.base.elementwise import ELEMENTWISE
from accy.base.extents import Atom, Expr, Extent, Shape
from accy.base.location import Location
from accy.base.records import Record, expect, read_item
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type
from accy.tensor.program import Program, record, subprograms
from accy.tensor.windows import Window

MOST_OPS = 2_000_000
"""Counting those of a Program once for each op that holds it."""
DEEPEST = 48
"""How far Programs may nest."""


class UnsavableError(TypeError):
    """An op holds a Python object."""


class Writer:
    """Records refer to Programs, arrays and source lines by their positions in these tables."""

    def __init__(self) -> None:
        self.programs: list[Record] = []
        self.arrays: list[np.ndarray] = []
        self.lines: dict[Location, int] = {}
        self.symbols: dict[str, Atom] = {}
        self._numbers: dict[Program, int] = {}

    def program(self, program: Program) -> int:
        """Adds a Program after those that it holds."""
        if program not in self._numbers:
            values = {node: number for number, node in enumerate((*program.parameters, *program.nodes))}
            ops = [
                [
                    node.op,
                    [values[x] for x in node.operands],
                    self.params(node),
                    self.lines.setdefault(node.location, len(self.lines)),
                ]
                for node in program.nodes
            ]
            parameters = [[str(x.dtype), [*map(self.extent, x.shape)]] for x in program.parameters]
            self._numbers[program] = len(self.programs)
            self.programs.append(
                {"parameters": parameters, "ops": ops, "results": [values[x] for x in program.results]}
            )
        return self._numbers[program]

    def params(self, node: Node) -> Record:
        return {name: self.value(value) for name, value in node.params.items()}

    def extent(self, e: Extent) -> Record:
        return records.write_extent(e, self._name)

    def _name(self, symbol: Atom) -> str:
        if self.symbols.setdefault(symbol.text, symbol) is not symbol:
            raise UnsavableError(f"two different symbols are named {symbol.text}")
        return symbol.text

    def value(self, value: Any) -> Record:
        match value:
            case None | bool() | int() | str():
                return value
            case Window():
                return {"window": [*map(self.value, value)]}
            case tuple() if type(value) is tuple:
                return [*map(self.value, value)]
            case float():
                return {"float": records.write_number(value)}
            case np.dtype():
                return {"dtype": str(value)}
            case Expr():
                return {"extent": self.extent(value)}
            case Program():
                return {"program": self.program(value)}
            case np.ndarray():
                self.arrays.append(value)
                return {"array": len(self.arrays) - 1}
        raise UnsavableError(f"an op holds {value!r}, which is not plain data")


def _is(kind: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, kind) and (kind is bool) == isinstance(value, bool)


def _is_extent(value: Any) -> bool:
    return type(value) in (int, Expr)


def _is_tuple_of(fits: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: type(value) is tuple and all(map(fits, value))


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value <= extents.LONGEST


def _is_shape(value: Any) -> bool:
    records.require_small(value)
    return _is_tuple_of(_is_extent)(value)


# What the annotations of the type rules ask of a parameter.
_FITS: dict[Any, Callable[[Any], bool]] = {
    **{kind: _is(kind) for kind in (bool, str, Program, np.ndarray)},
    int: _is_count,
    str | None: lambda value: value is None or type(value) is str,
    DType: _is(np.dtype),
    Extent: _is_extent,
    Shape: _is_shape,
    p.Axes: _is_tuple_of(_is_count),
    tuple[p.Axes, p.Axes]: lambda pair: len(pair) == 2 and _is_tuple_of(_is_tuple_of(_is_count))(pair),
}


class Reader:
    """The inverse of a Writer, for records that may be wrong in any way."""

    def __init__(
        self, arrays: list[np.ndarray], lines: list[Location], symbols: Mapping[str, Extent]
    ) -> None:
        self.arrays, self.lines, self.symbols = arrays, lines, symbols
        self.programs: list[Program] = []
        self.needs: set[Extent] = set()
        """What must not be negative, for symbolic shapes to fit their ops."""
        self._sizes: dict[Program, tuple[int, int]] = {}

    def add(self, saved: Record) -> None:
        """Reads the next Program."""

        def build(*parameters: Node) -> list[Node]:
            values = list(parameters)
            for op, operands, params, line in saved["ops"]:
                with location.inheriting(read_item(self.lines, line)):
                    given = [read_item(values, x) for x in operands]
                    values.append(
                        self.op(op, given if op == "projection" else [*map(_single, given)], params)
                    )
            return [_single(read_item(values, x)) for x in saved["results"]]

        program = record(build, [self.type(*x) for x in saved["parameters"]])
        inner = [self._sizes[x] for node in program.nodes for x in subprograms(node)]
        ops, depth = len(program.nodes) + sum(n for n, _ in inner), 1 + max((n for _, n in inner), default=0)
        if ops > MOST_OPS or depth > DEEPEST:
            raise ValueError(f"it has over {MOST_OPS} ops, or they nest over {DEEPEST} deep")
        self._sizes[program] = ops, depth
        self.programs.append(program)

    def type(self, dtype: Record, lengths: Record) -> Type:
        records.require_small(
            shape := tuple(records.read_extent(n, self.symbols) for n in expect(lengths, list))
        )
        p.require_shape("a parameter", shape)
        return Type(records.read_dtype(dtype), shape)

    def op(self, op: str, operands: list[Node], saved: Record) -> Node:
        if op in ("custom_call", "run_kernel", "collective"):
            raise ValueError(f"a {op} cannot be saved")
        params = {name: self.value(value) for name, value in saved.items()}
        wanted = {} if op in ELEMENTWISE else inspect.get_annotations(p.RULES[op])
        for name, value in params.items():
            if not (_FITS[wanted[name]](value) if name in wanted else op == "composite"):
                raise TypeError(f"{op} cannot take {name}={value!r:.60}")
        node = p.apply(op, *operands, **params)
        self.needs.update(e for e in _needs(node) if not extents.at_most(0, e))
        return node

    def value(self, saved: Record) -> Any:
        match saved:
            case None | bool() | int() | str():
                return saved
            case list():
                return tuple(map(self.value, saved))
            case {"window": [*fields]}:
                return Window(*(expect(n, int) for n in fields))
            case {"float": str(text)}:
                return records.read_number(text)
            case {"dtype": name}:
                return records.read_dtype(name)
            case {"extent": tree}:
                return records.read_extent(tree, self.symbols)
            case {"program": number}:
                return read_item(self.programs, number)
            case {"array": number}:
                return read_item(self.arrays, number)
        raise TypeError(f"{saved!r:.60} is not a value")


def _needs(node: Node) -> Iterator[Extent]:
    """What the type rules leave to the guards of a trace."""
    if node.op == "reshape":
        yield from (sign * (node.type.size - node.operands[0].type.size) for sign in (1, -1))
    elif node.op in ("slice", "pad"):
        part, whole = (node, node.operands[0]) if node.op == "slice" else (node.operands[0], node)
        for first, count, step, length in zip(
            node.params["start"], part.shape, node.params["step"], whole.shape, strict=True
        ):
            yield from (
                extents.minimum(count, 1) * e for e in (first, length - 1 - first - (count - 1) * step)
            )


def _single(node: Node) -> Node:
    expect(node.types, Type)
    return node
