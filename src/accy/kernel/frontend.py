"""Runs a decorated Python function to build the statements of a kernel.

Whatever is known at compile time simply happens. An `if`, `for` or `while` over run-time values becomes
a branch or loop, and the names that it assigns become variables. `break`, `continue` and `return` set
one more variable, the flow, and the statements after them run only while it is still `_ONWARD`.
"""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, TypeVar

from accy.base import dtypes
from accy.base.errors import AccyError, KernelError
from accy.kernel import buffers, collectives, control, syntax, values
from accy.kernel.builder import current, error
from accy.kernel.control import Conflict, Loop, Unset, branch, is_number
from accy.kernel.ir import Register
from accy.kernel.syntax import Statement
from accy.kernel.values import Value

F = TypeVar("F", bound=Callable[..., Any])

_FLOW, _RESULT = "<flow>", "<result>"
_ONWARD, _CONTINUE, _BREAK, _RETURN = range(4)
_JUMPS: dict[type[ast.stmt], int] = {ast.Continue: _CONTINUE, ast.Break: _BREAK, ast.Return: _RETURN}


def _total(builtin: Callable[..., Any], combine: str) -> Callable[..., Any]:
    """`sum`, `min` or `max`, which also take run-time values and generators with run-time loops."""

    def function(*arguments: Any, **options: Any) -> Any:
        items, *start = arguments if len(arguments) == 1 or builtin is sum else [arguments]
        if inspect.isgenerator(items) and not options:
            items = [collectives.reduce(items, combine)]
        items = [*start, *_listed(items)]
        if any(isinstance(x, Value) for x in items):
            if builtin is sum:
                return collectives.reduce(items, combine)
            return functools.reduce(functools.partial(values.apply, combine), items)
        return builtin(items[1:], items[0]) if start else builtin(items, **options)

    return function


def _cast(builtin: type, dtype: Any) -> Any:
    """A stand-in for `int`, `float` or `bool` where it is called."""
    return lambda x, *more: values.convert(x, dtype) if isinstance(x, Value) else builtin(x, *more)


def _listed(items: Any) -> Any:
    """What a list is made from, which must be known at compile time."""
    if isinstance(items, control.Range) and not any(isinstance(x, Value) for x in items.bounds):
        return range(*items.bounds)
    if isinstance(items, Loop):
        raise error(
            "a list cannot be made by a run-time loop; use k.local, or a generator in sum, min or max"
        )
    return items


def _print(*items: Any, **options: Any) -> None:
    """Run-time values are printed by the simulator alone."""
    if not any(isinstance(x, Value) for x in items):
        print(*items, **options)
    elif "fail" in current().target.features:
        parts = tuple(None if isinstance(x, Value) else str(x) for x in items)
        current().effect("show", *(x.operand for x in items if isinstance(x, Value)), parts=parts)


def _choose(condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    if (chosen := branch(condition, then, otherwise)) is Conflict:
        raise error("a choice by a run-time condition needs numbers on both sides")
    return chosen


def _as_truth(items: Iterable[Any]) -> Iterator[Any]:
    return (values.convert(x, dtypes.bool_) if isinstance(x, Value) else bool(x) for x in items)


_BUILTINS: dict[str, Any] = {
    "range": control.Range,
    "sum": _total(sum, "add"),
    "min": _total(min, "minimum"),
    "max": _total(max, "maximum"),
    "any": lambda items: collectives.reduce(_as_truth(items), "maximum") > 0,
    "all": lambda items: collectives.reduce(_as_truth(items), "minimum") > 0,
    "len": lambda x: x.shape[0] if isinstance(x, buffers.Buffer) else len(_listed(x)),
    "print": _print,
    "<int>": _cast(int, dtypes.int64),
    "<float>": _cast(float, float),
    "<bool>": _cast(bool, dtypes.bool_),
    "<when>": control.when,
    "<listed>": _listed,
    "<not>": values.logical_not,
    "<if>": _choose,
    "<and>": lambda a, b: branch(a, b, lambda: False) if isinstance(a, Value) else a and b(),
    "<or>": lambda a, b: branch(a, lambda: True, b) if isinstance(a, Value) else a or b(),
}


def inline(function: F) -> F:
    """Marks a helper as written in the kernel language. Each call builds its body in place."""

    def outer_names() -> dict[str, Any]:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        return {**_BUILTINS, **function.__globals__, **{name: cell.cell_contents for name, cell in cells}}

    syntax.file_of(function.__code__)
    return _staged(function, lambda: syntax.parse(function.__code__), outer_names)


def _staged(function: F, body: Callable[[], Sequence[Statement]], outer: Callable[[], dict[str, Any]]) -> F:
    signature = functools.cache(lambda: inspect.signature(function))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = signature().bind(*args, **kwargs)
        arguments.apply_defaults()
        builder = current()
        caller = builder.location
        frame = _Frame({**outer(), **arguments.arguments, _FLOW: _ONWARD, _RESULT: Unset})
        frame.run(body())
        builder.location = caller
        if frame.names[_RESULT] is Conflict:
            raise error(f"{function.__name__} returns different kinds of value on different run-time paths")
        return None if frame.names[_RESULT] is Unset else frame.names[_RESULT]

    return call  # type: ignore[return-value]


class _Widen(Exception):
    """A loop's body gave a variable a value that its first type cannot hold: the loop is built again."""


class _Frame:
    """One call of a decorated function."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.names = names
        self.undecided = 0
        """How many run-time `if` statements are open."""
        self.private: set[str] = set()
        """Names from before a parallel loop that it assigns: each iteration starts without them."""

    def evaluate(self, statement: Statement) -> Any:
        current().location = statement.location
        try:
            return statement.code and eval(statement.code, self.names)
        except NameError as missing:
            if missing.name in self.private:
                raise error(control.SHARED_VARIABLE) from None
            hint = "a name set under run-time control flow needs a number before it, or on every path"
            raise error(f"{missing}; {hint}") from None
        except (TypeError, AttributeError, LookupError) as unsupported:
            if isinstance(unsupported, AccyError) or statement.kind is ast.Raise:
                raise
            raise error(f"a kernel cannot do this: {unsupported}") from unsupported

    def run(self, block: Sequence[Statement]) -> bool:
        """Runs a block from its start, and says whether it is sure to end in a jump."""
        self.names[_FLOW] = _ONWARD
        for position, statement in enumerate(block):
            self.execute(statement)
            if isinstance(self.names[_FLOW], Value):
                rest = block[position + 1 :]
                if rest:
                    assigned = [name for later in rest for name in later.assigns]
                    self.unless_jumped(functools.partial(self.run, rest), assigned)
                return False
            if self.names[_FLOW] != _ONWARD:
                return True
        return False

    def unless_jumped(self, action: Callable[[], bool], assigns: Sequence[str]) -> None:
        self.fork(self.names[_FLOW] == _ONWARD, action, lambda: True, assigns)

    def execute(self, statement: Statement) -> None:
        if statement.kind is ast.While:
            return self.repeat(statement, lambda: self.evaluate(statement))
        if statement.kind is ast.Raise and self.undecided:
            raise KernelError(
                "raise happens at compile time, so no run-time condition can guard it", statement.location
            )
        value = self.evaluate(statement)
        match statement.kind:
            case ast.If:
                then = functools.partial(self.run, statement.body)
                otherwise = functools.partial(self.run, statement.otherwise)
                self.undecided += isinstance(value, Value)
                self.fork(value, then, otherwise, statement.assigns)
                self.undecided -= isinstance(value, Value)
            case ast.For:
                self.iterate(statement, value)
            case ast.FunctionDef:
                (name,) = statement.assigns
                self.names[name] = _staged(self.names[name], lambda: statement.body, lambda: self.names)
            case ast.Break | ast.Continue | ast.Return:
                self.names[_FLOW] = _JUMPS[statement.kind]
                if statement.kind is ast.Return:
                    self.names[_RESULT] = value
        return None

    def fork(
        self, condition: Any, then: Callable[[], bool], otherwise: Callable[[], bool], assigns: Sequence[str]
    ) -> None:
        """Runs one of two arms. A name outlives them if every arm that goes on has given it a number."""
        if not isinstance(condition, Value):
            (then if condition else otherwise)()
            return
        names = list(dict.fromkeys([_FLOW, _RESULT, *assigns]))
        before = [self.names.get(name, Conflict) for name in names]

        def arm(action: Callable[[], bool]) -> list[Any]:
            self.update(names, before)
            missing = Unset if action() else Conflict
            return [self.names.get(name, missing) for name in names]

        self.update(names, branch(condition, lambda: arm(then), lambda: arm(otherwise)))

    def update(self, names: Sequence[str], found: Sequence[Any]) -> None:
        for name, value in zip(names, found, strict=True):
            if name != _RESULT and (value is Conflict or value is Unset):
                self.names.pop(name, None)
            else:
                self.names[name] = value

    # Loops

    def step(self, statement: Statement, item: Any = None) -> None:
        """One iteration, unless an earlier one has left the loop."""

        def body() -> bool:
            if statement.target:
                self.names[syntax.ITEM] = item
                exec(statement.target, self.names)
            self.run(statement.body)
            if ast.Continue in statement.jumps:
                self.settle(_CONTINUE)
            return False

        self.unless_jumped(body, statement.assigns)

    def settle(self, jump: int) -> None:
        """A `break` or `continue` has arrived where it was going."""
        self.names[_FLOW] = values.where(self.names[_FLOW] == jump, _ONWARD, self.names[_FLOW])

    def finish(self, statement: Statement) -> None:
        if ast.Return in statement.jumps:
            self.settle(_BREAK)
        else:
            self.names[_FLOW] = _ONWARD

    def iterate(self, statement: Statement, items: Any) -> None:
        if not isinstance(items, Loop):
            here = current().statements
            for item in items:
                if current().statements is not here and not inspect.isgenerator(items):
                    raise error("a run-time loop cannot pass through enumerate, zip or the like")
                self.step(statement, item)
            return self.finish(statement)
        if items.independent:
            return self.share_out(statement, items)

        def build(load: Callable[[], None], store: Callable[[], None]) -> None:
            def going_on() -> Any:
                load()
                return self.names[_FLOW] == _ONWARD

            with current().collecting() as loops, closing(iter(items)) as copies:  # type: ignore[type-var]
                for item in copies:
                    load()
                    self.step(statement, item)
                    store()
            for loop in loops:
                if statement.jumps - {ast.Continue}:
                    control.cut_short(loop, going_on)
                else:
                    current().statements.append(loop)

        return self.carrying(statement, build)

    def share_out(self, statement: Statement, items: Loop) -> None:
        if statement.jumps - {ast.Continue}:
            raise error("the iterations of this loop run in parallel, so one can leave only by continue")
        self.private |= self.names.keys() & statement.assigns
        with closing(iter(items)) as copies:  # type: ignore[type-var]
            for item in copies:
                self.update(statement.assigns, [Conflict] * len(statement.assigns))
                self.names[_FLOW] = _ONWARD
                self.step(statement, item)
                current().location = statement.location
        self.update(statement.assigns, [Conflict] * len(statement.assigns))
        self.finish(statement)

    def repeat(self, statement: Statement, condition: Callable[[], Any]) -> None:
        def build(load: Callable[[], None], store: Callable[[], None]) -> None:
            def test() -> Any:
                load()
                return branch(self.names[_FLOW] == _ONWARD, condition, lambda: False)

            def body() -> None:
                self.names[_FLOW] = _ONWARD
                self.step(statement)
                store()

            control.repeat_while(test, body)

        self.carrying(statement, build)

    def carrying(
        self, statement: Statement, build: Callable[[Callable[[], None], Callable[[], None]], None]
    ) -> None:
        """Builds a run-time loop, with a variable for each number that one iteration hands to the next."""
        leaves = statement.jumps - {ast.Continue}
        names = [name for name in statement.assigns if name in self.names and _is_numeric(self.names[name])]
        names += [_FLOW] * bool(leaves) + [_RESULT] * (ast.Return in leaves)
        initial = [self.names[name] for name in names]
        kinds = list(initial)
        builder, outside = current(), dict(self.names)
        while True:
            try:
                with builder.collecting() as statements:
                    variables = [_variables_like(kind) for kind in kinds]

                    def load(variables: list[Any] = variables) -> None:
                        self.names.update(zip(names, map(_read, variables), strict=True))

                    def store(variables: list[Any] = variables) -> None:
                        found = [self.names.get(name, Conflict) for name in names]
                        wider = [_widened(*triple) for triple in zip(names, kinds, found, strict=True)]
                        if any(new is not old for new, old in zip(wider, kinds, strict=True)):
                            kinds[:] = wider
                            raise _Widen
                        _write(variables, found)

                    _write(variables, initial)
                    build(load, store)
                    self.update(statement.assigns, [Conflict] * len(statement.assigns))
                    load()
                break
            except _Widen:
                self.names.clear()
                self.names.update(outside)
        builder.statements += statements
        self.finish(statement)


def _is_numeric(x: Any) -> bool:
    return all(map(_is_numeric, x)) if type(x) in (tuple, list) else is_number(x)


def _variables_like(x: Any) -> Any:
    if type(x) in (tuple, list):
        return type(x)(map(_variables_like, x))
    return buffers.local(getattr(x, "lanes", 1), values.natural_dtype(x)) if is_number(x) else x


def _read(variable: Any) -> Any:
    if type(variable) in (tuple, list):
        return type(variable)(map(_read, variable))
    return control.read(variable) if isinstance(variable, buffers.Buffer) else variable


def _write(variable: Any, x: Any) -> None:
    if type(variable) in (tuple, list):
        for inner, item in zip(variable, [Unset] * len(variable) if x is Unset else x, strict=True):
            _write(inner, item)
    elif isinstance(variable, buffers.Buffer):
        control.assign(variable, 0 if x is Unset else x)


def _widened(name: str, kind: Any, found: Any) -> Any:
    """`kind` if a variable like it can hold `found`, or else something like which one can."""
    if kind is Unset or kind is found:
        return found
    if type(kind) in (tuple, list) and type(found) in (tuple, list) and len(kind) == len(found):
        items = [_widened(name, *pair) for pair in zip(kind, found, strict=True)]
        return kind if all(new is old for new, old in zip(items, kind, strict=True)) else type(kind)(items)
    if not (is_number(kind) and is_number(found)):
        raise error(f"{name} must keep its form from one iteration of a run-time loop to the next")
    dtype, lanes = values.natural_dtype(kind, found), max(getattr(x, "lanes", 1) for x in (kind, found))
    if (dtype, lanes) == (values.natural_dtype(kind), getattr(kind, "lanes", 1)):
        return kind
    return Value(Register(dtype, lanes))
