"""The native thread pool. Its threads never enter Python.

The caller deals each worker an even share of the blocks and takes the first itself; whoever runs out takes
from the others. So a repeated launch finds its data in the same core's cache, and a worker that is asleep
or descheduled delays nobody: the caller withdraws the offer that it has not taken up. Workers spin briefly
between launches, then sleep on a lock. A caller that finds the pool busy runs its blocks alone.
"""

import ctypes
import os

from accy.backends.cpu import library
from accy.backends.llvm.machine import Machine

_IDLE, _OFFERED, _RUNNING, _ASLEEP = range(4)

# About half a millisecond: longer than the Python between two calls of a loop, too short to cost power.
_SPINS = 2**14


class _Seat(ctypes.Structure):
    """One thread's state, on cache lines of its own."""

    _fields_ = [
        *((name, ctypes.c_int64) for name in ("state", "next", "stop", "number", "pool", "lock")),
        ("padding", ctypes.c_int64 * 10),
    ]


# The pool is 256 bytes of header, then the seats. The header holds: 0 whether it is busy, 8 its size,
# 16 a lock that is always held; and the job: 128 kernel, 136 arguments, 144 scratch, 152 scratch bytes
# for each thread, 160 threads taking part, 168 blocks to take at a time.
_HEADER_BYTES = 256

_TEXT = """
declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32)
declare void @PyThread_release_lock(ptr)
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)
{declare_pause}

define void @work(ptr %pool, i64 %me) nounwind {{
entry:
  %job.at = getelementptr i8, ptr %pool, i64 128
  %job = load {{ptr, ptr, ptr, i64, i64, i64}}, ptr %job.at
  %kernel = extractvalue {{ptr, ptr, ptr, i64, i64, i64}} %job, 0
  %arguments = extractvalue {{ptr, ptr, ptr, i64, i64, i64}} %job, 1
  %scratch = extractvalue {{ptr, ptr, ptr, i64, i64, i64}} %job, 2
  %bytes = extractvalue {{ptr, ptr, ptr, i64, i64, i64}} %job, 3
  %threads = extractvalue {{ptr, ptr, ptr, i64, i64, i64}} %job, 4
  %grain = extractvalue {{ptr, ptr, ptr, i64, i64, i64}} %job, 5
  %offset = mul i64 %me, %bytes
  %mine = getelementptr i8, ptr %scratch, i64 %offset
  %seats = getelementptr i8, ptr %pool, i64 256
  br label %visit
visit:
  %owner = phi i64 [%me, %entry], [%following, %move]
  %next.at = getelementptr [16 x i64], ptr %seats, i64 %owner, i64 1
  %stop.at = getelementptr i64, ptr %next.at, i64 1
  %stop = load i64, ptr %stop.at
  br label %look
look:
  %seen = load atomic i64, ptr %next.at monotonic, align 8
  %some = icmp slt i64 %seen, %stop
  br i1 %some, label %claim, label %move
claim:
  %first = atomicrmw add ptr %next.at, i64 %grain monotonic
  %won = icmp slt i64 %first, %stop
  br i1 %won, label %run, label %move
run:
  %end = add i64 %first, %grain
  %last = call i64 @llvm.smin.i64(i64 %end, i64 %stop)
  call void %kernel(ptr %arguments, i64 %first, i64 %last, ptr %mine)
  br label %look
move:
  %after = add i64 %owner, 1
  %wraps = icmp eq i64 %after, %threads
  %following = select i1 %wraps, i64 0, i64 %after
  %round = icmp eq i64 %following, %me
  br i1 %round, label %done, label %visit
done:
  ret void
}}

define void @worker(ptr %seat) nounwind {{
entry:
  %fields = load {{i64, i64, i64, i64, ptr, ptr}}, ptr %seat
  %me = extractvalue {{i64, i64, i64, i64, ptr, ptr}} %fields, 3
  %pool = extractvalue {{i64, i64, i64, i64, ptr, ptr}} %fields, 4
  %lock = extractvalue {{i64, i64, i64, i64, ptr, ptr}} %fields, 5
  br label %sleep
spin:
  %spins = phi i64 [0, %sleep], [0, %run], [0, %accept], [0, %tired], [%more, %wait]
  %state = load atomic i64, ptr %seat monotonic, align 8
  %offered = icmp eq i64 %state, {offered}
  br i1 %offered, label %accept, label %wait
accept:
  %accepting = cmpxchg ptr %seat, i64 {offered}, i64 {running} acquire monotonic
  %accepted = extractvalue {{i64, i1}} %accepting, 1
  br i1 %accepted, label %run, label %spin
run:
  call void @work(ptr %pool, i64 %me)
  store atomic i64 {idle}, ptr %seat release, align 8
  br label %spin
wait:
  {pause}
  %more = add i64 %spins, 1
  %patient = icmp ult i64 %more, {spins}
  br i1 %patient, label %spin, label %tired
tired:
  %dozing = cmpxchg ptr %seat, i64 {idle}, i64 {asleep} monotonic monotonic
  %dozes = extractvalue {{i64, i1}} %dozing, 1
  br i1 %dozes, label %sleep, label %spin
sleep:
  call i32 @PyThread_acquire_lock_timed(ptr %lock, i64 -1, i32 0)
  br label %spin
}}

define void @launch(ptr %pool, ptr %kernel, ptr %arguments, i64 %blocks, ptr %scratch, i64 %bytes) nounwind {{
entry:
  %size.at = getelementptr i8, ptr %pool, i64 8
  %size = load i64, ptr %size.at
  %threads = call i64 @llvm.smin.i64(i64 %size, i64 %blocks)
  %several = icmp sgt i64 %threads, 1
  br i1 %several, label %enter, label %few
few:
  %any = icmp sgt i64 %blocks, 0
  br i1 %any, label %alone, label %done
enter:
  %busy = atomicrmw xchg ptr %pool, i64 1 acquire
  %free = icmp eq i64 %busy, 0
  br i1 %free, label %post, label %alone
alone:
  call void %kernel(ptr %arguments, i64 0, i64 %blocks, ptr %scratch)
  ret void
post:
  %pieces = mul i64 %threads, 16
  %piece = udiv i64 %blocks, %pieces
  %grain = call i64 @llvm.smax.i64(i64 %piece, i64 1)
  %job.0 = insertvalue {{ptr, ptr, ptr, i64, i64, i64}} poison, ptr %kernel, 0
  %job.1 = insertvalue {{ptr, ptr, ptr, i64, i64, i64}} %job.0, ptr %arguments, 1
  %job.2 = insertvalue {{ptr, ptr, ptr, i64, i64, i64}} %job.1, ptr %scratch, 2
  %job.3 = insertvalue {{ptr, ptr, ptr, i64, i64, i64}} %job.2, i64 %bytes, 3
  %job.4 = insertvalue {{ptr, ptr, ptr, i64, i64, i64}} %job.3, i64 %threads, 4
  %job = insertvalue {{ptr, ptr, ptr, i64, i64, i64}} %job.4, i64 %grain, 5
  %job.at = getelementptr i8, ptr %pool, i64 128
  store {{ptr, ptr, ptr, i64, i64, i64}} %job, ptr %job.at
  %seats = getelementptr i8, ptr %pool, i64 256
  br label %deal
deal:
  %dealt = phi i64 [0, %post], [%dealt.next, %deal]
  %first = phi i64 [0, %post], [%stop, %deal]
  %dealt.next = add i64 %dealt, 1
  %scaled = mul i64 %dealt.next, %blocks
  %stop = udiv i64 %scaled, %threads
  %next.at = getelementptr [16 x i64], ptr %seats, i64 %dealt, i64 1
  %stop.at = getelementptr i64, ptr %next.at, i64 1
  store i64 %first, ptr %next.at
  store i64 %stop, ptr %stop.at
  %all.dealt = icmp eq i64 %dealt.next, %threads
  br i1 %all.dealt, label %offer, label %deal
offer:
  %invited = phi i64 [1, %deal], [%invited.next, %offered]
  %seat = getelementptr [16 x i64], ptr %seats, i64 %invited
  %before = atomicrmw xchg ptr %seat, i64 {offered} release
  %asleep = icmp eq i64 %before, {asleep}
  br i1 %asleep, label %wake, label %offered
wake:
  %lock.at = getelementptr i64, ptr %seat, i64 5
  %lock = load ptr, ptr %lock.at
  call void @PyThread_release_lock(ptr %lock)
  br label %offered
offered:
  %invited.next = add i64 %invited, 1
  %all.invited = icmp eq i64 %invited.next, %threads
  br i1 %all.invited, label %share, label %offer
share:
  call void @work(ptr %pool, i64 0)
  br label %join
join:
  %joined = phi i64 [1, %share], [%joined.next, %left]
  %other = getelementptr [16 x i64], ptr %seats, i64 %joined
  br label %poll
poll:
  %polls = phi i64 [0, %join], [%polls, %withdraw], [%polls.next, %wait], [%polls, %nap]
  %state = load atomic i64, ptr %other acquire, align 8
  switch i64 %state, label %left [i64 {offered}, label %withdraw i64 {running}, label %wait]
withdraw:
  cmpxchg ptr %other, i64 {offered}, i64 {idle} monotonic monotonic
  br label %poll
wait:
  {pause}
  %polls.next = add i64 %polls, 1
  %patient = icmp ult i64 %polls, {polls}
  br i1 %patient, label %poll, label %nap
nap:
  %held.at = getelementptr i8, ptr %pool, i64 16
  %held = load ptr, ptr %held.at
  call i32 @PyThread_acquire_lock_timed(ptr %held, i64 20, i32 0)
  br label %poll
left:
  %joined.next = add i64 %joined, 1
  %all.joined = icmp eq i64 %joined.next, %threads
  br i1 %all.joined, label %leave, label %join
leave:
  store atomic i64 0, ptr %pool release, align 8
  br label %done
done:
  ret void
}}
"""


def _python(name: str, *argument_types: type) -> "ctypes._CFunctionType":
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, *argument_types)((name, ctypes.pythonapi))


class Pool:
    """`launch(address, kernel, arguments, blocks, scratch, scratch bytes)` is the native entry point."""

    def __init__(self, machine: Machine, threads: int) -> None:
        is_x86 = machine.triple.startswith("x86_64")
        pause = "void @llvm.x86.sse2.pause()" if is_x86 else "void @llvm.donothing()"
        states = {"idle": _IDLE, "offered": _OFFERED, "running": _RUNNING, "asleep": _ASLEEP}
        text = _TEXT.format(
            declare_pause=f"declare {pause}", pause=f"call {pause}", spins=_SPINS, polls=4 * _SPINS, **states
        )
        self.threads = threads
        self._library = library.load(machine, text, "launch", "worker")
        self._memory = ctypes.create_string_buffer(_HEADER_BYTES + (threads + 1) * ctypes.sizeof(_Seat))
        self.launch: int = self._library["launch"]
        self.address = -(-ctypes.addressof(self._memory) // 128) * 128
        library.keep_forever(self)
        self._start()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start)

    def _start(self) -> None:
        def held_lock() -> int:
            lock = _python("PyThread_allocate_lock")()
            _python("PyThread_acquire_lock", ctypes.c_void_p, ctypes.c_int)(lock, 1)
            return lock

        (ctypes.c_int64 * 3).from_address(self.address)[:] = [0, self.threads, held_lock()]
        seats = (_Seat * self.threads).from_address(self.address + _HEADER_BYTES)
        start = _python("PyThread_start_new_thread", ctypes.c_void_p, ctypes.c_void_p)
        for number in range(1, self.threads):  # If a thread cannot start, the others take its blocks.
            seats[number] = _Seat(_ASLEEP, 0, 0, number, self.address, held_lock())
            start(self._library["worker"], ctypes.addressof(seats[number]))
