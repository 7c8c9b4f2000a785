"""Native code for repeated calls, where Python would cost more than the kernels.

An outliner turns a call's arguments into a key and a list of operands. A launcher gathers the operands'
addresses, runs a backend's NativeCall without the GIL and wraps the results. Both are written against
CPython's stable C interface, but use types, tuples, NumPy's arrays and the slots of accy's objects in place.
"""

from __future__ import annotations

import ctypes
import functools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from accy.array import pytree
from accy.array.context import CURRENT
from accy.array.core import Array, Form
from accy.backends.cpu import library
from accy.backends.cpu.processor import host_machine
from accy.backends.device import NativeCall, Storage
from accy.backends.llvm.code import I1, I32, I64, POINTER, VOID, Code, Type, Value, constant, joined
from accy.backends.plan import ALIGNMENT

_DEEPEST = 16
_MOST_ITEMS = 1024
"""An outliner gives up on containers that are nested deeper, or longer, than these."""

_NULL = Value(POINTER, "null")
_DOUBLE = Type("double")
_METH_O, _METH_FASTCALL = 0x8, 0x80
_TYPE_OFFSET, _ITEMS_OFFSET = object.__basicsize__ - 8, tuple.__basicsize__
"""Every object's header ends with its type, and a tuple's items follow its header."""
_DATA, _DTYPE, _FLAGS = 0, 5, 6
"""Words after the header of a NumPy array. They never move, since compiled extensions read them too."""
_DENSE = 0x101
"""The flags of one that is row-major and aligned."""


class _Tiny(bytes):
    """A Storage that holds its bytes itself, and so costs one allocation."""

    __slots__ = ()
    borrowed = False
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__

    @property
    def address(self) -> int:
        return id(self) + _TINY_REACH & -ALIGNMENT


_TINY_REACH = _Tiny.__basicsize__ + ALIGNMENT - 1
"""A _Tiny's bytes start at the last aligned address within this distance of its own."""


_OPENERS = {tuple: tuple, list: tuple, slice: operator.attrgetter("start", "stop", "step")}
"""What gives a container's items as a tuple."""


class _Names(NamedTuple):
    """The Python objects that the code refers to."""

    array: type = Array
    ndarray: type = np.ndarray
    tuple: Any = tuple
    dict: Any = dict
    str: Any = str
    float: Any = float
    int: Any = int
    bool: Any = bool
    none: None = None
    context: object = CURRENT
    address: Any = "address"
    shape: Any = "shape"
    fields: Any = "_fields"
    dataclasses: Any = pytree.registered
    tiny: type = _Tiny
    containers: Any = _OPENERS


class _Outliner(NamedTuple):
    names: _Names
    static: frozenset[int | str]
    atoms: frozenset[type]


class _Launcher(NamedTuple):
    names: _Names
    function: int
    fixed: bytes
    suppliers: tuple[Callable[[], Storage] | int, ...]
    forms: tuple[Form, ...]
    results: tuple[int, ...]
    finish: Callable[[tuple[Array, ...]], Any]
    fail: Callable[[int], None]
    owner: object


def outliner(static: frozenset[int | str], atoms: frozenset[type]) -> Callable[[Any, Any, list[Any]], Any]:
    """A function of `(args, kwargs, operands)` that gives a key for the call, and fills the list `operands`.

    Arrays count by their Forms. In the `static` arguments, objects of the types `atoms` count by value;
    elsewhere Python scalars and dense NumPy arrays are operands, and count by type. Tuples, lists and slices
    are looked into, and outside static arguments so are namedtuples, registered dataclasses and dicts with
    strings for keys, each in its own order. For anything else the key is None.
    """
    return _bound(_outline_module, "outline", _METH_FASTCALL, _Outliner(_Names(), static, atoms))


def launcher(
    call: NativeCall, closure: Sequence[Storage], forms: tuple[Form, ...], finish: Callable[..., Any]
) -> Callable[[Sequence[Any]], Any]:
    """A function from Storages, Arrays, dense NumPy arrays and Python scalars to `finish(the results)`."""
    held = (functools.partial(closure.__getitem__, position) for position in range(len(closure)))
    suppliers: tuple[Any, ...] = (*held, *call.allocators)
    fixed = struct.pack(f"{len(call.fixed)}q", *call.fixed)
    state = _Launcher(
        _Names(), call.function, fixed, suppliers, forms, call.results, finish, call.fail, call.owner
    )
    launch = _bound(_launch_module, "launch", _METH_O, state)
    return functools.partial(call.guard, launch) if call.guard else launch


_NewFunction = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)


def _bound(module: Callable[[], str], name: str, flags: int, state: object) -> Any:
    return _NewFunction(("PyCFunction_NewEx", ctypes.pythonapi))(_method(module, name, flags), state, None)


@functools.cache
def _method(module: Callable[[], str], name: str, flags: int) -> int:
    """The address of a PyMethodDef. Like its code, it must last as long as any function made from it."""
    code = library.load(host_machine(), module(), name)
    text = ctypes.create_string_buffer(name.encode())
    method = (ctypes.c_size_t * 4)(ctypes.addressof(text), code[name], flags, 0)
    library.keep_forever((code, text, method))
    return ctypes.addressof(method)


def _slot(kind: type, name: str) -> int:
    """Which word of an instance holds an attribute in `__slots__`. That is quicker than its name."""
    marker = object()
    probe: object = object.__new__(kind)
    setattr(probe, name, marker)
    return list((ctypes.c_size_t * (kind.__basicsize__ // 8)).from_address(id(probe))).index(id(marker))


class _Writer:
    """Writes a function whose first argument is a `state`. Each way out frees what it has come to own."""

    def __init__(self, state: Any) -> None:
        self.code = Code()
        self.owned: list[Value] = []
        self.state = self.fields(Value(POINTER, "%state"), state)
        self.names = self.fields(self.state.names, _Names)

    def python(self, name: str, *arguments: Value | int, result: Type = POINTER) -> Value:
        values = (constant(I64, x) if isinstance(x, int) else x for x in arguments)
        return self.code.call(name, result, *values, pure=False)

    def word(self, x: Value, offset: int, at: Value | int = 0) -> Value:
        """The address of word `at`, counting from `offset` bytes into the object `x`."""
        return self.code.offset(self.code.offset(x, "i8", offset), "ptr", at)

    def item(self, items: Value, at: Value | int) -> Value:
        """A borrowed reference to what is in a tuple."""
        return self.code.load(POINTER, self.word(items, _ITEMS_OFFSET, at))

    def of_ndarray(self, x: Value, at: int, type_: Type = POINTER) -> Value:
        return self.code.load(type_, self.word(x, object.__basicsize__, at))

    def fields(self, record: Value, kind: Any) -> Any:
        return kind(*(self.item(record, at) for at in range(len(kind._fields))))

    def same(self, a: Value, b: Value | int) -> Value:
        return self.code.binary("icmp eq", a, b)

    def type_of(self, x: Value) -> Value:
        return self.code.load(POINTER, self.word(x, _TYPE_OFFSET))

    def is_a(self, kind: Value, base: Value) -> Value:
        return self.code.binary("icmp ne", self.python("PyType_IsSubtype", kind, base, result=I32), 0)

    def contains(self, members: Value, x: Value) -> Value:
        return self.same(self.python("PySet_Contains", members, x, result=I32), 1)

    def length(self, items: Value) -> Value:
        return self.python("PyTuple_Size", items, result=I64)

    def each(self, items: Value, body: Callable[[Value, Value], None]) -> None:
        first, stop = constant(I64, 0), self.length(items)
        self.code.count(first, stop, lambda at: body(at, self.item(items, at)))

    def each_entry(self, entries: Value, body: Callable[[Value, Value], None]) -> None:
        """Runs `body` on borrowed references to each key of a dict, and its value."""
        code = self.code
        cursor, slots = code.variable(I64), (code.variable(POINTER), code.variable(POINTER))
        code.store(constant(I64, 0), cursor)
        code.repeat(
            lambda: code.binary(
                "icmp ne", self.python("PyDict_Next", entries, cursor, *slots, result=I32), 0
            ),
            lambda: body(*(code.load(POINTER, slot) for slot in slots)),
        )

    def shared(self, reference: Value) -> Value:
        self.python("Py_IncRef", reference, result=VOID)
        return reference

    def released(self, reference: Value) -> Value:
        self.python("Py_DecRef", reference, result=VOID)
        return reference

    def own(self, reference: Value) -> Value:
        self.owned.append(self.checked(reference))
        return reference

    def put(self, items: Value, at: Value, reference: Value) -> Value:
        """Hands a reference over to a new tuple."""
        self.code.store(self.checked(reference), self.word(items, _ITEMS_OFFSET, at))
        return reference

    def get(self, x: Value, kind: type, name: str) -> Value:
        """A borrowed reference to what is in a slot."""
        return self.code.load(POINTER, self.word(x, 0, _slot(kind, name)))

    def fill(self, x: Value, kind: type, name: str, reference: Value) -> Value:
        """Hands a reference over to an empty slot."""
        self.code.store(self.checked(reference), self.word(x, 0, _slot(kind, name)))
        return reference

    def append(self, items: Value, item: Value) -> None:
        self.leave_if(self.code.binary("icmp ne", self.python("PyList_Append", items, item, result=I32), 0))

    def leave(self, result: Value) -> None:
        for reference in self.owned:
            self.released(reference)
        self.code.finish(result)

    def leave_if(self, condition: Value, result: Callable[[], Value] = lambda: _NULL) -> None:
        self.code.branch(condition, lambda: self.leave(result()))

    def checked(self, reference: Value) -> Value:
        self.leave_if(self.same(reference, _NULL))
        return reference

    def function(self, header: str, result: Value) -> str:
        self.leave(result)
        self.code.line("unreachable")
        return self.code.function(f"define {header} nounwind")


# The outliner


def _walk(w: _Writer, x: Value, static: Value, key: Value, operands: Value, depth: Value) -> Value:
    """Calls the function that `_walker` writes. It gives null where it gives up, and else `key`."""
    return w.code.effect(POINTER, f"call ptr @walk(ptr %state, {x}, {static}, {key}, {operands}, {depth})")


def _walker(w: _Writer) -> str:
    code, names = w.code, w.names
    x, key, operands = (Value(POINTER, name) for name in ("%x", "%key", "%operands"))
    static, depth, kind = Value(I1, "%static"), Value(I64, "%depth"), w.type_of(x)

    def case(condition: Value, body: Callable[[], None]) -> None:
        def handle() -> None:
            body()
            w.leave(key)
            w.owned.clear()

        code.branch(condition, handle)

    def array() -> None:
        w.append(key, w.get(x, Array, "_form"))
        w.append(operands, x)

    def ndarray() -> None:
        w.leave_if(code.binary("icmp ne", code.binary("and", w.of_ndarray(x, _FLAGS, I32), _DENSE), _DENSE))
        w.append(key, w.of_ndarray(x, _DTYPE))
        w.append(key, w.own(w.python("PyObject_GetAttr", x, names.shape)))
        w.append(operands, x)

    def descend(item: Value, static: Value) -> None:
        w.leave_if(w.same(_walk(w, item, static, key, operands, code.binary("add", depth, 1)), _NULL))

    def descend_into_owned(item: Value, static: Value) -> None:
        descend(w.own(item), static)
        w.released(w.owned.pop())

    def sequence(items: Value) -> None:
        w.leave_if(code.binary("icmp sgt", w.length(w.own(items)), _MOST_ITEMS))
        w.each(items, lambda _, item: descend(item, static))
        w.append(key, names.array)  # Marks the end, as no item starts with it.

    def entry(name: Value, item: Value) -> None:
        w.leave_if(code.binary("icmp ne", w.type_of(name), names.str))
        w.append(key, name)
        descend_into_owned(w.shared(item), static)

    def mapping() -> None:
        w.each_entry(x, entry)
        w.append(key, names.array)

    def field(name: Value, static: Value) -> None:
        descend_into_owned(w.python("PyObject_GetAttr", x, name), static)

    def dataclass() -> None:
        data, meta = w.fields(registered, pytree.Fields)
        w.each(data, lambda _, name: field(name, static))
        w.each(meta, lambda _, name: field(name, constant(I1, "true")))

    def atom() -> None:
        def refuse_zeros() -> None:  # They are equal, but must not share code.
            w.leave_if(w.same(w.python("PyObject_IsTrue", x, result=I32), 0))

        w.leave_if(code.binary("xor", w.contains(w.state.atoms, kind), 1))
        code.branch(w.same(kind, names.float), refuse_zeros)
        w.append(key, x)

    def integer() -> None:
        w.python("PyLong_AsLongLongAndOverflow", x, overflow := code.variable(I32), result=I64)
        w.leave_if(code.binary("icmp ne", code.load(I32, overflow), 0))
        w.append(operands, x)

    case(w.same(kind, names.array), array)
    w.leave_if(w.same(depth, _DEEPEST))
    w.append(key, kind)
    opener = w.python("PyDict_GetItem", names.containers, kind)
    case(code.binary("icmp ne", opener, _NULL), lambda: sequence(w.python("PyObject_CallOneArg", opener, x)))
    case(code.binary("or", static, w.same(x, names.none)), atom)
    case(w.same(kind, names.int), integer)
    case(
        code.binary("or", w.is_a(kind, names.float), w.same(kind, names.bool)), lambda: w.append(operands, x)
    )
    case(w.same(kind, names.ndarray), ndarray)
    case(w.same(kind, names.dict), mapping)
    registered = w.python("PyDict_GetItem", names.dataclasses, kind)
    case(code.binary("icmp ne", registered, _NULL), dataclass)
    is_named = w.same(w.python("PyObject_HasAttr", kind, names.fields, result=I32), 1)
    case(
        code.binary("and", is_named, w.is_a(kind, names.tuple)),
        lambda: sequence(w.python("PySequence_Tuple", x)),
    )
    return w.function(f"internal ptr @walk(ptr %state, {x}, {static}, {key}, {operands}, {depth})", _NULL)


def _outline_module() -> str:
    w = _Writer(_Outliner)
    code, given = w.code, Value(POINTER, "%given")
    args, kwargs, operands = (code.load(POINTER, code.offset(given, "ptr", at)) for at in range(3))
    key, slot = w.own(w.python("PyList_New", 1)), code.variable(POINTER)
    w.python("PyContextVar_Get", w.names.context, _NULL, slot, result=I32)
    w.python("PyList_SetItem", key, 0, code.load(POINTER, slot), result=I32)

    def no_key() -> Value:
        w.python("PyErr_Clear", result=VOID)
        return w.shared(w.names.none)

    def walk(x: Value, static: Value) -> None:
        w.leave_if(w.same(_walk(w, x, static, key, operands, constant(I64, 0)), _NULL), no_key)

    def positional(at: Value, x: Value) -> None:
        static = w.contains(w.state.static, number := w.checked(w.python("PyLong_FromSsize_t", at)))
        w.released(number)
        walk(x, static)

    def keyword(name: Value, x: Value) -> None:
        w.append(key, name)  # No argument starts with a string.
        walk(x, w.contains(w.state.static, name))

    w.each(args, positional)
    w.each_entry(kwargs, keyword)
    outline = w.function(f"ptr @outline(ptr %state, {given}, i64 %count)", w.python("PyList_AsTuple", key))
    return joined([outline, _walker(_Writer(_Outliner))])


# The launcher


def _launch_module() -> str:
    w = _Writer(_Launcher)
    code, state, names = w.code, w.state, w.names
    operands = w.own(w.python("PySequence_Tuple", Value(POINTER, "%operands")))
    given = w.length(operands)
    count = code.binary("add", given, w.length(state.suppliers))
    storages = w.own(w.python("PyTuple_New", count))

    # The fixed words, the addresses and a word of padding; then room for the values of Python scalars.
    fixed = w.python("PyBytes_Size", state.fixed, result=I64)
    size = code.binary("add", code.binary("add", fixed, 8), code.binary("mul", count, 16))
    words = w.python("PyBytes_AsString", w.own(w.python("PyBytes_FromStringAndSize", _NULL, size)))
    w.python("memcpy", words, w.python("PyBytes_AsString", state.fixed), fixed)
    addresses = code.offset(words, "i8", fixed)
    scalars = code.offset(addresses, "i64", code.binary("add", count, 1))

    def add_storage(at: Value, storage: Value) -> None:
        def tiny() -> None:
            reach = code.binary("add", code.cast("ptrtoint", storage, "i64"), _TINY_REACH)
            code.store(code.binary("and", reach, -ALIGNMENT), code.offset(addresses, "i64", at))

        def other() -> None:
            address = w.checked(w.python("PyObject_GetAttr", storage, names.address))
            code.store(w.python("PyLong_AsVoidPtr", address), code.offset(addresses, "i64", at))
            w.released(address)

        code.branch(w.same(w.type_of(w.put(storages, at, storage)), names.tiny), tiny, other)

    def add_scalar(at: Value, value: Value) -> None:
        code.store(value, code.offset(scalars, "i64", at))
        code.store(code.offset(scalars, "i64", at), code.offset(addresses, "i64", at))

    def add_operand(at: Value, x: Value) -> None:
        def other() -> None:
            code.branch(
                w.is_a(kind, names.int),
                lambda: add_scalar(at, w.python("PyLong_AsLongLong", x, result=I64)),
                lambda: code.branch(
                    w.is_a(kind, names.float),
                    lambda: add_scalar(at, w.python("PyFloat_AsDouble", x, result=_DOUBLE)),
                    lambda: add_storage(at, w.shared(x)),
                ),
            )

        kind = w.type_of(x)
        code.branch(
            w.same(kind, names.array),
            lambda: add_storage(at, w.shared(w.get(x, Array, "_data"))),
            lambda: code.branch(
                w.same(kind, names.ndarray),
                lambda: code.store(w.of_ndarray(x, _DATA), code.offset(addresses, "i64", at)),
                other,
            ),
        )

    def add_tiny(at: Value, size: Value) -> None:
        padded = code.binary("add", w.python("PyLong_AsSsize_t", size, result=I64), ALIGNMENT)
        add_storage(at, w.python("PyType_GenericAlloc", names.tiny, padded))

    def add_supplied(at: Value, supplier: Value) -> None:
        code.branch(
            w.same(w.type_of(supplier), names.int),
            lambda: add_tiny(at, supplier),
            lambda: add_storage(at, w.python("PyObject_CallNoArgs", supplier)),
        )

    def raised() -> Value:
        number = w.python("PyLong_FromLongLong", status)
        result = w.python("PyObject_CallOneArg", state.fail, number)
        w.released(number)
        return result

    def add_result(at: Value, form: Value) -> None:
        array = w.put(arrays, at, w.python("PyType_GenericAlloc", names.array, 0))
        number = w.python("PyLong_AsSsize_t", w.item(state.results, at), result=I64)
        w.fill(array, Array, "_form", w.shared(form))
        w.fill(array, Array, "_data", w.shared(w.item(storages, number)))

    w.each(operands, add_operand)
    w.each(state.suppliers, lambda at, supplier: add_supplied(code.binary("add", given, at), supplier))
    function, thread = w.python("PyLong_AsVoidPtr", state.function), w.python("PyEval_SaveThread")
    status = code.effect(I64, f"call i64 {function.name}({words})")
    w.python("PyEval_RestoreThread", thread, result=VOID)
    w.leave_if(code.binary("icmp ne", status, 0), raised)
    arrays = w.own(w.python("PyTuple_New", w.length(state.forms)))
    w.each(state.forms, add_result)
    return w.function(
        "ptr @launch(ptr %state, ptr %operands)", w.python("PyObject_CallOneArg", state.finish, arrays)
    )
