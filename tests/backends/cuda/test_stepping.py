"""Plans that call the host, with a stand-in for the card."""

from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")

from accy.backends.cuda import executable
from accy.backends.cuda.launch import Layout, addresses_of
from accy.backends.plan import Branch, HostCall, Launch, Plan, Repeat, Slot, While
from accy.base import dtypes, extents
from accy.kernel.ir import Kernel
from accy.tensor.node import Type

N, TURN, BLOCK = (extents.symbol(name, 0, 100) for name in ("n", "turn", "%block"))
X, OUT, CONDITION = Slot("argument", 0), Slot("output", 0), Slot("arena", 64 * N)


def launch(name, blocks=1):
    return Launch(Kernel(name, (), (), blocks, 1, BLOCK, BLOCK, ()), (X, OUT, CONDITION))


@pytest.mark.parametrize("fails", [False, True])
def test_launches_reads_and_writes_come_in_order(monkeypatch, fails):
    seen, conditions = [], iter([True, False] if fails else [True, False, False])

    def direct(function, blocks, words, memory):
        return lambda addresses: seen.append((function, blocks, *addresses_of(words, addresses)))

    def read(address, dtype, shape):
        return np.array(next(conditions)) if address == 1000 + 128 else np.full(shape, address, dtype)

    doubles = HostCall(lambda x: np.multiply(x, 2, x), (OUT,), (Type(dtypes.int64, (N,)),), updates=True)
    steps = (
        Repeat(TURN, N, (launch("turn", N), doubles)),
        While((launch("test"),), CONDITION, (launch("body"),)),
        Branch(CONDITION, (launch("yes"),), (launch("no"),)),
    )
    steps[0].body[0].kernel.__dict__["symbols"] = (N, TURN)
    plan = Plan((N,), 1, (8 * N,), (), (), 0, steps, (OUT,))
    functions = {x.kernel: x.kernel.name for x in executable.walk(steps) if isinstance(x, Launch)}
    card = SimpleNamespace(
        read=read, write=lambda address, x: seen.append((address, x.tolist())), memory=None
    )
    monkeypatch.setattr(executable, "DirectLaunch", direct)
    layout, checks = Layout(plan, functions, {N: 2}, (), 0, 1000), SimpleNamespace(flags=np.array([fails]))
    executable._Stepper(card, layout, checks)([10, 20])

    buffers, written = (10, 20, 1128), (20, [40, 40])
    assert seen[:4] == [("turn", 2, *buffers, 4, 0), written, ("turn", 2, *buffers, 4, 2), written]
    names = ["test", "no"] if fails else ["test", "body", "test", "no"]
    assert seen[4:] == [(name, 1, *buffers) for name in names]
