"""The generators of `accy.base.scramblers`, in the words that suit the target."""

from accy import kernel as k
from accy.base import scramblers
from accy.base.dtypes import uint32, uint64
from accy.kernel import Value

threefry = scramblers.threefry


def _philox(low: Value, high: Value, key: Value) -> tuple[Value, Value]:
    return scramblers.philox(low, high, key, word=uint32 if k.target().gpu else uint64)


def philox_low(low: Value, high: Value, key: Value) -> Value:
    return _philox(low, high, key)[0]


def philox_high(low: Value, high: Value, key: Value) -> Value:
    return _philox(low, high, key)[1]
