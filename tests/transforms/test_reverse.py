"""What the backward pass costs: the shape of the Programs that reverse mode builds."""

import numpy as np

import accy
from accy.array import tracing
from accy.backends import get_device
from accy.compiler.pipeline import plan_program


class Ops(accy.Interpreter):
    def __init__(self, function, *examples):
        self.seen = []
        accy.trace(function, *examples).interpret(self)

    def default(self, op, *operands):
        self.seen.append(op)

    def named(self, name):
        return [op for op in self.seen if op.name == name]


def f32(*shape):
    return accy.spec(accy.float32, shape)


def test_a_scan_stacks_only_what_changes():
    def loss(w, h, xs):
        return accy.scan(lambda h, x: (accy.tanh(h @ accy.exp(w).T + x), None), h, xs)[0].sum()

    forward, backward = Ops(accy.grad(loss), f32(5, 5), f32(3, 5), f32(1000, 3, 5)).named("scan")
    assert (forward.params["reverse"], backward.params["reverse"]) == (False, True)
    assert {form.shape for form in forward.results} <= {(3, 5), (1000, 3, 5)}
    assert len(forward.results) <= 3


def test_a_product_costs_two_more_and_no_transposes():
    ops = Ops(accy.value_and_grad(lambda x, w: accy.sum(accy.tanh(x @ w)), (0, 1)), f32(3, 4), f32(4, 5))
    assert [len(ops.named(name)) for name in ("dot_general", "tanh", "transpose")] == [3, 1, 0]


def test_gathers_in_a_loop_add_into_one_table():
    def loss(table, ids):
        return accy.scan(lambda total, i: (total + table[i].sum(), None), 0.0, ids)[0]

    ops = Ops(accy.grad(loss), f32(1000, 4), accy.spec(accy.int32, (50,)))
    in_loop = [op for op in ops.seen if op.repeats == 50 and op.results[0].shape == (1000, 4)]
    assert [op.name for op in in_loop] == ["scatter"]


def test_adjacent_slices_become_one_concatenation():
    ops = Ops(accy.grad(lambda x: accy.sum(x[:, :2] * x[:, 2:4] * x[:, 4:])), f32(3, 6))
    assert (len(ops.named("concatenate")), ops.named("pad")) == (1, [])


def test_checkpoint_lowers_peak_memory():
    def block(x, w):
        for _ in range(6):
            x = accy.tanh(x @ w)
        return x

    def arena_bytes(block):
        def loss(w, x):
            for _ in range(6):
                x = block(x, w)
            return accy.sum(x)

        program = tracing.trace(accy.grad(loss), f32(64, 64), f32(4096, 64)).program
        return plan_program(program, get_device("cpu").target).arena_bytes

    assert arena_bytes(accy.checkpoint(block)) < arena_bytes(block) / 2


def test_an_unused_carry_gets_no_derivative():
    def loss(x):
        return accy.fori_loop(0, 2, lambda i, c: (c[0] * 2, accy.sqrt(c[1] + c[0])), (x, 0.0))

    with accy.default_device("reference"):
        assert accy.grad(loss, has_aux=True)(0.0)[0] == 4


def test_a_long_program_needs_no_deep_recursion():
    def chain(x):
        for _ in range(2000):
            x = accy.sin(x)
        return x

    values = [1.0]
    for _ in range(2000):
        values.append(np.sin(values[-1]))
    with accy.default_device("reference"):
        np.testing.assert_allclose(accy.vmap(accy.grad(chain))(np.ones(2)), np.prod(np.cos(values[:-1])))
