import numpy as np
import pytest

import accy
from accy import optim
from accy.base.errors import DTypeError, ShapeError

START, *GRADIENTS = np.random.default_rng(0).normal(size=(5, 7)).astype(np.float32)


def run(optimizer, params, gradients):
    state = optimizer.init(params)
    for gradient in gradients:
        params, state = optimizer.step(gradient, state, params)
    return params, state


def adamw_by_hand(x, rates, decay):
    mean = square = 0
    for t, (g, rate) in enumerate(zip(GRADIENTS, rates, strict=True), 1):
        mean, square = 0.9 * mean + 0.1 * g.astype(float), 0.999 * square + 0.001 * g.astype(float) ** 2
        x = x * (1 - rate * decay) - rate * mean / (1 - 0.9**t) / (np.sqrt(square / (1 - 0.999**t)) + 1e-8)
    return x


def test_adamw_with_a_schedule_and_a_mask(device):
    optimizer = optim.adamw(lambda step: 0.1 / (step + 1), weight_decay=0.5, mask={"w": True, "b": False})
    x = accy.asarray(START, device=device)
    params, _ = run(optimizer, {"w": x, "b": x}, [{"w": g, "b": g} for g in GRADIENTS])
    rates = 0.1 / np.arange(1, 5)
    np.testing.assert_allclose(params["w"], adamw_by_hand(START, rates, 0.5), atol=1e-6)
    np.testing.assert_allclose(params["b"], adamw_by_hand(START, rates, 0), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {}),
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    ],
)
def test_steps_are_pytorchs(name, options):
    torch = pytest.importorskip("torch")
    theirs = torch.tensor(START)
    optimizer = getattr(torch.optim, name)([theirs], 0.1, **options)
    for gradient in GRADIENTS:
        theirs.grad = torch.tensor(gradient)
        optimizer.step()
    ours, _ = run(
        getattr(optim, name.lower())(0.1, **options), accy.asarray(START, device="reference"), GRADIENTS
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_half_parameters_keep_steps_too_small_for_them(device):
    ones = accy.ones(3, dtype=accy.bfloat16, device=device)
    params, state = run(optim.sgd(2**-10), ones, [ones] * 16)
    assert (params.dtype, state["slots"]["master"].dtype) == (accy.bfloat16, accy.float32)
    assert params.tolist() == [1 - 2**-6] * 3


def test_clip_by_global_norm():
    with accy.default_device("reference"):
        grads = [accy.asarray([300.0], dtype=accy.float16), accy.asarray([0.0, 400.0])]
        assert [x.tolist() for x in optim.clip_by_global_norm(grads, 125)] == [[75], [0, 100]]
        assert [x.tolist() for x in optim.clip_by_global_norm(grads, 1000)] == [[300], [0, 400]]
        assert optim.clip_by_global_norm(accy.zeros(1), 1).tolist() == [0]


def test_warmup_cosine():
    with accy.default_device("reference"):
        rates = optim.warmup_cosine(2.0, 10, 110, end=1.0)(np.array([0, 5, 10, 60, 110, 500]))
    np.testing.assert_allclose(rates, [0, 1, 2, 1.5, 1, 1], rtol=1e-6)


def test_mistakes():
    with accy.default_device("reference"):
        with pytest.raises(DTypeError, match=r"int64\[3\]"):
            optim.sgd(0.1).init([np.arange(3)])
        with pytest.raises(ShapeError, match=r"float32\[7\] got the gradient float32\[1\]"):
            run(optim.sgd(0.1), START, [START[:1]])
