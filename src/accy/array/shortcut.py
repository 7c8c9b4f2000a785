"""The native path for a repeated call on positional Arrays, where Python would cost more than the kernels.

One function, written against CPython's stable C interface, looks up the call's Context and Forms among
the known Recipes, gathers the addresses, runs the backend's NativeCall without the GIL and wraps the results.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from accy.array.context import CURRENT
from accy.array.core import Array, Form
from accy.backends.cpu import library
from accy.backends.cpu.processor import host_machine
from accy.backends.device import NativeCall, Storage
from accy.backends.llvm.code import I32, I64, POINTER, VOID, Code, Type, Value, constant

MOST_WORDS = 255
"""The words of a call are on the stack."""

_NULL = Value(POINTER, "null")
_METH_O = 8


class Recipe(NamedTuple):
    function: int
    fixed: bytes
    suppliers: tuple[Callable[[], Storage], ...]
    forms: tuple[Form, ...]
    results: tuple[int, ...]
    finish: Callable[[tuple[Array, ...]], Any]
    fail: Callable[[int], None]
    owner: object


class _State(NamedTuple):
    recipes: dict[Any, Recipe]
    context: object = CURRENT
    array: type = Array
    form: str = "_form"
    data: str = "_data"
    address: str = "address"


def recipe(
    call: NativeCall,
    arguments: int,
    closure: Sequence[Storage],
    forms: tuple[Form, ...],
    finish: Callable[..., Any],
) -> Recipe | None:
    held = (functools.partial(closure.__getitem__, position) for position in range(len(closure)))
    suppliers: tuple[Any, ...] = (*held, *call.allocators)
    if not forms or len(call.fixed) + arguments + len(suppliers) > MOST_WORDS:
        return None
    fixed = struct.pack(f"{len(call.fixed)}q", *call.fixed)
    return Recipe(call.function, fixed, suppliers, forms, call.results, finish, call.fail, call.owner)


def runner(recipes: dict[Any, Recipe]) -> Callable[[tuple[Any, ...]], Any]:
    """A function from a tuple of arguments to the result, or to None if there is no Recipe for them."""
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return new(("PyCFunction_NewEx", ctypes.pythonapi))(_method(), _State(recipes), None)


@functools.cache
def _method() -> int:
    """The address of a PyMethodDef. Like its code, it must last as long as any function made from it."""
    code = library.load(host_machine(), _Writer().module(), "shortcut")
    name = ctypes.create_string_buffer(b"shortcut")
    method = (ctypes.c_size_t * 4)(ctypes.addressof(name), code["shortcut"], _METH_O, 0)
    library.keep_forever((code, name, method))
    return ctypes.addressof(method)


class _Writer:
    """Every new reference goes straight into a tuple in `owned`, so each way out frees the same things."""

    def __init__(self) -> None:
        self.code = Code()
        self.owned: list[Value] = []
        self.arguments = Value(POINTER, "%arguments")
        self.state: Any = _State(*self.fields(Value(POINTER, "%state"), _State))

    def python(self, name: str, *arguments: Value | int, result: Type = POINTER) -> Value:
        values = (constant(I64, x) if isinstance(x, int) else x for x in arguments)
        return self.code.call(name, result, *values, pure=False)

    def fields(self, record: Value, kind: Any) -> list[Any]:
        return [self.python("PyTuple_GetItem", record, position) for position in range(len(kind._fields))]

    def length(self, items: Value) -> Value:
        return self.python("PyTuple_Size", items, result=I64)

    def each(self, items: Value, body: Callable[[Value, Value], None]) -> None:
        self.code.count(
            constant(I64, 0),
            self.length(items),
            lambda at: body(at, self.python("PyTuple_GetItem", items, at)),
        )

    def own(self, reference: Value) -> Value:
        self.owned.append(self.checked(reference))
        return reference

    def put(self, items: Value, at: Value | int, reference: Value) -> Value:
        self.python("PyTuple_SetItem", items, at, self.checked(reference), result=I32)
        return reference

    def leave(self, result: Value) -> None:
        for reference in self.owned:
            self.python("Py_DecRef", reference, result=VOID)
        self.code.finish(result)

    def leave_if(self, condition: Value, result: Callable[[], Value]) -> None:
        self.code.branch(condition, lambda: self.leave(result()))

    def checked(self, reference: Value) -> Value:
        self.leave_if(self.code.binary("icmp eq", reference, _NULL), lambda: _NULL)
        return reference

    def shared(self, reference: Value) -> Value:
        self.python("Py_IncRef", reference, result=VOID)
        return reference

    def none(self) -> Value:
        self.code.declarations["@_Py_NoneStruct = external global i8"] = None
        return self.shared(Value(POINTER, "@_Py_NoneStruct"))

    def module(self) -> str:
        recipe: Any = Recipe(*self.fields(self.own(self.shared(self.look_up())), Recipe))
        storages = self.launch(recipe)
        self.leave(self.python("PyObject_CallOneArg", recipe.finish, self.wrap(recipe, storages)))
        self.code.line("unreachable")
        return self.code.function("define ptr @shortcut(ptr %state, ptr %arguments) nounwind")

    def look_up(self) -> Value:
        code, state = self.code, self.state
        key, context = (
            self.own(self.python("PyTuple_New", code.binary("add", self.length(self.arguments), 1))),
            code.variable(POINTER),
        )
        self.python("PyContextVar_Get", state.context, _NULL, context, result=I32)
        self.put(key, 0, code.load(POINTER, context))

        def add_form(at: Value, argument: Value) -> None:
            kind = self.python("PyObject_Type", argument)
            self.python("Py_DecRef", kind, result=VOID)
            self.leave_if(code.binary("icmp ne", kind, state.array), self.none)
            self.put(key, code.binary("add", at, 1), self.python("PyObject_GetAttr", argument, state.form))

        self.each(self.arguments, add_form)
        found = self.python("PyDict_GetItem", state.recipes, key)
        self.leave_if(code.binary("icmp eq", found, _NULL), self.none)
        return found

    def launch(self, recipe: Any) -> Value:
        """Runs the call, and gives the tuple of all its Storages."""
        code, state, given = self.code, self.state, self.length(self.arguments)
        storages = self.own(
            self.python("PyTuple_New", code.binary("add", given, self.length(recipe.suppliers)))
        )
        words, fixed = (
            code.variable(f"[{MOST_WORDS + 1} x i64]"),
            self.python("PyBytes_Size", recipe.fixed, result=I64),
        )
        self.python("memcpy", words, self.python("PyBytes_AsString", recipe.fixed), fixed)

        def add(at: Value, storage: Value) -> None:
            address = self.checked(
                self.python("PyObject_GetAttr", self.put(storages, at, storage), state.address)
            )
            code.store(
                self.python("PyLong_AsVoidPtr", address),
                code.offset(code.offset(words, "i8", fixed), "i64", at),
            )
            self.python("Py_DecRef", address, result=VOID)

        self.each(self.arguments, lambda at, x: add(at, self.python("PyObject_GetAttr", x, state.data)))
        self.each(
            recipe.suppliers,
            lambda at, f: add(code.binary("add", given, at), self.python("PyObject_CallNoArgs", f)),
        )
        function, thread = self.python("PyLong_AsVoidPtr", recipe.function), self.python("PyEval_SaveThread")
        status = code.effect(I64, f"call i64 {function.name}({words})")
        self.python("PyEval_RestoreThread", thread, result=VOID)

        def raised() -> Value:
            number = self.python("PyLong_FromLongLong", status)
            result = self.python("PyObject_CallOneArg", recipe.fail, number)
            self.python("Py_DecRef", number, result=VOID)
            return result

        self.leave_if(code.binary("icmp ne", status, 0), raised)
        return storages

    def wrap(self, recipe: Any, storages: Value) -> Value:
        arrays = self.own(self.python("PyTuple_New", self.length(recipe.forms)))

        def add(at: Value, form: Value) -> None:
            array = self.put(arrays, at, self.python("PyType_GenericAlloc", self.state.array, 0))
            number = self.python(
                "PyLong_AsSsize_t", self.python("PyTuple_GetItem", recipe.results, at), result=I64
            )
            for name, value in (
                (self.state.form, form),
                (self.state.data, self.python("PyTuple_GetItem", storages, number)),
            ):
                self.python("PyObject_SetAttr", array, name, value, result=I32)

        self.each(recipe.forms, add)
        return arrays
