"""Whole programs on the "simulator" device: every kind of step, and its checks of a plan."""

import numpy as np
import pytest

import accy
from accy import kernel as k
from accy.backends import get_device
from accy.backends.plan import Launch, Plan, Slot
from accy.base.errors import KernelError

X = np.random.default_rng(0).normal(size=(6, 40)).astype(np.float32)


def simulated(function, *arrays):
    return np.asarray(accy.jit(function)(*(accy.asarray(x, device="simulator") for x in arrays)))


def test_fused_kernels_and_products():
    scores = np.exp(X @ X.T / 40)
    found = simulated(lambda x: accy.nn.softmax(x @ x.T / 40), X)
    np.testing.assert_allclose(found, scores / scores.sum(1, keepdims=True), rtol=1e-5)


def test_loops_and_branches():
    def program(x):
        total, _ = accy.scan(lambda total, row: (total + row, None), accy.zeros(40), x)
        total = accy.while_loop(lambda t: accy.max(t) < 100, lambda t: 2 * t, total)
        return accy.cond(total[0] > 0, lambda t: t, lambda t: -t, total)

    total = X.sum(0)
    total *= 2 ** np.ceil(np.log2(100 / total.max())) * np.sign(total[0])
    np.testing.assert_allclose(simulated(program, X), total, atol=1e-4)


def test_a_host_call_sees_its_buffer(capsys):
    def program(x):
        accy.debug_print("twice: {}", 2 * x)
        return x

    simulated(program, np.arange(3))
    assert capsys.readouterr().out == "twice: [0 2 4]\n"


def test_a_failed_check_raises():
    with pytest.raises(IndexError):
        simulated(lambda x, i: x[i], X, np.array([1, 6]))


@pytest.mark.parametrize(("at", "message"), [(0, "nothing has written"), (64, "does not fit")])
def test_a_plan_that_misuses_its_arena(at, message):
    @k.define
    def copy(out: k.Out, x: k.In):
        out[0] = x[0]

    device, output = get_device("simulator"), Slot("output", 0)
    launch = Launch(copy.instantiate(device.target, np.zeros(1), np.zeros(1)), (output, Slot("arena", at)))
    with pytest.raises(KernelError, match=message):
        device.load(Plan((), 0, (8,), (), (), 64, (launch,), (output,)))([], [])
