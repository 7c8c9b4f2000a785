"""Lets Ctrl-C end a native loop, which Python's own handler would have to wait for.

A handler of ours goes in front of Python's and sets a word, which the loops of a watched call poll.
"""

import ctypes
import functools
import signal
import threading

from accy.backends.cpu import library
from accy.backends.cpu.processor import host_machine

_TEXT = """
@pressed = global i64 0
@never = global i64 0
@previous = global ptr null

define void @handler(i32 %signal) nounwind {
  store volatile i64 1, ptr @pressed
  %previous = load ptr, ptr @previous
  call void %previous(i32 %signal)
  ret void
}
"""

_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


@functools.cache
def words() -> library.Library:
    """The addresses of the word that Ctrl-C sets, "pressed", and of one that stays 0, "never"."""
    loaded = library.load(host_machine(), _TEXT, "pressed", "never", "previous", "handler")
    library.keep_forever(loaded)
    return loaded


def watch() -> ctypes.c_int64 | None:
    """Clears and gives the word that Ctrl-C sets, if Ctrl-C would raise KeyboardInterrupt in this thread."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return None
    addresses, installed = words(), _get_handler(signal.SIGINT)
    if installed != addresses["handler"]:
        if installed in (None, signal.SIG_IGN):  # Native code has put something else in Python's place.
            return None
        ctypes.c_void_p.from_address(addresses["previous"]).value = installed
        _set_handler(signal.SIGINT, addresses["handler"])
    pressed = ctypes.c_int64.from_address(addresses["pressed"])
    pressed.value = 0
    return pressed
