"""The native thread pool. Its threads never enter Python.

A launch is announced in one word that all the workers watch, so between the kernels of a loop they meet as at
a barrier. Each thread has an even share of the blocks, cut into a few pieces, and whoever runs out takes from
the others. So a repeated launch finds its data in the same core's cache, and a worker that is asleep or
descheduled delays nobody: the caller waits for pieces, and not for threads. Workers spin briefly between
launches, then sleep on a lock. A caller that finds the pool busy runs its blocks alone.
"""

import ctypes
import os

from accy.backends.cpu import library
from accy.backends.llvm.machine import Machine

# About half a millisecond: longer than the Python between two calls of a loop, too short to cost power.
_SPINS = 2**14


class _Seat(ctypes.Structure):
    """One thread's state. What each launch changes is on other cache lines than the rest."""

    _fields_ = [
        *((name, ctypes.c_int64) for name in ("taken", "finished")),
        ("gap", ctypes.c_int64 * 14),
        *((name, ctypes.c_int64) for name in ("asleep", "number", "pool", "lock")),
        ("padding", ctypes.c_int64 * 12),
    ]


# The pool is 256 bytes of header, then the seats. The header holds: 0 whether it is busy, 8 its size, 16 a
# lock that is always held, 128 the announcement, and from 136 the job: kernel, arguments, scratch, scratch
# bytes for each thread, and blocks.
#
# The announcement is `serial << 24 | threads << 8 | pieces in a share`. A seat counts the pieces that were
# `taken` from its share, and those that its thread has `finished`, each beneath the same `serial << 24`.
# So a worker that is late can take nothing, and one that has taken a piece knows that the job is current.
_HEADER_BYTES = 256

_TEXT = """
declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32)
declare void @PyThread_release_lock(ptr)
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.umax.i64(i64, i64)
declare i64 @llvm.usub.sat.i64(i64, i64)
{declare_pause}

define void @work(ptr %pool, i64 %me, i64 %call) nounwind {{
entry:
  %serial = and i64 %call, -16777216
  %pieces = and i64 %call, 255
  %shifted = lshr i64 %call, 8
  %threads = and i64 %shifted, 65535
  %all = mul i64 %threads, %pieces
  %spent = or i64 %serial, %pieces
  %seats = getelementptr i8, ptr %pool, i64 256
  %finished.at = getelementptr [32 x i64], ptr %seats, i64 %me, i64 1
  br label %visit
visit:
  %owner = phi i64 [%me, %entry], [%following, %move]
  %taken.at = getelementptr [32 x i64], ptr %seats, i64 %owner
  br label %look
look:
  %seen = load atomic i64, ptr %taken.at monotonic, align 8
  %some = icmp ult i64 %seen, %spent
  br i1 %some, label %claim, label %move
claim:
  %taken = call i64 @llvm.umax.i64(i64 %seen, i64 %serial)
  %taken.next = add i64 %taken, 1
  %claiming = cmpxchg ptr %taken.at, i64 %seen, i64 %taken.next acquire monotonic
  %won = extractvalue {{i64, i1}} %claiming, 1
  br i1 %won, label %cut, label %look
cut:
  %job.at = getelementptr i8, ptr %pool, i64 136
  %job = load {{ptr, ptr, ptr, i64, i64}}, ptr %job.at
  %blocks = extractvalue {{ptr, ptr, ptr, i64, i64}} %job, 4
  %share = mul i64 %owner, %pieces
  %within = and i64 %taken, 255
  %piece = add i64 %share, %within
  %first.scaled = mul i64 %piece, %blocks
  %stop.scaled = add i64 %first.scaled, %blocks
  %first = udiv i64 %first.scaled, %all
  %stop = udiv i64 %stop.scaled, %all
  %empty = icmp eq i64 %first, %stop
  br i1 %empty, label %report, label %run
run:
  %kernel = extractvalue {{ptr, ptr, ptr, i64, i64}} %job, 0
  %arguments = extractvalue {{ptr, ptr, ptr, i64, i64}} %job, 1
  %scratch = extractvalue {{ptr, ptr, ptr, i64, i64}} %job, 2
  %bytes = extractvalue {{ptr, ptr, ptr, i64, i64}} %job, 3
  %offset = mul i64 %me, %bytes
  %mine = getelementptr i8, ptr %scratch, i64 %offset
  call void %kernel(ptr %arguments, i64 %first, i64 %stop, ptr %mine)
  br label %report
report:
  %earlier = load atomic i64, ptr %finished.at monotonic, align 8
  %finished = call i64 @llvm.umax.i64(i64 %earlier, i64 %serial)
  %finished.next = add i64 %finished, 1
  store atomic i64 %finished.next, ptr %finished.at release, align 8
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
  %asleep.at = getelementptr i64, ptr %seat, i64 16
  %me.at = getelementptr i64, ptr %seat, i64 17
  %fields = load {{i64, ptr, ptr}}, ptr %me.at
  %me = extractvalue {{i64, ptr, ptr}} %fields, 0
  %pool = extractvalue {{i64, ptr, ptr}} %fields, 1
  %lock = extractvalue {{i64, ptr, ptr}} %fields, 2
  %call.at = getelementptr i8, ptr %pool, i64 128
  br label %sleep
spin:
  %spins = phi i64 [0, %sleep], [0, %run], [%more, %wait]
  %served = phi i64 [0, %sleep], [%call, %run], [%served, %wait]
  %call = load atomic i64, ptr %call.at acquire, align 8
  %shifted = lshr i64 %call, 8
  %threads = and i64 %shifted, 65535
  %invited = icmp ult i64 %me, %threads
  %new = icmp ne i64 %call, %served
  %wanted = and i1 %invited, %new
  br i1 %wanted, label %run, label %wait
run:
  call void @work(ptr %pool, i64 %me, i64 %call)
  br label %spin
wait:
  {pause}
  %more = add i64 %spins, 1
  %patient = icmp ult i64 %more, {spins}
  br i1 %patient, label %spin, label %tired
tired:
  store atomic i64 1, ptr %asleep.at monotonic, align 8
  br label %sleep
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
  %others = sub i64 %blocks, 1
  %fewer = udiv i64 %others, %threads
  %largest = add i64 %fewer, 1
  %pieces = call i64 @llvm.smin.i64(i64 %largest, i64 16)
  %all = mul i64 %threads, %pieces
  %call.at = getelementptr i8, ptr %pool, i64 128
  %last = load atomic i64, ptr %call.at monotonic, align 8
  %full = or i64 %last, 16777215
  %serial = add i64 %full, 1
  %shifted = shl i64 %threads, 8
  %shape = or i64 %shifted, %pieces
  %call = or i64 %serial, %shape
  %job.0 = insertvalue {{ptr, ptr, ptr, i64, i64}} poison, ptr %kernel, 0
  %job.1 = insertvalue {{ptr, ptr, ptr, i64, i64}} %job.0, ptr %arguments, 1
  %job.2 = insertvalue {{ptr, ptr, ptr, i64, i64}} %job.1, ptr %scratch, 2
  %job.3 = insertvalue {{ptr, ptr, ptr, i64, i64}} %job.2, i64 %bytes, 3
  %job = insertvalue {{ptr, ptr, ptr, i64, i64}} %job.3, i64 %blocks, 4
  %job.at = getelementptr i8, ptr %pool, i64 136
  store {{ptr, ptr, ptr, i64, i64}} %job, ptr %job.at
  store atomic i64 %call, ptr %call.at release, align 8
  %seats = getelementptr i8, ptr %pool, i64 256
  br label %invite
invite:
  %guest = phi i64 [1, %post], [%guest.next, %awake]
  %asleep.at = getelementptr [32 x i64], ptr %seats, i64 %guest, i64 16
  %asleep = load atomic i64, ptr %asleep.at monotonic, align 8
  %sleeps = icmp ne i64 %asleep, 0
  br i1 %sleeps, label %wake, label %awake
wake:
  store atomic i64 0, ptr %asleep.at monotonic, align 8
  %lock.at = getelementptr i64, ptr %asleep.at, i64 3
  %lock = load ptr, ptr %lock.at
  call void @PyThread_release_lock(ptr %lock)
  br label %awake
awake:
  %guest.next = add i64 %guest, 1
  %all.invited = icmp eq i64 %guest.next, %threads
  br i1 %all.invited, label %share, label %invite
share:
  call void @work(ptr %pool, i64 0, i64 %call)
  br label %poll
poll:
  %polls = phi i64 [0, %share], [%polls.next, %wait], [%polls, %nap]
  br label %count
count:
  %seat = phi i64 [0, %poll], [%seat.next, %count]
  %sum = phi i64 [0, %poll], [%sum.next, %count]
  %finished.at = getelementptr [32 x i64], ptr %seats, i64 %seat, i64 1
  %finished = load atomic i64, ptr %finished.at acquire, align 8
  %now = call i64 @llvm.usub.sat.i64(i64 %finished, i64 %serial)
  %sum.next = add i64 %sum, %now
  %seat.next = add i64 %seat, 1
  %all.counted = icmp eq i64 %seat.next, %threads
  br i1 %all.counted, label %counted, label %count
counted:
  %complete = icmp eq i64 %sum.next, %all
  br i1 %complete, label %leave, label %wait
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
        text = _TEXT.format(
            declare_pause=f"declare {pause}", pause=f"call {pause}", spins=_SPINS, polls=4 * _SPINS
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

        ctypes.memset(self._memory, 0, len(self._memory))  # After a fork, a launch may have been under way.
        (ctypes.c_int64 * 3).from_address(self.address)[:] = [0, self.threads, held_lock()]
        seats = (_Seat * self.threads).from_address(self.address + _HEADER_BYTES)
        start = _python("PyThread_start_new_thread", ctypes.c_void_p, ctypes.c_void_p)
        for number in range(1, self.threads):  # If a thread cannot start, the others take its blocks.
            seats[number] = _Seat(asleep=1, number=number, pool=self.address, lock=held_lock())
            start(self._library["worker"], ctypes.addressof(seats[number]))
