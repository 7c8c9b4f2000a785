"""`explain` and `profile`: what the compiler makes of a function, and where its time goes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from accy.inspection.build import Build
from accy.inspection.reports import Explanation, Profile
from accy.inspection.timing import timed


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """The kernels that `jit(function)` has for these arguments, which may be `spec`s. None is run."""
    return Explanation(Build(function, args, kwargs))


def profile(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Runs `jit(function)` several times, and times each kernel. The arguments are left as they are."""
    build = Build(function, args, kwargs)
    return Profile(build, timed(build))
