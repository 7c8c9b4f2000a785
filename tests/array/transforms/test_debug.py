import inspect

import numpy as np
import pytest

import accy


def test_prints_run_in_order_each_time(capsys):
    def step(total, x):
        accy.debug_print("{{{name}}} {:.1f} {n}", x, name="x", n={"n": [total]})
        return total + 1, x * x

    f = accy.jit(accy.grad(lambda xs: accy.scan(step, 0, xs)[1].sum()))
    for _ in range(2):
        accy.block_until_ready(f(np.float32([1, 2])))
    assert capsys.readouterr().out == "{x} 1.0 {'n': [0]}\n{x} 2.0 {'n': [1]}\n" * 2


def test_only_active_lanes_print(capsys):
    def f(x):
        accy.cond(x > 1, lambda: accy.debug_print("{}", x), lambda: None)
        return x

    accy.block_until_ready(accy.vmap(f)(np.array([3, 1, 2])))
    assert capsys.readouterr().out == "3\n2\n"


def suspect(x):
    harmless = accy.where(x > 5, accy.log(x - 5), 0)
    norm = accy.sqrt(accy.sum(x * x))
    logs = accy.scan(lambda c, x: (c + accy.log1p(x), None), 0.0, x)[0]
    return 2 * (harmless.sum() + norm + logs)


def line_of(text):
    lines, first = inspect.getsourcelines(suspect)
    return f"{__file__}:{first + next(at for at, line in enumerate(lines) if text in line)}"


def test_debug_nans_names_the_line():
    jitted = accy.jit(suspect)
    assert np.isnan(jitted(np.float32([1, -2, 1])).item())
    with accy.debug_nans():
        assert np.isfinite(jitted(np.float32([1, 2, 1])).item())
        with pytest.raises(FloatingPointError, match="log1p made a NaN") as caught:
            jitted(np.float32([1, -2, 1]))
        assert str(caught.value).endswith(line_of("log1p"))
        with pytest.raises(FloatingPointError) as caught:
            accy.grad(suspect)(np.float32([0, 0, 0]))
        assert str(caught.value).endswith(line_of("x * x"))
        with pytest.raises(FloatingPointError, match="an argument held one"):
            accy.exp(np.float32([np.nan]))
