"""Loads LLVM modules into this process as native code."""

import ctypes
import functools
import itertools
import weakref
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm

from accy.backends.llvm.machine import Machine

# A linker grows with every library that it has ever held, so it is replaced after this many.
_LIBRARIES_EACH = 256

_numbers = itertools.count()


class Library(dict[str, int]):
    """The addresses of some native functions, which are good for as long as this lives."""


_loaded: weakref.WeakValueDictionary[tuple[Machine, str], Library] = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The older linker maps each section by itself, and aborts if they land more than 2 GiB apart.
    return llvm.create_lljit_compiler(use_jit_link=True)


def load(machine: Machine, text: str, *names: str, optimize: bool = True) -> Library:
    """The functions `names` of a module. Equal modules are loaded once."""
    return _loaded.get((machine, text)) or _linked(machine, text, machine.compile(text, optimize), names)


def load_all(machine: Machine, texts: Collection[str], name: str, threads: int) -> dict[str, Library]:
    """Like `load` for each module, on several threads and the longest first."""
    found = {text: library for text in texts if (library := _loaded.get((machine, text)))}
    new = sorted(set(texts) - set(found), key=len, reverse=True)
    with ThreadPoolExecutor(threads) as pool:
        for text, code in zip(new, (pool.map if len(new) > 1 else map)(machine.compile, new), strict=True):
            found[text] = _linked(machine, text, code, [name])
    return found


def _linked(machine: Machine, text: str, code: bytes, names: Sequence[str]) -> Library:
    builder = llvm.JITLibraryBuilder().add_object_img(code)
    for name in names:
        builder.export_symbol(name)
    number = next(_numbers)
    linker = _linker(number // _LIBRARIES_EACH)
    tracker = builder.add_current_process().link(linker, f"accy{number}")
    library = _loaded[machine, text] = Library((name, tracker[name]) for name in names)
    weakref.finalize(library, _unload, tracker, linker).atexit = False
    return library


def _unload(code: llvm.ResourceTracker, linker: llvm.LLJIT) -> None:
    """The linker is an argument so that it outlives the code."""
    code.close()


def keep_forever(item: object) -> None:
    """For what native code may still use while the interpreter shuts down."""
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))(item)
