"""The time that launches take on the card, without the time that the host takes to make them."""

import ctypes

from accy.backends.cuda.driver import Context, checked, cuda

_HELD_MICROSECONDS = 300
"""The stream waits so long before each lap, in which time the host has queued all of it."""


class EventStopwatch:
    """Use it inside the context."""

    def __init__(self, context: Context) -> None:
        self._stream = context.stream
        with context:
            self._events = [checked(cuda.cuEventCreate(0)) for _ in range(2)]
        self._sleep = cuda.CUhostFn(ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p).value)

    def start(self) -> None:
        checked(cuda.cuLaunchHostFunc(self._stream, self._sleep, _HELD_MICROSECONDS))
        checked(cuda.cuEventRecord(self._events[0], self._stream))

    def stop(self) -> float:
        checked(cuda.cuEventRecord(self._events[1], self._stream))
        checked(cuda.cuEventSynchronize(self._events[1]))
        return checked(cuda.cuEventElapsedTime(*self._events)) / 1000
