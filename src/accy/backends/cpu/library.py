"""Loads LLVM modules into this process as native code."""

import ctypes
import functools
import itertools
import weakref

import llvmlite.binding as llvm

from accy.backends.llvm.machine import Machine

_numbers = itertools.count()
_loaded: weakref.WeakValueDictionary[tuple[Machine, str], llvm.ResourceTracker] = (
    weakref.WeakValueDictionary()
)


@functools.cache
def _linker() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()


def load(machine: Machine, text: str, *names: str, optimize: bool = True) -> llvm.ResourceTracker:
    """A mapping from `names` to addresses, which are good while it lives. Equal modules are loaded once."""
    library = _loaded.get((machine, text))
    if library is None:
        builder = (
            llvm.JITLibraryBuilder().add_object_img(machine.compile(text, optimize)).add_current_process()
        )
        for name in names:
            builder.export_symbol(name)
        library = _loaded[machine, text] = builder.link(_linker(), f"accy{next(_numbers)}")
    return library


def keep_forever(item: object) -> None:
    """For what native code may still use while the interpreter shuts down."""
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))(item)
