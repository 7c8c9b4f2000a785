"""Which line of the user's code an operation came from."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType
from typing import NamedTuple

_OURS = (os.path.dirname(os.path.dirname(__file__)) + os.sep, functools.__file__, contextlib.__file__)


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


CALLER = Location("the caller", 0)
"""Stands for whichever line is running when an error is raised, in code that many lines share."""

inherited: ContextVar[Location | None] = ContextVar("inherited_location", default=None)
"""Set while one operation is rewritten into others, which then keep its line."""


@contextlib.contextmanager
def inheriting(location: Location | None) -> Iterator[None]:
    token = inherited.set(location)
    try:
        yield
    finally:
        inherited.reset(token)


def here() -> Location:
    """The inherited location, or else the user's line."""
    return inherited.get() or users_line()


def users_line() -> Location:
    """The innermost line on the stack that is outside accy."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno)
