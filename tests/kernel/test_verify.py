"""Ill-formed kernels, built by hand, are refused at the op's line."""

import dataclasses

import numpy as np
import pytest

from accy import kernel as k
from accy.base import extents
from accy.base.dtypes import bool_, float16, float32, int32, int64
from accy.base.errors import KernelError
from accy.base.location import Location
from accy.kernel.ir import Address, Constant, For, If, Kernel, Memory, Op, Register, While
from accy.kernel.simulator import GPU
from accy.kernel.verify import verify

OUT, IN = Memory("global", float32, 8, True, "out"), Memory("global", float32, 8, False, "x")
PRIVATE = Memory("private", float32, 4)
ONE, TRUE, INTEGER = Constant(float32, 1.0), Constant(bool_, True), Constant(int32, 1)
X, VECTOR, COUNTER = Register(float32), Register(float32, 4), extents.symbol("%i", 0, 3)


def op(name, results, *operands, **attributes):
    return Op(name, tuple(results), operands, attributes, Location("kernel.py", 7))


def store(x, memory=OUT, offset=0, lanes=1):
    return op("store", [], Address(memory, offset), x, lanes=lanes)


def kernel(*body):
    block, thread = extents.symbol("%block", 0, 0), extents.symbol("%thread", 0, 0)
    return Kernel("broken", (OUT, IN), (), 1, 1, block, thread, body)


LOAD, LOAD_VECTOR = op("load", [X], Address(IN, 0)), op("load", [VECTOR], Address(IN, 0))


@pytest.mark.parametrize(
    ("message", "body"),
    [
        ("no op 'exp'", [op("exp", [X], ONE)]),
        ("takes the operands 'VV'", [op("add", [X], ONE)]),
        ("takes the operands 'AM'", [op("load", [X], ONE)]),
        (r"add cannot take \(float32, int32\)", [op("add", [X], ONE, INTEGER)]),
        (r"add cannot take \(float16", [op("add", [Register(float16)], *[Constant(float16, 1)] * 2)]),
        (r"less cannot .* give \(float32\)", [op("less", [X], ONE, ONE)]),
        (r"add cannot take \(float32x4", [LOAD_VECTOR, op("add", [Register(float32, 8)], VECTOR, ONE)]),
        ("select cannot", [op("select", [X], ONE, ONE, ONE)]),
        ("bitcast cannot", [op("bitcast", [Register(int64)], ONE)]),
        ("permute cannot", [LOAD_VECTOR, op("permute", [X], VECTOR, VECTOR, pattern=(8,))]),
        ("load cannot", [op("load", [Register(int32)], Address(IN, 0))]),
        ("store cannot", [LOAD_VECTOR, store(VECTOR, lanes=2)]),
        ("x must not be written", [store(ONE, IN)]),
        ("x must not be written", [op("atomic", [X], Address(IN, 0), ONE, combine="add")]),
        ("a second time", [LOAD, LOAD]),
        ("outside the block", [If(TRUE, (LOAD,)), store(X)]),
        ("outside the block", [If(TRUE, (LOAD,), (store(X),))]),
        ("outside the block", [For(COUNTER, 4, ()), store(ONE, offset=COUNTER // 2)]),
        ("does not exist", [If(TRUE, (op("declare", [], Address(PRIVATE, 0)),)), store(ONE, PRIVATE)]),
        ("must be one bool", [While((LOAD,), X, ())]),
        ("barrier cannot be used inside", [For(COUNTER, 4, (If(TRUE, (op("barrier", []),)),), lanes=4)]),
    ],
)
def test_what_is_refused(message, body):
    with pytest.raises(KernelError, match=message) as caught:
        verify(kernel(*body))
    assert str(caught.value).endswith("kernel.py:7")


def test_shared_memory_is_held_to_the_target():
    @k.define
    def greedy(out: k.Out):
        tile = k.shared(1024, float32)
        tile[0] = out[0]

    built = greedy.instantiate(GPU, np.zeros(1, float32))
    verify(built, dataclasses.replace(GPU, shared_bytes=4096))
    with pytest.raises(KernelError, match="needs 4096 bytes of shared memory, but a block has 4095"):
        verify(built, dataclasses.replace(GPU, shared_bytes=4095))
