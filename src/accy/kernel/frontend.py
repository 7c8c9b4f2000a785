"""Runs a decorated Python function to build the statements of a kernel.

Whatever is known at compile time simply happens. An `if`, `for` or `while` over run-time values becomes
a branch or loop, and the names that it assigns become variables. `break`, `continue` and `return` set
one more variable, the flow, and the statements after them run only while it is still `_ONWARD`.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, TypeVar

from accy.base.errors import AccyError, KernelError
from accy.kernel import buffers, control, syntax, values
from accy.kernel.builder import current, error
from accy.kernel.control import Conflict, Loop, Unset, branch, is_number
from accy.kernel.ir import Register
from accy.kernel.stand_ins import STAND_INS
from accy.kernel.syntax import Statement
from accy.kernel.values import Value

F = TypeVar("F", bound=Callable[..., Any])
Arm = Callable[[], bool]
"""Runs some statements, and says whether they are sure to end in a jump."""
Names = dict[str, Any]

_FLOW, _RESULT = "<flow>", "<result>"
_ONWARD, _CONTINUE, _BREAK, _RETURN = range(4)
_JUMPS: dict[type[ast.stmt], int] = {ast.Continue: _CONTINUE, ast.Break: _BREAK, ast.Return: _RETURN}

_CHANGED = "{} cannot be changed in place under run-time control flow; assign the name anew, or use k.local"
_NOT_CARRIED = "{} must hold a number, or a tuple or list of numbers, to pass from one iteration to the next"
_THROUGH_GENERATOR = "{} cannot be carried through a generator's run-time loop; write the loop itself here"


def inline(function: F) -> F:
    """Marks a helper as written in the kernel language. Each call builds its body in place."""

    def outer_names() -> Names:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        return {**STAND_INS, **function.__globals__, **{name: cell.cell_contents for name, cell in cells}}

    syntax.file_of(function.__code__)
    return _staged(function, lambda: syntax.parse(function.__code__), outer_names)


def _staged(
    function: F,
    body: Callable[[], Sequence[Statement]],
    outer: Callable[[], Names],
    foreign: Names | None = None,
) -> F:
    signature = functools.cache(lambda: inspect.signature(function))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = signature().bind(*args, **kwargs)
        arguments.apply_defaults()
        builder, around = current(), outer()
        caller = builder.location
        frame = _Frame({**around, **arguments.arguments, _FLOW: _ONWARD, _RESULT: Unset}, foreign or around)
        frame.run(body())
        builder.location = caller
        if frame.names[_RESULT] is Conflict:
            raise error(f"{function.__name__} returns different kinds of value on different run-time paths")
        return None if frame.names[_RESULT] is Unset else frame.names[_RESULT]

    return call  # type: ignore[return-value]


class _Again(Exception):
    """A loop's body has shown that its variables are not as assumed, so the loop is built again."""


class _Frame:
    """One call of a decorated function."""

    def __init__(self, names: Names, foreign: Names) -> None:
        self.names, self.foreign = names, foreign
        """The `foreign` ones come from outside all decorated functions."""
        self.undecided = 0
        """How many run-time `if` statements are open."""
        self.withheld: dict[str, str] = {}
        """The names that a loop has taken away, each with what to say if it is read."""

    def evaluate(self, statement: Statement) -> Any:
        current().location = statement.location
        try:
            return statement.code and eval(statement.code, self.names)
        except NameError as missing:
            if missing.name in self.withheld:
                raise error(self.withheld[missing.name].format(missing.name)) from None
            hint = "a name set under run-time control flow needs a number before it, or on every path"
            raise error(f"{missing}; {hint}") from None
        except (TypeError, AttributeError, LookupError) as unsupported:
            if isinstance(unsupported, AccyError) or statement.kind is ast.Raise:
                raise
            raise error(f"a kernel cannot do this: {unsupported}") from unsupported

    def run(self, block: Sequence[Statement]) -> bool:
        """Runs a block from its start, and says whether it is sure to end in a jump."""
        self.names[_FLOW], older = _ONWARD, self.containers()
        for position, statement in enumerate(block):
            self.execute(statement)
            if isinstance(self.names[_FLOW], Value):
                rest = block[position + 1 :]
                if rest:
                    assigned = [name for later in rest for name in later.assigns]
                    self.unless_jumped(functools.partial(self.run, rest), assigned, older)
                return False
            if self.names[_FLOW] != _ONWARD:
                return True
        return False

    def unless_jumped(self, action: Arm, assigns: Sequence[str], older: Names) -> None:
        self.fork(self.names[_FLOW] == _ONWARD, action, lambda: True, assigns, older)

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
                self.fork(value, then, otherwise, statement.assigns, self.containers())
                self.undecided -= isinstance(value, Value)
            case ast.For:
                self.iterate(statement, value)
            case ast.FunctionDef:
                (name,) = statement.assigns
                self.names[name] = _staged(
                    self.names[name], lambda: statement.body, lambda: self.names, self.foreign
                )
            case ast.Break | ast.Continue | ast.Return:
                self.names[_FLOW] = _JUMPS[statement.kind]
                if statement.kind is ast.Return:
                    self.names[_RESULT] = value
        return None

    def fork(self, condition: Any, then: Arm, otherwise: Arm, assigns: Sequence[str], older: Names) -> None:
        """Runs one of two arms. A name outlives them if every arm that goes on has given it a number."""
        if not isinstance(condition, Value):
            (then if condition else otherwise)()
            return
        names = list(dict.fromkeys([_FLOW, _RESULT, *assigns]))
        before = [self.names.get(name, Conflict) for name in names]

        def arm(action: Arm) -> list[Any]:
            self.update(names, before)
            with _unchanged(older):
                missing = Unset if action() else Conflict
            return [self.names.get(name, missing) for name in names]

        self.update(names, branch(condition, lambda: arm(then), lambda: arm(otherwise)))

    def update(self, names: Sequence[str], found: Sequence[Any]) -> None:
        for name, value in zip(names, found, strict=True):
            if name != _RESULT and (value is Conflict or value is Unset):
                self.names.pop(name, None)
            else:
                self.names[name] = value

    def withhold(self, names: Sequence[str], reason: str) -> None:
        for name in self.names.keys() & names:
            del self.names[name]
            self.withheld.setdefault(name, reason)

    def containers(self) -> Names:
        """The function's lists and the like. Those of the library keep state about the code being built."""
        if not current().by_user:
            return {}
        return {
            name: x
            for name, x in self.names.items()
            if _parts(x) is not None and self.foreign.get(name) is not x
        }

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

        self.unless_jumped(body, statement.assigns, self.containers())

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
            return self.write_out(statement, items)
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

    def write_out(self, statement: Statement, items: Any) -> None:
        """A loop at compile time. A generator may open run-time loops of its own around its items."""
        builder = current()
        here = builder.statements
        for item in items:
            if builder.statements is not here and not inspect.isgenerator(items):
                raise error("a run-time loop cannot pass through enumerate, zip or the like")
            if builder.statements is not here and builder.by_user:
                self.independently(statement, item, _THROUGH_GENERATOR)
            else:
                self.step(statement, item)
        self.finish(statement)

    def independently(self, statement: Statement, item: Any, reason: str) -> None:
        """An iteration that starts without the names that it assigns, and leaves none."""
        if statement.jumps - {ast.Continue}:
            raise error("the iterations of this loop are independent, so one can leave only by continue")
        self.withhold(statement.assigns, reason)
        self.names[_FLOW] = _ONWARD
        with _unchanged(self.containers()):
            self.step(statement, item)
        self.update(statement.assigns, [Conflict] * len(statement.assigns))
        current().location = statement.location

    def share_out(self, statement: Statement, items: Loop) -> None:
        with closing(iter(items)) as copies:  # type: ignore[type-var]
            for item in copies:
                self.independently(statement, item, control.SHARED_VARIABLE)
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
        builder, outside, variables = current(), dict(self.names), list[Any]()

        def load() -> None:
            self.names.update(zip(names, map(_read, variables), strict=True))

        def store() -> None:
            found = [self.names.get(name, Conflict) for name in names]
            wider = [_widened(*triple) for triple in zip(names, kinds, found, strict=True)]
            objects = [name for name in statement.assigns if name in outside and name not in names]
            replaced = [name for name in objects if self.names.get(name) is not outside[name]]
            if builder.by_user and replaced:  # The next iteration would still see the old ones.
                for name in replaced:
                    del outside[name]
                    self.withheld[name] = _NOT_CARRIED
                raise _Again
            if any(new is not old for new, old in zip(wider, kinds, strict=True)):
                kinds[:] = wider
                raise _Again
            _write(variables, found)

        while True:
            try:
                with builder.collecting() as statements, _unchanged(self.containers()):
                    variables[:] = map(_variables_like, kinds)
                    _write(variables, initial)
                    build(load, store)
                    self.update(statement.assigns, [Conflict] * len(statement.assigns))
                    load()
                break
            except _Again:
                self.names.clear()
                self.names.update(outside)
        builder.statements += statements
        self.finish(statement)


def _parts(x: Any) -> list[Any] | None:
    """What an object holds, if that can be changed in place."""
    if type(x) in (list, set, tuple):
        return list(x)
    if type(x) is dict:
        return [*x, *x.values()]
    if dataclasses.is_dataclass(x) and not type(x).__module__.startswith("accy.") and not isinstance(x, type):
        return [getattr(x, field.name) for field in dataclasses.fields(x)]
    return None


def _contents(x: Any, depth: int = 4) -> list[Any]:
    return [x, *(y for part in (depth and _parts(x)) or () for y in _contents(part, depth - 1))]


@contextmanager
def _unchanged(containers: Names) -> Iterator[None]:
    """Python runs what is inside just once, so it must not keep run-time state in its own objects."""
    before = {name: _contents(x) for name, x in containers.items()}
    yield
    for name, x in containers.items():
        if list(map(id, _contents(x))) != list(map(id, before[name])):
            raise error(_CHANGED.format(name))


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
