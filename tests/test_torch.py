import pytest

import accy
from accy import kernel as k

torch = pytest.importorskip("torch")
close = torch.testing.assert_close


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs cuda")
    return request.param


def gated(x, w, gain, *, approximate=False):
    return gain * accy.nn.gelu(x @ w, approximate=approximate), accy.argmax(x, axis=0)


def operands(place, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(shape, generator=generator).to(place, dtype).requires_grad_()
        for shape in ((5, 3), (3, 4))
    ]


def test_values_and_derivatives(place):
    op, (x, w) = accy.torch.wrap(gated), operands(place)
    y, at = op(x, w.T.contiguous().T, 2.0, approximate=True)
    close(y, 2 * torch.nn.functional.gelu(x @ w, approximate="tanh"))
    close(at, x.argmax(0))
    assert torch.autograd.gradcheck(lambda x, w: op(x, w, 0.5)[0], (x, w))
    assert torch.autograd.gradgradcheck(lambda x: op(x, w.detach(), 0.5)[0], (x,))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_under_torch_compile(place, backend, thorough):
    if backend == "inductor" and not thorough:
        pytest.skip("needs --thorough")
    op, (x, w) = accy.torch.wrap(gated), operands(place, torch.float32)

    def loss(x, w):
        return op(x.sin(), w, 3.0)[0].square().sum()

    compiled = torch.compile(loss, backend=backend, fullgraph=True)
    for rows in (x, x[:3]):
        close(torch.autograd.grad(compiled(rows, w), w), torch.autograd.grad(loss(rows, w), w))


def test_a_kernel(place):
    @k.define
    def axpy(out: k.Out, a: float, x: k.In, y: k.In):
        for i in k.parallel(out.shape[0]):
            out[i] = a * x[i] + y[i]

    x = torch.arange(9, dtype=torch.bfloat16, device=place)[1:]
    close(accy.torch.wrap(axpy)(x, 2.0, x, x), 3 * x)


def test_results_are_pytorchs_to_change(place):
    x = torch.ones(4, device=place)
    results = accy.torch.wrap(lambda x: (x, y := x + 1, y))(x)
    for y in results:
        y += 1
    assert [t[0].item() for t in (x, *results)] == [1, 2, 3, 3]


def test_errors_are_raised_at_once(place):
    with pytest.raises(IndexError):
        accy.torch.wrap(lambda x, at: x[at])(torch.ones(4, device=place), torch.tensor([4], device=place))
    with pytest.raises(TypeError, match="not in a container"):
        accy.torch.wrap(sum)((torch.ones(4, device=place),))


def test_on_a_side_stream_of_cuda(card):
    op = accy.torch.wrap(lambda x: x + 1)
    op(torch.zeros(2**24, device="cuda"))
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(2**24, device="cuda")
        for _ in range(50):
            torch.cuda._sleep(200_000)
            x = op(x + 1) + 1
        assert x.eq(150).all()
