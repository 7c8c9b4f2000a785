"""PTX is made for any architecture with no card, and on a card it does what the simulator does."""

import numpy as np
import pytest

from accy import kernel as k
from accy.backends.cuda import steering
from accy.backends.cuda.architecture import A100, H100
from accy.backends.cuda.emitter import emit
from accy.backends.plan import Launch, Plan, Slot
from accy.base import dtypes
from accy.base.elementwise import ELEMENTWISE, REDUCTIONS
from accy.base.errors import KernelError
from accy.kernel import matrix
from accy.kernel.simulator import simulate
from accy.tensor.node import Type

DTYPES = sorted(dtypes.ALL, key=str)


@k.define
def arithmetic(out: k.Out, x: k.In):
    """Every native op and conversion, on whole and masked vectors."""
    for i in k.chunk(k.threads(32), x.shape[0], 4):
        a, b = x[i], x[x.shape[0] - 1 - i]
        for row, name in enumerate(NATIVE):
            if x.dtype in ELEMENTWISE[name].dtypes:
                out[row, i] = k.apply(name, *(a, b)[: ELEMENTWISE[name].arity])
        for row, dtype in enumerate(DTYPES):
            out[len(NATIVE) + row, i] = k.convert(x[i * 7 % x.shape[0]], dtype)


NATIVE = [name for name, row in ELEMENTWISE.items() if row.native]


@k.define
def cooperation(out: k.Out, x: k.In):
    """Shuffles, atomics, and more shared memory than a kernel gets without asking."""
    thread, room = k.threads(64), k.shared(64 * 1024 // x.dtype.itemsize, x.dtype)
    room[room.shape[0] - 1 - thread] = x[thread]
    x.prefetch(thread)
    k.barrier()
    value = k.shuffle(room[room.shape[0] - 64 + thread], thread % 32 ^ 5)
    out[0, thread] = value
    for row, combine in enumerate(REDUCTIONS):
        if x.dtype in ELEMENTWISE[combine].dtypes:
            out.atomic(combine, (1 + row, thread // 2), value)


def arrays(dtype):
    rng = np.random.default_rng(0)
    values = rng.integers(-6, 7, 126) / (2 if dtype in dtypes.FLOATS else 1)
    x = values.astype(dtype) if dtype in dtypes.FLOATS else values.astype(int).astype(dtype)
    return np.ones((len(NATIVE) + len(DTYPES), 126), dtype), x


def instantiate(definition, target, dtype):
    return definition.instantiate(target, *(Type(x.dtype, x.shape) for x in arrays(dtype)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_op_assembles(assemble, thorough, dtype):
    for architecture in (A100, H100) if thorough else [(A100, H100)[DTYPES.index(dtype) % 2]]:
        assert "st.global" in assemble(instantiate(arithmetic, architecture.target, dtype), architecture)
        assert "shfl.sync" in assemble(instantiate(cooperation, architecture.target, dtype), architecture)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("definition", [arithmetic, cooperation], ids=["arithmetic", "cooperation"])
def test_the_card_agrees_with_the_simulator(card, definition, dtype):
    kernel, (out, x) = instantiate(definition, card.target, dtype), arrays(dtype)
    slots = Slot("argument", 0), Slot("argument", 1)
    executable = card.load(Plan((), 2, (), (), (), 0, (Launch(kernel, slots),), slots[:1]))
    (result,) = executable([card.upload(out), card.upload(x)], [])
    simulate(kernel, [out, x], {}, card.target)
    np.testing.assert_array_equal(card.download(result, dtype, out.shape).astype(float), out.astype(float))


@k.define
def narrow(out: k.Out, x: k.In):
    for i in k.chunk(k.blocks(4) * 32 + k.threads(32), x.shape[0], 8):
        out[i] = x[i]


def test_accesses_are_wide_and_inputs_use_the_read_only_cache(assemble):
    kernel = narrow.instantiate(H100.target, Type(dtypes.bfloat16, (1024,)), Type(dtypes.float32, (1024,)))
    ptx = assemble(kernel, H100)
    assert (ptx.count("ld.global.nc.v"), ptx.count("st.global.v"), ptx.count("cvt.rn.bf16x2.f32")) == (
        2,
        1,
        4,
    )


@pytest.mark.parametrize(
    ("blocks", "steps", "shared", "can_queue"),
    [
        (128, 4, 4, True),
        (128, 10**4, 4, False),
        (1, 10**4, 4, True),
        (128, 4, 2**13, False),
        (128, 10**4, 2**15, True),
    ],
)
def test_only_kernels_that_cannot_pile_up_are_queued(blocks, steps, shared, can_queue):
    with k.Builder("work", H100.target) as builder:
        out, cells = k.parameter(dtypes.float32, (blocks,), writable=True), k.shared(shared, dtypes.float32)
        block, cells[0] = k.blocks(blocks), 1.0
        k.threads(32)
        for _ in k.serial(steps):
            out[block] += cells[0]
    assert emit(builder.kernel(), H100).can_queue == can_queue


@pytest.mark.parametrize("reads_first", [False, True])
def test_no_buffer_is_read_before_earlier_kernels_have_ended(reads_first):
    with k.Builder("late", H100.target) as builder:
        out, x = k.parameter(dtypes.float32, (), writable=True), k.parameter(dtypes.float32, ())
        early = x[()] if reads_first else 1.0
        matrix.await_kernels()
        out[()] = early + x[()]
    ptx = emit(builder.kernel(), H100).ptx()
    assert ptx.count(b"griddepcontrol.wait") == 1 + reads_first
    assert ptx.index(b"griddepcontrol.wait") < ptx.index(b"ld.global.nc")


def test_steering_kernels_call_the_driver():
    for kernel in steering.count(A100.target), steering.decide(A100.target):
        assert b"cudaGraphSetConditional" in emit(kernel, A100).ptx()


def test_too_much_shared_memory_is_refused():
    with k.Builder("greedy", A100.target) as builder:
        k.shared(10**5, dtypes.float32)[0] = 1.0
    with pytest.raises(KernelError, match="400000 bytes of shared memory"):
        emit(builder.kernel(), A100)
