"""The processes of an MPI job, and the messages among them. Without MPI this process is a world of one.

Every exchange updates one array in place. A rank that raises aborts the job, and one that ends tells the
others how many exchanges it took part in, so that none waits for it for ever.
"""

import atexit
import functools
import os
import sys
import threading
import traceback
from typing import Any, NoReturn

import numpy as np

from accy.base.errors import DeviceError

TRANSPOSES = {"sum": "sum", "gather": "scatter", "broadcast": "collect", "shift": "shift back"}
TRANSPOSES |= {back: kind for kind, back in TRANSPOSES.items()}
"""The kinds of exchange. All are linear, and each has another as its transpose."""

_DATA, _DESCRIPTION = 0, 1
"""The tags of messages between two ranks."""

# Where launchers put a process's number on its host and how many share that: MPICH's, Open MPI's and Slurm's.
_LAUNCHERS = (
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
)


def on_this_host() -> tuple[int, int]:
    """This process's number among the job's on its host, and how many those are. It needs no MPI."""
    for rank, count in _LAUNCHERS:
        if rank in os.environ and count in os.environ:  # Slurm's count is like "4(x2),3".
            return int(os.environ[rank]), int(os.environ[count].partition("(")[0].partition(",")[0])
    return 0, 1


class World:
    """A world of one. The methods of a larger one say what each exchange means."""

    rank, size = 0, 1


class _Job(World):
    def __init__(self, mpi: Any) -> None:
        self.mpi, self.ranks, self.farewells = mpi, mpi.COMM_WORLD.Dup(), mpi.COMM_WORLD.Dup()
        self.rank, self.size = self.ranks.rank, self.ranks.size
        self.exchanges = 0
        self.counts = np.zeros(self.size, np.int64)
        self.endings = [self.farewells.Irecv(self.counts[r : r + 1], r) for r in range(self.size)]
        self.ended: list[int] = []
        self.lock, self.process = threading.Lock(), os.getpid()
        report = sys.excepthook

        def excepthook(*error: Any) -> None:
            report(*error)
            self.abort()

        sys.excepthook = excepthook
        atexit.register(self.end)

    def abort(self) -> NoReturn:
        sys.stdout.flush()
        print(
            f"accy: rank {self.rank} of {self.size} has failed, which ends the job",
            file=sys.stderr,
            flush=True,
        )
        self.ranks.Abort(1)
        os._exit(1)

    def end(self) -> None:
        if os.getpid() == self.process and not self.mpi.Is_finalized():
            count = np.array([self.exchanges], np.int64)
            sent = [self.farewells.Isend(count, r) for r in range(self.size)]
            self.mpi.Request.Waitall(sent + self.endings)

    def wait(self, request: Any) -> None:
        while not any(self.counts[r] < self.exchanges for r in self.ended):
            if not (which := self.mpi.Request.Waitany([request, *self.endings])):
                return
            self.ended.append(which - 1)
        raise DeviceError(f"rank {self.ended[-1]} has ended while rank {self.rank} waits for it")

    def exchange(self, x: np.ndarray, kind: str, peer: int | None) -> None:
        """An exception could not pass through compiled code, and would leave the other ranks waiting."""
        try:
            with self.lock:
                self.exchanges += 1
                self.agree(_description(kind, peer, x.size, x.dtype))
                getattr(self, kind.replace(" ", "_"))(*[x] if peer is None else [x, peer])
        except BaseException:
            traceback.print_exc()
            self.abort()

    def agree(self, own: bytes) -> None:
        """MPI would mix unlike arrays, or wait for ever. If any two ranks differ, so do two neighbours."""
        before, theirs = (self.rank - 1) % self.size, bytearray(len(own))
        sent = self.ranks.Isend(own, (self.rank + 1) % self.size, _DESCRIPTION)
        self.wait(self.ranks.Irecv(theirs, before, _DESCRIPTION))
        self.wait(sent)
        if theirs != own:
            raise DeviceError(
                f"every rank must make the same calls, but rank {self.rank} has a {own.decode().rstrip()} "
                f"where rank {before} has a {theirs.decode().rstrip()}"
            )

    def sum(self, x: np.ndarray) -> None:
        """Every rank gets the sum."""
        self.wait(self.ranks.Iallreduce(self.mpi.IN_PLACE, x))

    def gather(self, x: np.ndarray) -> None:
        """Every rank gets row r from rank r."""
        self.wait(self.ranks.Iallgather(self.mpi.IN_PLACE, _bytes(x)))

    def scatter(self, x: np.ndarray) -> None:
        """Rank r gets the sum of row r, and zeros in its other rows."""
        own = np.empty(x.shape[1:], x.dtype)
        self.wait(self.ranks.Ireduce_scatter_block(x, own))
        x[...], x[self.rank] = 0, own

    def broadcast(self, x: np.ndarray, peer: int) -> None:
        """Every rank gets the array of rank `peer`."""
        self.wait(self.ranks.Ibcast(_bytes(x), peer))

    def collect(self, x: np.ndarray, peer: int) -> None:
        """Rank `peer` gets the sum, and the others zeros."""
        total = np.zeros_like(x)
        self.wait(self.ranks.Ireduce(x, total, root=peer))
        x[...] = total

    def shift(self, x: np.ndarray, peer: int) -> None:
        """Each rank sends its array `peer` ranks on, round a ring."""
        outgoing = _bytes(x).copy()
        sent = self.ranks.Isend(outgoing, (self.rank + peer) % self.size, _DATA)
        self.wait(self.ranks.Irecv(_bytes(x), (self.rank - peer) % self.size, _DATA))
        self.wait(sent)

    def shift_back(self, x: np.ndarray, peer: int) -> None:
        self.shift(x, -peer)


@functools.lru_cache(1024)
def _description(kind: str, peer: int | None, count: int, dtype: np.dtype) -> bytes:
    """All have one length."""
    return f"{kind}{'' if peer is None else f'({peer})'} of {count} {dtype}".ljust(64).encode()


def _bytes(x: np.ndarray) -> np.ndarray:
    return x.reshape(-1).view(np.uint8)


@functools.cache
def world() -> World:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # The second is for a missing MPI library.
        launched = int(os.environ.get("PMI_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE") or 1)
        if max(launched, on_this_host()[1]) > 1:
            raise DeviceError(
                f"a job of several ranks needs MPI: pip install 'accy[mpi]' ({error})"
            ) from None
        return World()
    return _Job(MPI) if MPI.COMM_WORLD.size > 1 else World()


def exchange(x: np.ndarray, kind: str, peer: int | None) -> None:
    """Only a world of several ranks has exchanges."""
    job = world()
    assert isinstance(job, _Job)
    job.exchange(x, kind, peer)
