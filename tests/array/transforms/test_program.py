import numpy as np
import pytest
from numpy.testing import assert_allclose

import accy

X = np.float32([0.5, -1.0, 2.0])


def looping(x):
    return accy.scan(lambda c, _: (accy.cond(c[0] > 0, accy.sin, accy.sin, c), None), x, length=4)[0]


class Counter(accy.Interpreter):
    def __init__(self):
        self.counts = {}

    def default(self, op, *operands):
        self.counts[op.name] = self.counts.get(op.name, 0) + op.repeats


def test_a_program_with_symbols_runs_at_any_length(device):
    program = accy.trace(lambda tree, scale: {"y": tree[0] * scale}, [accy.spec(accy.float32, ("n",))], 1.0)
    assert "float32[n]" in str(program)
    compiled = program.compile(device)
    for n in (0, 2, 3):
        assert_allclose(compiled([X[:n]], 2.0)["y"], 2 * X[:n])
    with pytest.raises(TypeError, match="must be float32"):
        compiled([X.astype(float)], 2.0)


def test_programs_can_be_transformed():
    program = accy.trace(lambda x: accy.sum(x * x), X)
    assert_allclose(accy.grad(program)(X), 2 * X)
    symbolic = accy.trace(lambda x: accy.mean(x * x), accy.spec(accy.float32, ("n",)))
    assert_allclose(accy.grad(symbolic)(X), 2 * X / 3, rtol=1e-6)


def test_layers_stack_and_reach_into_bodies():
    offset = accy.asarray(X)

    class Shifted(accy.Interpreter):
        def sin(self, op, x):
            return accy.cos(op(x)) + offset

    before, after = Counter(), Counter()
    program = accy.trace(looping, X).interpret(before, Shifted(), after)
    assert (before.counts["sin"], after.counts["sin"], after.counts["cos"]) == (8, 8, 8)
    assert "cos" not in before.counts
    expected = X
    for _ in range(4):
        expected = np.cos(np.sin(expected)) + X
    assert_allclose(program(X), expected, rtol=1e-5)


def test_a_composite_stays_unless_its_definition_changes():
    class Faster(accy.Interpreter):
        def exp(self, op, x):
            return x + 1

    program = accy.trace(accy.checkpoint(accy.exp), X)
    assert "checkpoint" in str(program.interpret(Counter()))
    assert_allclose(program.interpret(Faster())(X), X + 1)


def test_a_layer_must_keep_shapes():
    class Wrong(accy.Interpreter):
        def sin(self, op, x):
            return x[1:]

    with pytest.raises(ValueError, match=r"Wrong.sin must be float32\[3\]"):
        accy.trace(looping, X).interpret(Wrong())


def test_unrolling():
    program = accy.trace(looping, X)
    assert "scan" not in str(program.unroll())
    assert str(program.unroll(2)).count("= cond") == 2
    for unrolled in (program.unroll(), program.unroll(3)):
        assert_allclose(unrolled(X), program(X), rtol=1e-6)
