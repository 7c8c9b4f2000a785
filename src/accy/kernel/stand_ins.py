"""What Python's builtins mean in a decorated function, and the calls that `accy.kernel.syntax` writes."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from accy.base import dtypes
from accy.kernel import buffers, collectives, control, values
from accy.kernel.builder import current, error
from accy.kernel.control import Conflict, Loop, branch
from accy.kernel.values import Value

_RUN_TIME_LIST = "a list cannot be made by a run-time loop; use k.local, or a generator in sum, min or max"


def _listed(items: Any) -> Any:
    """What a list is made from, which must be known at compile time."""
    if isinstance(items, control.Range) and not any(isinstance(x, Value) for x in items.bounds):
        return range(*items.bounds)
    if isinstance(items, Loop):
        raise error(_RUN_TIME_LIST)
    return _outside_loops(items) if isinstance(items, Iterator) else items


def _outside_loops(items: Iterator[Any]) -> Iterator[Any]:
    here = current().statements
    for item in items:
        if current().statements is not here:
            raise error(_RUN_TIME_LIST)
        yield item


def _any_value(items: Iterable[Any]) -> bool:
    return any(isinstance(x, Value) for x in items)


def _sum(items: Any, start: Any = None) -> Any:
    terms = [collectives.reduce(items)] if inspect.isgenerator(items) else list(_listed(items))
    if _any_value([start, *terms]):
        return collectives.reduce(terms if start is None else [start, *terms])
    return sum(terms, 0 if start is None else start)


def _extreme(builtin: Callable[..., Any], combine: str, *arguments: Any, **options: Any) -> Any:
    items = arguments[0] if len(arguments) == 1 else arguments
    is_reduction = inspect.isgenerator(items) and not options
    items = [collectives.reduce(items, combine)] if is_reduction else list(_listed(items))
    if not _any_value(items):
        return builtin(items, **options)
    if "key" in options:
        raise error(f"{builtin.__name__} takes no key for run-time values; compare the keys with `if`")
    return functools.reduce(functools.partial(values.apply, combine), items)


def _cast(builtin: type, dtype: Any) -> Any:
    return lambda x, *more: values.convert(x, dtype) if isinstance(x, Value) else builtin(x, *more)


def _print(*items: Any, **options: Any) -> None:
    """Run-time values are printed by the simulator alone."""
    if not _any_value(items):
        print(*items, **options)
    elif "fail" in current().target.features:
        parts = tuple(None if isinstance(x, Value) else str(x) for x in items)
        current().effect("show", *(x.operand for x in items if isinstance(x, Value)), parts=parts)


def _choose(condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    if (chosen := branch(condition, then, otherwise)) is Conflict:
        raise error("a choice by a run-time condition needs numbers on both sides")
    return chosen


def _and(a: Any, b: Callable[[], Any]) -> Any:
    return _choose(a, b, lambda: False) if isinstance(a, Value) else a and b()


def _or(a: Any, b: Callable[[], Any]) -> Any:
    if not isinstance(a, Value):
        return a or b()
    return _choose(a, lambda: True if a.dtype == dtypes.bool_ else a, b)


def _as_truth(items: Iterable[Any]) -> Iterator[Any]:
    return (values.convert(x, dtypes.bool_) if isinstance(x, Value) else bool(x) for x in items)


STAND_INS: dict[str, Any] = {
    "range": control.Range,
    "sum": _sum,
    "min": functools.partial(_extreme, min, "minimum"),
    "max": functools.partial(_extreme, max, "maximum"),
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
    "<and>": _and,
    "<or>": _or,
}
