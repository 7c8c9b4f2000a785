"""A direct launch as native code, for calls so small that the driver's Python bindings would dominate."""

import ctypes
import functools

from accy.backends.cpu import library
from accy.backends.cpu.processor import host_machine
from accy.backends.cuda.driver import checked, cuda
from accy.backends.llvm.code import I32, I64, POINTER, Code, Value, constant

_ENTRY_POINTS = (b"cuCtxPushCurrent", b"cuLaunchKernelEx", b"cuCtxPopCurrent")


@functools.cache
def launcher() -> int:
    """The address of `int64 launch(int64 *words)`, which gives the driver's status.

    The first word is the address of a `table`. The others are the call's own addresses.
    """
    code, words = Code(), Value(POINTER, "%words")
    table = code.load(POINTER, words)
    push, launch, pop, context, config, function, count = (
        code.load(POINTER, code.offset(table, "i64", n)) for n in range(7)
    )
    count = code.cast("ptrtoint", count, "i64")
    pointers = code.effect(POINTER, f"alloca ptr, {count}")

    def point(at: Value) -> None:
        pair = code.offset(code.offset(table, "i64", 7), "[2 x i64]", at)
        number = code.load(I64, code.offset(pair, "i64", 1))
        word = code.select(code.binary("icmp eq", number, 0), pair, code.offset(words, "i64", number))
        code.store(word, code.offset(pointers, "ptr", at))

    code.count(constant(I64, 0), count, point)
    code.effect(I32, f"call i32 {push.name}({context})")
    status = code.effect(I32, f"call i32 {launch.name}({config}, {function}, {pointers}, ptr null)")
    code.effect(I32, f"call i32 {pop.name}({code.variable(POINTER)})")
    code.line(f"ret {code.resize(status, 'i64')}")
    loaded = library.load(host_machine(), code.function("define i64 @launch(ptr %words) nounwind"), "launch")
    library.keep_forever(loaded)
    return loaded["launch"]


def table(
    context: int, config: int, function: int, parameters: list[tuple[int, int]]
) -> ctypes.Array[ctypes.c_uint64]:
    """A parameter is its own word and 0, or else anything and the number of the call's word that it takes."""
    words = [
        *_entry_points(),
        context,
        config,
        function,
        len(parameters),
        *(n for pair in parameters for n in pair),
    ]
    return (ctypes.c_uint64 * len(words))(*words)


@functools.cache
def _entry_points() -> list[int]:
    return [int(checked(cuda.cuGetProcAddress(name, 12080, 0))[0]) for name in _ENTRY_POINTS]
