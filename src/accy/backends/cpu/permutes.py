"""Moves of lanes on x86 whose pattern is known only at run time."""

from accy.backends.llvm.code import I32, POINTER, Code, Type, Value, integers

_WORDS = Type("i32", 8)


def lookup(code: Code, table: Value, places: Value) -> Value:
    lanes = places.type.lanes
    low, high = (code.shuffle(table, table, range(first, first + lanes)) for first in (0, lanes))
    if lanes == 16:
        return code.call("llvm.x86.avx512.vpermi2var.ps.512", low.type, low, places, high)
    low, high = (code.call("llvm.x86.avx2.permps", low.type, half, places) for half in (low, high))
    return code.select(code.binary("icmp slt", code.binary("shl", places, 28), 0), high, low)


def compress(code: Code, x: Value, mask: Value) -> Value:
    """For one register of AVX2. A table has the pattern for each mask, with four bits for each word."""
    lanes, name = x.type.lanes, f"@compress{x.type.lanes}"
    patterns = ", ".join(f"i32 {_pattern(bits, _WORDS.lanes // lanes)}" for bits in range(2**lanes))
    code.declarations[f"{name} = private constant [{2**lanes} x i32] [{patterns}]"] = None
    entry = code.offset(Value(POINTER, name), "i32", code.resize(code.lane_bits(mask), "i64", signed=False))
    places = code.binary("lshr", code.splat(code.load(I32, entry), 8), integers("i32", range(0, 32, 4)))
    return code.reinterpret(
        code.call("llvm.x86.avx2.permd", _WORDS, code.reinterpret(x, _WORDS), places), x.type
    )


def _pattern(bits: int, words_in_a_lane: int) -> int:
    kept = (word for word in range(_WORDS.lanes) if bits >> word // words_in_a_lane & 1)
    return sum(word << 4 * place for place, word in enumerate(kept))
