"""Programs as users see them: traced once, then printed, compiled, rewritten or interpreted."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from accy.array import context, named, pytree, tracing
from accy.array.context import Guards, Trace, as_device
from accy.array.core import Array, Form, common_device, form_of, moved, node_of, wrap
from accy.array.functions.products import trace_sum
from accy.array.lengths import Size, size_of
from accy.array.promotion import result_type
from accy.array.tracing import Traced
from accy.array.transforms.trees import Layout, fitted, results_of
from accy.backends.device import Device
from accy.base.errors import DTypeError, ShapeError, TracingError
from accy.base.extents import Extent
from accy.base.location import Location
from accy.tensor import program as tensor
from accy.tensor.interpreter import inline, rebuild
from accy.tensor.node import Node
from accy.transforms.lifting import Reopener
from accy.transforms.rewrite import Unroller


def trace(function: Any, *examples: Any, **options: Any) -> Any:
    """Records `function` as a Program, for arguments like `examples`, whose leaves are arrays or `spec`s.

    Given an array instead, it is NumPy's `trace`: the sum of a diagonal.
    """
    if not callable(function):
        return trace_sum(function, *examples, **options)
    if options:
        raise TracingError(
            f"trace takes its examples by position, but got {', '.join(options)} by keyword. "
            "To fix an argument, bind it with functools.partial"
        )
    names = _names(function, len(examples))
    leaves, structure = pytree.flatten(examples)
    for leaf, label in zip(leaves, _labels(structure, names), strict=True):
        if not isinstance(leaf, Form):
            tracing.require_operand(leaf, label, "; to fix an argument, bind it with functools.partial")
    recorded, guards = tracing.trace_unseen(function, *examples)
    return Program(recorded, Layout(structure, tuple(map(form_of, leaves))), guards, names)


def _labels(structure: pytree.Structure, names: Sequence[str]) -> list[str]:
    return [f"the argument {names[at]}{pytree.spelled(path)}" for at, *path in structure.paths()]


def _names(function: Callable[..., Any], count: int) -> tuple[str, ...]:
    """Those that `*args` takes are args0, args1 and so on."""
    names: list[str] = []
    for name, rest in inspect.signature(function).bind_partial(*[None] * count).arguments.items():
        for new in [name] if rest is None else [f"{name}{n}" for n in range(len(rest))]:
            names.append(named.unique(new, names))
    return tuple(names)


def load(path: str | os.PathLike[str]) -> Program:
    """Reads what `Program.save` wrote. No code in the file is run, and every op is checked again."""
    from accy.array.transforms import saved

    return Program(*saved.load(path))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A traced function. It can be called like the original, eagerly or within any transform."""

    _recorded: Traced
    _inputs: Layout
    _guards: Guards
    """What array functions had to assume about symbolic lengths. Each call checks it."""
    _names: tuple[str, ...]
    _moved: dict[Device, list[Array]] = dataclasses.field(default_factory=dict, init=False)
    """The constants, on each device where it has run."""

    @property
    def arguments(self) -> dict[str, Any]:
        """What it takes, in order and by the function's own names, with a `spec` for each array."""
        return dict(zip(self._names, self._inputs.example, strict=True))

    @property
    def results(self) -> Any:
        """What it returns, with a `spec` for each array."""
        return results_of(self._recorded).example

    def __repr__(self) -> str:
        return str(self._recorded.program)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(None, *args, **kwargs)

    def compile(self, device: Device | str = "cpu") -> Callable[..., Any]:
        """Compiles for `device` now. The function that this returns moves its arguments there."""
        device = as_device(device)
        tracing.executable_for(self._recorded.program, device, [x._data for x in self._constants_on(device)])
        return functools.partial(self._run, device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the program and its constants to one file for `accy.load`, whole or not at all."""
        from accy.array.transforms import saved

        saved.save(path, self._recorded, self._inputs, self._guards, self._names)

    def interpret(self, *layers: Interpreter) -> Program:
        """Shows every op to each layer in turn, and returns the Program that comes out of the last."""
        result = self
        for layer in layers:
            if not isinstance(layer, Interpreter):
                raise TracingError(f"interpret needs instances of accy.Interpreter, but got {layer!r}")
            result = result._rewritten(_Layer(layer))
        return result

    def unroll(self, factor: int | None = None) -> Program:
        """Puts `factor` steps in each pass of every scan. With None, scans of fixed length go altogether."""
        if factor is not None and (not isinstance(factor, int) or factor < 1):
            raise ShapeError(f"unroll needs a positive integer or None, but got {factor!r}")
        return self._rewritten(Unroller(factor))

    def _rewritten(self, rewriter: Reopener | Unroller) -> Program:
        recorded = self._recorded
        with context.changed(trace=context.current().trace or Trace()):
            program, captured = tensor.record_open(
                lambda *nodes: rewriter.run(recorded.program, nodes), recorded.program.parameter_types
            )
        closure = recorded.captured + [node.params.get("array", wrap(node)) for node in captured]
        return dataclasses.replace(
            self, _recorded=dataclasses.replace(recorded, program=program, captured=closure)
        )

    def _run(self, device: Device | None, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            rest = self._names[len(args) :]
            if set(kwargs) != set(rest):
                raise TracingError(
                    f"the program takes {self._names}, but got {len(args)} by position and {tuple(kwargs)}"
                )
            return self._run(device, *args, *(kwargs[name] for name in rest))
        try:
            # Any kind of dict will do for another.
            leaves: list[Any] = self._inputs.structure.flatten_up_to(args)  # type: ignore[arg-type]
        except ValueError:
            self._inputs.require_structure(args, "the arguments of this program")
            raise
        operands = [*map(self._arranged, leaves, self._inputs.forms, self._labels)]
        constants = self._recorded.captured
        if not context.is_tracing():
            device = as_device(
                device or common_device(operands) or context.current().device or common_device(constants[:1])
            )
            constants = self._constants_on(device)
        program, guards = self._recorded.program, self._guards
        results = tracing.apply(program, operands + constants, device, guards, len(constants), self._labels)
        return self._recorded.unflatten(results)

    @functools.cached_property
    def _labels(self) -> list[str]:
        return _labels(self._inputs.structure, self._names)

    def _constants_on(self, device: Device) -> list[Array]:
        if device not in self._moved:
            self._moved[device] = [moved(x, device) for x in self._recorded.captured]
        return self._moved[device]

    @staticmethod
    def _arranged(x: Any, form: Form, label: str) -> Any:
        tracing.require_operand(x, label)
        if set(getattr(x, "names", None) or ()) != set(form.names or ()):
            raise ShapeError(f"{label} was traced with {form}, but got {form_of(x)}")
        if form.weak and not form_of(x).weak and result_type(x, form.type.dtype) == form.type.dtype:
            return x.astype(form.type.dtype) if hasattr(x, "astype") else x
        return x.unnamed(*form.names) if form.names else x


class Interpreter:
    """A layer for `Program.interpret`, to inspect or rewrite ops, in the bodies of loops too.

    Give a subclass a method `name(self, op, *operands)` for each primitive that it handles. The operands are
    traced Arrays. The method returns what is to replace the op, or None to leave it as it is.
    """

    def default(self, op: Op, *operands: Array) -> Any:
        """Called for the primitives that have no method."""


@dataclasses.dataclass(frozen=True)
class Op:
    """An op, as an `Interpreter` sees it. Calling it passes it on, with any operands and parameters."""

    name: str
    params: Mapping[str, Any]
    results: tuple[Form, ...]
    location: Location
    repeats: Size
    """The product of the lengths of the scans around it. A `while_loop` or branch counts once."""
    _build: Callable[..., Any] = dataclasses.field(repr=False)

    def __call__(self, *operands: Any, **changes: Any) -> Any:
        return pytree.map(wrap, self._build(*map(node_of, operands), **changes))


class _Layer(Reopener):
    def __init__(self, layer: Interpreter) -> None:
        self.layer = layer
        self.repeats: Extent = 1
        self.replaced = 0

    def evaluate(self, node: Node, *operands: Any) -> Any:
        if node.op == "projection":
            return super().evaluate(node, *operands)
        several = isinstance(node.types, tuple)
        forms = tuple(
            Form.of(t.dtype, t.shape) for t in (node.types if isinstance(node.types, tuple) else [node.types])
        )
        build = functools.partial(self._pass_on, node)
        op = Op(node.op, node.params, forms, node.location, size_of(self.repeats), build)
        result = getattr(self.layer, node.op, self.layer.default)(op, *map(wrap, operands))
        if result is None:
            return build(*operands)
        self.replaced += 1
        what, leaves = f"the result of {type(self.layer).__name__}.{node.op}", pytree.leaves(result)
        if len(leaves) != len(forms):
            raise DTypeError(f"{what} must be like {forms}, but got {result!r}")
        nodes = [fitted(x, form, what) for x, form in zip(leaves, forms, strict=True)]
        return nodes if several else nodes[0]

    def _pass_on(self, node: Node, *operands: Node, **changes: Any) -> Any:
        """The op itself, with the layer applied to its bodies, which may then close over more."""
        params: dict[str, Any] = {**node.params, **changes}
        if node.op == "composite":
            return self._composite(node, operands, params["definition"])
        if node.op not in ("scan", "while_loop", "cond"):
            return rebuild(node, *operands, **changes)
        outer, self.repeats = self.repeats, self.repeats * params.get("length", 1)
        results = getattr(self, node.op)(node, *operands, **params)
        self.repeats = outer
        return results

    def _composite(self, node: Node, operands: Sequence[Node], definition: tensor.Program) -> Any:
        """Once a layer has changed its definition, a composite no longer means what its name says."""
        before = self.replaced
        program, captured = tensor.record_open(lambda: self.run(definition, operands), [])
        same = self.replaced == before and program.ordered == definition.ordered
        if same and tuple(x.type for x in operands) == definition.parameter_types:
            return rebuild(node, *operands)
        return inline(program, captured)
