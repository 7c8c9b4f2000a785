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


def test_torch_compile_tells_wrapped_functions_apart():
    ops, x = [accy.torch.wrap(lambda x, n=n: x + n) for n in range(10)], torch.zeros(2)
    apply = torch.compile(lambda op, x: op(x), backend="eager", fullgraph=True)
    for n, op in enumerate(ops):
        close(torch.compile(op, backend="eager", fullgraph=True)(x), x + n)
    for n, op in enumerate(ops[:3]):
        close(apply(op, x), x + n)


def test_static_ints_may_change_under_torch_compile():
    op = accy.torch.wrap(lambda x, shape, axis: x.reshape(shape).sum(axis))
    compiled = torch.compile(lambda x, n: op(x, (-1, x.shape[0]), n), backend="eager", fullgraph=True)
    for rows, axis in ((2, 0), (3, 1), (4, 0)):
        x = torch.arange(2.0 * rows).reshape(rows, 2)
        close(compiled(x, axis), x.reshape(-1, rows).sum(axis))


def test_the_backward_pass_has_the_settings_of_the_forward_one():
    op, x = accy.torch.wrap(lambda x: x * (accy.ones(()) / 3)), torch.ones((), dtype=torch.float64)
    assert op(x.requires_grad_()).item() != 1 / 3
    with accy.default_dtype(accy.float64):
        y = op(x)
    assert torch.autograd.grad(y, x)[0].item() == y.item() == 1 / 3


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_what_it_cannot_take_is_refused():
    op, x = accy.torch.wrap(lambda x, other=None: x * x), torch.ones(2)
    with pytest.raises(TypeError, match="forward mode"):
        torch.func.jvp(op, (x,), (x,))
    with pytest.raises(TypeError, match=r"tensors and hashable values.*ndarray"):
        op(x, x.numpy())
    with pytest.raises(TypeError, match="to_dense"):
        op(x.to_sparse())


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


def test_a_result_that_needs_a_gradient_may_be_changed_in_place():
    x = torch.ones(3, requires_grad=True)
    doubled, unused = accy.torch.wrap(lambda x: (2 * x, x * x))(x)
    doubled.mul_(3).sum().backward()
    assert x.grad.tolist() == [6, 6, 6] and unused.requires_grad


def test_a_trace_by_dispatch_sees_the_op():
    from torch.fx.experimental.proxy_tensor import make_fx

    op, x = accy.torch.wrap(lambda x: x * x), torch.ones(3, requires_grad=True)
    traced = make_fx(lambda x: torch.autograd.grad(op(x).sum(), x)[0])(x)
    close(traced(3 * x), 6 * x)
