"""Intel's matrix registers. Of the eight, four hold a tile of sums, and two each of its factors."""

import contextlib
import ctypes
import itertools
import sys
from collections.abc import Iterator

from accy.backends.llvm.code import I64, POINTER, VOID, Code, Type, Value, constant

_SIDE = 16
"""A register is a square of so many words."""

_LEFT, _RIGHT = 4, 6

# Palette 1, then for each register its bytes in a row, and then its rows.
_SHAPES = bytes([1, *[0] * 15, *[4 * _SIDE, 0] * 8, *[0] * 16, *[_SIDE] * 8, *[0] * 8])

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


def ask_permission() -> bool:
    """Linux saves these registers only for a process that has asked."""
    return (
        sys.platform == "linux"
        and ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA) == 0
    )


def _run(code: Code, name: str, *operands: int | Value) -> None:
    numbered = (constant(Type("i8"), x) if isinstance(x, int) else x for x in operands)
    code.call(f"llvm.x86.{name}", VOID, *numbered, pure=False)


@contextlib.contextmanager
def configured(code: Code) -> Iterator[None]:
    shapes = ", ".join(f"i8 {n}" for n in _SHAPES)
    code.declarations[f"@shapes = private constant [64 x i8] [{shapes}]"] = None
    _run(code, "ldtilecfg", Value(POINTER, "@shapes"))
    yield
    _run(code, "tilerelease")


def _move(code: Code, name: str, register: int, corner: Value, pitch: int, down: int, across: int) -> None:
    start = code.offset(corner, "i32", (down * pitch + across) * _SIDE)
    _run(code, name, register, start, constant(I64, 4 * pitch))


def move_sums(code: Code, move: str, corner: Value, pitch: int) -> None:
    for register, place in enumerate(itertools.product(range(2), repeat=2)):
        if move == "clear":
            _run(code, "tilezero", register)
        else:
            _move(code, "tileloadd64" if move == "load" else "tilestored64", register, corner, pitch, *place)


def add_product(code: Code, left: Value, right: Value, pitches: tuple[int, int]) -> None:
    """Each register is loaded just before its first use. The right factor streams past the nearest cache."""
    for register, (i, j) in enumerate(itertools.product(range(2), repeat=2)):
        if j == 0:
            _move(code, "tileloadd64", _LEFT + i, left, pitches[0], i, 0)
        if i == 0:
            _move(code, "tileloaddt164", _RIGHT + j, right, pitches[1], 0, j)
        _run(code, "tdpbf16ps", register, _LEFT + i, _RIGHT + j)
