"""Launches as native code, for calls so small that the driver's Python bindings would dominate.

Each is an `int64 launch(int64 *words)` that gives the driver's status. The first word is the address of a
table, and the others are the call's own addresses.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence

from accy.backends.cpu import library
from accy.backends.cpu.processor import host_machine
from accy.backends.cuda.driver import checked, cuda
from accy.backends.llvm.code import I32, I64, POINTER, Code, Value, constant

_Launch = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)
_WORD = 8


def _within_context(body: Callable[[Code, Value, Value], Value]) -> int:
    """The address of a launch. `body` is given the words, and the table from after its context on."""
    code, words = Code(), Value(POINTER, "%words")
    table = code.load(POINTER, code.load(POINTER, words))
    push, pop, context = _fields(code, table, 3)
    code.effect(I32, f"call i32 {push.name}({context})")
    status = body(code, words, code.offset(table, "i64", 3))
    code.effect(I32, f"call i32 {pop.name}({code.variable(POINTER)})")
    code.line(f"ret {code.resize(status, 'i64')}")
    loaded = library.load(host_machine(), code.function("define i64 @launch(ptr %words) nounwind"), "launch")
    library.keep_forever(loaded)
    return loaded["launch"]


def _fields(code: Code, table: Value, count: int) -> list[Value]:
    return [code.load(POINTER, code.offset(table, "i64", n)) for n in range(count)]


def _table(context: int, *rest: int) -> ctypes.Array[ctypes.c_uint64]:
    """It starts with the address of its own fields, so a copy of that one word stands for it."""
    words = [0, _entry_point("cuCtxPushCurrent"), _entry_point("cuCtxPopCurrent"), context, *rest]
    table = (ctypes.c_uint64 * len(words))(*words)
    table[0] = ctypes.addressof(table) + _WORD
    return table


@functools.cache
def _entry_point(name: str) -> int:
    return int(checked(cuda.cuGetProcAddress(name.encode(), 12080, 0))[0])


def fail(status: int) -> None:
    checked((cuda.CUresult(status),))


@functools.cache
def launcher() -> int:
    """Launches the kernel that a `table` describes."""

    def body(code: Code, words: Value, table: Value) -> Value:
        launch, config, function, count = _fields(code, table, 4)
        count = code.cast("ptrtoint", count, "i64")
        pointers = code.effect(POINTER, f"alloca ptr, {count}")

        def point(at: Value) -> None:
            pair = code.offset(code.offset(table, "i64", 4), "[2 x i64]", at)
            number = code.load(I64, code.offset(pair, "i64", 1))
            word = code.select(code.binary("icmp eq", number, 0), pair, code.offset(words, "i64", number))
            code.store(word, code.offset(pointers, "ptr", at))

        code.count(constant(I64, 0), count, point)
        return code.effect(I32, f"call i32 {launch.name}({config}, {function}, {pointers}, ptr null)")

    return _within_context(body)


def table(
    context: int, config: int, function: int, parameters: list[tuple[int, int]]
) -> ctypes.Array[ctypes.c_uint64]:
    """A parameter is its own word and 0, or else anything and the number of the call's word that it takes."""
    pairs = (n for pair in parameters for n in pair)
    return _table(context, _entry_point("cuLaunchKernelEx"), config, function, len(parameters), *pairs)


@functools.cache
def replayer() -> int:
    """Launches the graph of a `Replay`."""

    def body(code: Code, words: Value, table: Value) -> Value:
        copy, launch, stream, instance, on_card, size = _fields(code, table, 6)
        given, uploaded = code.offset(words, "i64", 1), code.offset(table, "i64", 6)
        size, status = code.cast("ptrtoint", size, "i64"), code.variable(I32)
        code.store(constant(I32, 0), status)

        def upload() -> None:
            code.store(
                code.effect(I32, f"call i32 {copy.name}({on_card}, {given}, {size}, {stream})"), status
            )

        def start() -> None:
            code.call("memcpy", POINTER, uploaded, given, size, pure=False)
            code.store(code.effect(I32, f"call i32 {launch.name}({instance}, {stream})"), status)

        code.branch(
            code.binary("icmp ne", code.call("memcmp", I32, uploaded, given, size, pure=False), 0), upload
        )
        code.branch(code.binary("icmp eq", code.load(I32, status), 0), start)
        return code.load(I32, status)

    return _within_context(body)


class Replay:
    """Launches a graph, after it has put `count` addresses at `on_card` if they are not there already.

    Only one thread may use it at a time.
    """

    def __init__(self, context: int, stream: int, instance: int, on_card: int, count: int) -> None:
        functions = _entry_point("cuMemcpyHtoDAsync"), _entry_point("cuGraphLaunch")
        self.table = _table(context, *functions, stream, instance, on_card, _WORD * count, *[0] * count)
        self._launch = _Launch(replayer())

    def __call__(self, addresses: Sequence[int]) -> None:
        if status := self._launch(
            struct.pack(f"{1 + len(addresses)}Q", ctypes.addressof(self.table), *addresses)
        ):
            fail(status)
