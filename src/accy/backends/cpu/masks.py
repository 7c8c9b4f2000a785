"""Masked loads and stores for processors that have no instruction for them.

LLVM would write a branch for each lane, which is slow both to compile and to run. Here a vector moves whole
where that is safe, and otherwise passes through the stack, where a short loop copies the lanes that are on.
"""

from accy.backends.llvm.code import I64, Code, Type, Value, constant

_USUALLY = 20, 1


def load(code: Code, type_: Type, itemsize: int, pointer: Value, mask: Value, is_inside: Value) -> Value:
    """`is_inside` says that the lanes that are off lie in the buffer too."""
    staged = code.variable(type_)
    code.branch(
        is_inside, lambda: None, lambda: _copy_lanes(code, itemsize, pointer, staged, mask), odds=_USUALLY
    )
    whole = code.effect(type_, f"load {type_}, {code.select(is_inside, pointer, staged)}, align 1")
    return code.select(mask, whole, Value(type_, "zeroinitializer"))


def store(code: Code, x: Value, itemsize: int, pointer: Value, mask: Value) -> None:
    staged = code.variable(x.type)
    code.line(f"store {x}, {staged}, align 1")
    _copy_lanes(code, itemsize, staged, pointer, mask)


def all_on(code: Code, mask: Value) -> Value:
    return code.binary("icmp eq", code.lane_bits(mask), -1)


def opaque(code: Code, x: Value, itemsize: int) -> Value:
    """LLVM turns a stored blend into a masked store, which with AVX2 on AMD takes ten times as long."""
    floats = code.cast("bitcast", x, "float" if itemsize == 4 else "double")
    return code.cast("bitcast", code.intrinsic("arithmetic.fence", floats), x.type.element)


def _copy_lanes(code: Code, itemsize: int, source: Value, target: Value, mask: Value) -> None:
    """Neighbours that are all on and fill eight bytes move at once."""
    type_ = Type(f"i{max(64, mask.type.lanes)}")
    left = code.variable(type_)
    code.store(code.resize(code.lane_bits(mask), type_.element, signed=False), left)

    def step() -> None:
        bits = code.load(type_, left)
        lane = code.call(f"llvm.cttz.{type_}", type_, bits, constant(Type("i1"), "true"))
        start = code.binary("mul", code.resize(lane, I64.element), itemsize)

        def run_of(lanes: int) -> Value:
            return code.binary("shl", constant(type_, 2**lanes - 1), lane)

        def move(lanes: int) -> None:
            word = Type(f"i{8 * lanes * itemsize}")
            moved = code.effect(word, f"load {word}, {code.offset(source, 'i8', start)}, align 1")
            code.line(f"store {moved}, {code.offset(target, 'i8', start)}, align 1")
            code.store(code.binary("xor", bits, run_of(lanes)), left)

        if (most := 8 // itemsize) == 1:
            return move(1)
        following = code.binary("and", code.binary("lshr", bits, lane), 2**most - 1)
        return code.branch(
            code.binary("icmp eq", following, 2**most - 1), lambda: move(most), lambda: move(1)
        )

    code.repeat(lambda: code.binary("icmp ne", code.load(type_, left), 0), step)
