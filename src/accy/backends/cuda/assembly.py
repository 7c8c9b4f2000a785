"""PTX written by hand inside LLVM's text."""

from accy.backends.llvm.code import VOID, Code, Type, Value

GLOBAL, SHARED = Type("ptr addrspace(1)"), Type("ptr addrspace(3)")

_REGISTER_CLASSES = {"i16": "h", "i32": "r", "i64": "l", "float": "f", "double": "d", GLOBAL.element: "l"}


def assembly(code: Code, result: Type, text: str, *operands: Value, updates: bool = False) -> Value:
    """Runs `text` just here. In it `$0`, `$1`, ... are the lanes of the result and then the operands.

    A shared pointer is given as its 32-bit address. If the text `updates` its result, the last operand is
    the value that this starts with.
    """
    inputs = [lane for x in operands for lane in lanes(code, x)]
    inputs = [code.cast("ptrtoint", x, "i32") if x.type == SHARED else x for x in inputs]
    outputs = [] if result == VOID else [f"={_REGISTER_CLASSES[result.element]}"] * result.lanes
    classes = [_REGISTER_CLASSES[x.type.element] for x in inputs]
    if updates:
        classes[-result.lanes :] = map(str, range(result.lanes))
    constraints = ",".join([*outputs, *classes, "~{memory}"])
    returned = Type(f"{{{', '.join([result.element] * result.lanes)}}}") if result.lanes > 1 else result
    arguments, one_line = ", ".join(map(str, inputs)), " ".join(text.split())
    call = f'call {returned} asm sideeffect "{one_line}", "{constraints}"({arguments}) convergent'
    value = code.effect(returned, call)
    if result.lanes == 1:
        return value
    fields = [code.effect(Type(result.element), f"extractvalue {value}, {i}") for i in range(result.lanes)]
    return code.pack(fields, result.lanes)


def lanes(code: Code, x: Value) -> list[Value]:
    return [code.shuffle(x, x, [lane]) for lane in range(x.type.lanes)] if x.type.lanes > 1 else [x]


def registers(first: int, count: int) -> str:
    """A vector operand made of consecutive `$` numbers."""
    return f"{{{', '.join(f'${number}' for number in range(first, first + count))}}}"
