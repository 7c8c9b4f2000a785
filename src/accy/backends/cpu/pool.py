"""The native thread pool. Its threads never enter Python.

A launch is announced in one word that all the workers watch, so between the kernels of a loop they meet as at
a barrier. Each thread has an even share of the blocks, cut into a few pieces, and whoever runs out takes from
the others. So a repeated launch finds its data in the same core's cache, and a worker that is asleep or
descheduled delays nobody: the caller waits for pieces, and not for threads. Workers spin while launches keep
coming, then sleep on a lock. A caller that finds the pool busy runs its blocks alone.

The announcement is `serial | threads << 8 | pieces in a share`, where the serial counts launches from bit 24
up. A seat counts the pieces that were `taken` from its share, and those that its thread has `finished`, each
beneath the same serial. So a worker that is late can take nothing, and one that has taken a piece knows that
the job is current.
"""

import ctypes
import os
import struct

from accy.backends.cpu import library
from accy.backends.llvm.code import I1, I32, I64, POINTER, VOID, Code, Type, Value, constant, joined
from accy.backends.llvm.machine import Machine

# About half a millisecond: longer than the Python between two calls of a loop, too short to cost power.
_SPINS = 2**14
# A caller that has waited this long for the last pieces naps between looks, in case a worker needs its core.
_POLLS, _NAP_MICROSECONDS = 4 * _SPINS, 20
# Each piece costs an atomic, and a finer cut would even out little more.
_MOST_PIECES = 16
# Waking a thread is a system call of up to tens of microseconds, so each wakes only a few, which wake others.
_WAKES = 4
# A core copies this much in a few microseconds, which outweighs handing it over.
_COPIED_BYTES = 2**17

_SERIAL = 1 << 24
_LINE = 128
"""Processors fetch cache lines in pairs."""


def _words(*lines: str) -> list[tuple[str, type]]:
    """Fields of 64 bits. Those of one string share a cache line, which nothing else disturbs."""
    fields: list[tuple[str, type]] = []
    for names in map(str.split, lines):
        fields += [
            *((name, ctypes.c_int64) for name in names),
            ("", ctypes.c_char * (_LINE - 8 * len(names))),
        ]
    return fields


class _Header(ctypes.Structure):
    """The start of the pool. The lock is always `held`, so to wait for it is to nap."""

    _fields_ = _words("busy size held", "announcement kernel arguments blocks scratch scratch_bytes")


class _Seat(ctypes.Structure):
    """One thread's state. The seats follow the header, the caller's first."""

    _fields_ = _words("taken finished", "asleep number pool lock")


_JOB = {"kernel": POINTER, "arguments": POINTER, "blocks": I64, "scratch": POINTER, "scratch_bytes": I64}
_ZERO, _ONE = constant(I64, 0), constant(I64, 1)


class _PoolCode(Code):
    """One of the pool's functions. Each has a value called `%pool`."""

    pool = Value(POINTER, "%pool")

    def __init__(self, triple: str) -> None:
        super().__init__()
        self.triple = triple

    def header(self, name: str) -> Value:
        return self.offset(self.pool, "i8", getattr(_Header, name).offset)

    def seat(self, number: Value, name: str) -> Value:
        first = self.offset(self.pool, "i8", ctypes.sizeof(_Header) + getattr(_Seat, name).offset)
        return self.offset(first, f"[{ctypes.sizeof(_Seat)} x i8]", number)

    def read(self, place: Value, ordering: str = "monotonic") -> Value:
        return self.effect(I64, f"load atomic i64, {place} {ordering}, align 8")

    def write(self, value: Value, place: Value, ordering: str = "monotonic") -> None:
        self.line(f"store atomic {value}, {place} {ordering}, align 8")

    def counter(self) -> Value:
        self.store(_ZERO, place := self.variable(I64))
        return place

    def add_to(self, place: Value, amount: Value) -> None:
        self.store(self.binary("add", self.load(I64, place), amount), place)

    def pause(self) -> None:
        """Some tens of nanoseconds. Arm's own `yield` takes no time, and its instruction barrier does."""
        if self.triple.startswith("x86_64"):
            self.call("llvm.x86.sse2.pause", VOID, pure=False)
        elif self.triple.startswith(("aarch64", "arm64")):
            self.call("llvm.aarch64.isb", VOID, constant(I32, 15), pure=False)

    def acquire(self, place: Value, microseconds: int = -1) -> None:
        lock, timeout = self.load(POINTER, place), constant(I64, microseconds)
        self.call("PyThread_acquire_lock_timed", I32, lock, timeout, constant(I32, 0), pure=False)

    def threads_of(self, announcement: Value) -> Value:
        return self.binary("lshr", self.binary("and", announcement, _SERIAL - 1), 8)

    def join_in(self, me: Value, announcement: Value) -> None:
        self.line(f"call void @work({self.pool}, {me}, {announcement})")


def _work(code: _PoolCode) -> str:
    """Wakes this thread's sleepers, and runs all the pieces that it can take: its own share first."""
    op, me, announcement = code.binary, Value(I64, "%me"), Value(I64, "%announcement")
    serial, pieces = op("and", announcement, -_SERIAL), op("and", announcement, 255)
    threads = code.threads_of(announcement)

    def wake(other: Value) -> None:
        """One that is just falling asleep misses this launch, and is woken for the next."""

        def release() -> None:
            code.write(_ZERO, code.seat(other, "asleep"))
            code.call("PyThread_release_lock", VOID, code.load(POINTER, code.seat(other, "lock")), pure=False)

        code.branch(op("icmp ne", code.read(code.seat(other, "asleep")), 0), release)

    def one_more(count: Value) -> Value:
        return op("add", code.intrinsic("umax", count, serial), 1)

    def run(piece: Value) -> None:
        kernel, arguments, blocks, scratch, each = (code.load(t, code.header(x)) for x, t in _JOB.items())
        first, stop = (
            op("udiv", op("mul", op("add", piece, n), blocks), op("mul", threads, pieces)) for n in (0, 1)
        )
        own = code.offset(scratch, "i8", op("mul", me, each))
        call = f"call void {kernel.name}({arguments}, {first}, {stop}, {own})"
        code.branch(op("icmp ne", first, stop), lambda: code.line(call))
        code.write(one_more(code.read(code.seat(me, "finished"))), code.seat(me, "finished"), "release")

    def visit(distance: Value) -> None:
        onward = op("add", me, distance)
        owner, seen = code.intrinsic("umin", onward, op("sub", onward, threads)), code.variable(I64)

        def any_left() -> Value:
            code.store(code.read(code.seat(owner, "taken")), seen)
            return op("icmp ult", code.load(I64, seen), op("or", serial, pieces))

        def take() -> None:
            old = code.load(I64, seen)
            swap = f"cmpxchg {code.seat(owner, 'taken')}, {old}, {one_more(old)} acquire monotonic"
            won = code.effect(I1, f"extractvalue {code.effect(Type('{i64, i1}'), swap)}, 1")
            within = op("sub", op("and", one_more(old), 255), 1)
            code.branch(won, lambda: run(op("add", op("mul", owner, pieces), within)))

        code.repeat(any_left, take)

    sleepers = op("add", op("mul", me, _WAKES), 1)
    code.count(sleepers, code.intrinsic("smin", op("add", sleepers, _WAKES), threads), wake)
    code.count(_ZERO, threads, visit, surely=True)
    code.line("ret void")
    return code.function(f"define internal void @work({code.pool}, {me}, {announcement}) nounwind")


def _worker(code: _PoolCode) -> str:
    """Any launch renews its patience, even one of too few blocks to need it: the next may have more."""
    op, seat = code.binary, Value(POINTER, "%seat")
    code.line(f"%pool = load ptr, {code.offset(seat, 'i8', _Seat.pool.offset)}")
    me = code.load(I64, code.offset(seat, "i8", _Seat.number.offset))

    def until_tired() -> None:
        code.acquire(code.seat(me, "lock"))
        spins, last = code.counter(), code.counter()

        def watch() -> None:
            announcement = code.read(code.header("announcement"), "acquire")

            def answer() -> None:
                code.store(announcement, last)
                code.store(_ZERO, spins)
                code.branch(
                    op("icmp ult", me, code.threads_of(announcement)), lambda: code.join_in(me, announcement)
                )

            code.add_to(spins, _ONE)
            code.branch(op("icmp ne", announcement, code.load(I64, last)), answer, code.pause)

        code.repeat(lambda: op("icmp ult", code.load(I64, spins), _SPINS), watch)
        code.write(_ONE, code.seat(me, "asleep"))

    code.repeat(lambda: constant(I1, "true"), until_tired)
    code.line("ret void")
    return code.function(f"define void @worker({seat}) nounwind")


def _launch(code: _PoolCode) -> str:
    op, job = code.binary, {name: Value(type_, f"%{name}") for name, type_ in _JOB.items()}
    blocks, whole = job["blocks"], "call void %kernel(ptr %arguments, i64 0, i64 %blocks, ptr %scratch)"
    threads = code.intrinsic("smin", code.load(I64, code.header("size")), blocks)

    def together() -> None:
        largest_share = op("add", op("udiv", op("sub", blocks, 1), threads), 1)
        pieces = code.intrinsic("smin", largest_share, constant(I64, _MOST_PIECES))
        serial = op("add", op("or", code.read(code.header("announcement")), _SERIAL - 1), 1)
        announcement = op("or", serial, op("or", op("shl", threads, 8), pieces))
        for name, x in job.items():
            code.store(x, code.header(name))
        code.write(announcement, code.header("announcement"), "release")
        code.join_in(_ZERO, announcement)
        polls = code.counter()

        def unfinished() -> Value:
            total = code.counter()

            def count(seat: Value) -> None:
                finished = code.read(code.seat(seat, "finished"), "acquire")
                code.add_to(total, code.intrinsic("usub.sat", finished, serial))

            code.count(_ZERO, threads, count, surely=True)
            return op("icmp ne", code.load(I64, total), op("mul", threads, pieces))

        def wait() -> None:
            code.add_to(polls, _ONE)
            is_patient = op("icmp ult", code.load(I64, polls), _POLLS)
            code.branch(is_patient, code.pause, lambda: code.acquire(code.header("held"), _NAP_MICROSECONDS))

        code.repeat(unfinished, wait)
        code.write(_ZERO, code.header("busy"), "release")

    def alone() -> None:
        code.branch(op("icmp sgt", blocks, 0), lambda: code.line(whole))

    def if_free() -> None:
        was_busy = code.effect(I64, f"atomicrmw xchg {code.header('busy')}, i64 1 acquire")
        code.branch(op("icmp eq", was_busy, 0), together, alone)

    code.branch(op("icmp sgt", threads, 1), if_free, alone)
    code.line("ret void")
    return code.function(f"define void @launch({code.pool}, {', '.join(map(str, job.values()))}) nounwind")


def _copy(code: Code) -> str:
    """A kernel whose arguments are the addresses to and from which it copies, and the number of bytes."""
    words = [code.offset(Value(POINTER, "%arguments"), "i64", n) for n in range(3)]
    start, stop = (code.binary("mul", Value(I64, name), _COPIED_BYTES) for name in ("%first", "%stop"))
    size = code.binary("sub", code.intrinsic("smin", stop, code.load(I64, words[2])), start)
    to, source = (code.offset(code.load(POINTER, word), "i8", start) for word in words[:2])
    code.call("memcpy", POINTER, to, source, size, pure=False)
    code.line("ret void")
    return code.function("define void @copy(ptr %arguments, i64 %first, i64 %stop, ptr %scratch) nounwind")


def module(triple: str) -> str:
    return joined(write(_PoolCode(triple)) for write in (_work, _worker, _launch, _copy))


def _python(name: str, *argument_types: type) -> "ctypes._CFunctionType":
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, *argument_types)((name, ctypes.pythonapi))


def _held_lock() -> int:
    lock = _python("PyThread_allocate_lock")()
    _python("PyThread_acquire_lock", ctypes.c_void_p, ctypes.c_int)(lock, 1)
    return lock


class Pool:
    """`launch(address, kernel, arguments, blocks, scratch, scratch bytes)` is the native entry point."""

    def __init__(self, machine: Machine, threads: int) -> None:
        self.threads = threads
        self._library = library.load(machine, module(machine.triple), "launch", "worker", "copy")
        self._memory = ctypes.create_string_buffer(
            _LINE + ctypes.sizeof(_Header) + ctypes.sizeof(_Seat * threads)
        )
        self.address = -(-ctypes.addressof(self._memory) // _LINE) * _LINE
        self.launch: int = self._library["launch"]
        self._launch = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 6)(self.launch)
        library.keep_forever(self)
        self._start()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start)

    def copy(self, to: int, source: int, size: int) -> None:
        arguments = struct.pack("3Q", to, source, size)
        self._launch(self.address, self._library["copy"], arguments, -(-size // _COPIED_BYTES), 0, 0)

    def _start(self) -> None:
        ctypes.memset(self._memory, 0, len(self._memory))  # After a fork, a launch may have been under way.
        header = _Header.from_address(self.address)
        header.size, header.held = self.threads, _held_lock()
        seats = (_Seat * self.threads).from_address(self.address + ctypes.sizeof(_Header))
        start = _python("PyThread_start_new_thread", ctypes.c_void_p, ctypes.c_void_p)
        for number in range(1, self.threads):  # If a thread cannot start, the others take its blocks.
            seats[number] = _Seat(asleep=1, number=number, pool=self.address, lock=_held_lock())
            start(self._library["worker"], ctypes.addressof(seats[number]))
