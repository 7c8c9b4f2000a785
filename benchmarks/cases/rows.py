"""Work that memory limits: losses, norms and their gradients, activations, reductions and copies."""

import numpy as np

from benchmarks.case import case
from benchmarks.cases import dense
from benchmarks.cases.dense import EPS, ROWS

# NumPy and CuPy make a pass for each step, so they are timed only where there is one step.
FUSING = {"libraries": ("accy", "torch", "torch.compile", "jax"), "answer": "torch"}
HALF = FUSING | {"dtype": "bfloat16"}
LOGITS = {"small": (64, 1000), "large": (512, 32_000), "large_on_gpu": (4096, 50_257)}
TABLE = {"small": (1000, 64, 256), "large": (32_000, 512, 32_768), "large_on_gpu": (50_257, 1024, 65_536)}


def pulled_back(lib, function):
    """From the operands of `function` and a cotangent, to its result and the gradient of each operand."""

    def gradients(*arrays):
        result, back = lib.transforms.vjp(function, *arrays[:-1])
        return result, *back(arrays[-1])

    return gradients


@case("cross_entropy_bfloat16", **LOGITS | HALF | {"large_on_gpu": (2048, 128_256)})
@case(**LOGITS | FUSING)
def cross_entropy(lib, rows, classes):
    """The summed loss, and its gradient."""

    def jax(logits, labels):
        wide = logits.astype("float32")
        return (lib.nn.logsumexp(wide, -1) - lib.xp.take_along_axis(wide, labels[:, None], -1)[:, 0]).sum()

    def torch(logits, labels):
        return lib.transforms.grad_and_value(lib.functional.cross_entropy)(logits, labels, reduction="sum")[
            ::-1
        ]

    def with_gradient(loss):
        return lambda *arrays: lib.transforms.value_and_grad(loss)(*arrays)

    return lib.work(
        lib.normal(rows, classes),
        lib.integers(classes, rows),
        accy=with_gradient(lambda logits, labels: lib.nn.cross_entropy(logits, labels, reduction="sum")),
        torch=torch,
        jax=with_gradient(jax),
    )


@case("softmax_bfloat16", **ROWS | HALF)
@case("softmax_short_rows", small=(1000, 4), large=(2**22, 4), large_on_gpu=(2**24, 4), **FUSING)
@case("softmax_long_rows", small=(2, 2**15), large=(16, 2**20), large_on_gpu=(64, 2**20), **FUSING)
def softmax_of_other_rows(lib, rows, columns):
    return dense.softmax(lib, rows, columns)


@case(**ROWS | FUSING | {"large_on_gpu": (4096, 16384)})
def softmax_columns(lib, rows, columns):
    return lib.work(
        lib.normal(rows, columns), generic=lambda x: lib.nn.softmax(x, axis=0), torch=lambda x: x.softmax(0)
    )


@case(dtype="float16", **ROWS | FUSING)
def log_softmax_float16(lib, rows, columns):
    return lib.work(
        lib.normal(rows, columns), generic=lambda x: lib.nn.log_softmax(x), torch=lambda x: x.log_softmax(-1)
    )


@case("residual_rms_norm_bfloat16", **ROWS | HALF)
@case(**ROWS | FUSING)
def residual_rms_norm(lib, rows, columns):
    def jax(x, weight):
        return x * lib.jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + EPS) * weight

    norm = {
        "accy": lambda x, weight: lib.nn.rms_norm(x, weight, eps=EPS),
        "torch": lambda x, weight: lib.functional.rms_norm(x, (columns,), weight, EPS),
        "jax": jax,
    }[lib.family]
    arrays = lib.normal(rows, columns), lib.normal(rows, columns), lib.normal(columns)
    return lib.work(*arrays, generic=lambda x, residual, weight: (total := x + residual, norm(total, weight)))


@case(**ROWS | FUSING)
def layer_norm_backward(lib, rows, columns):
    norm = {
        "accy": lambda x, weight, bias: lib.nn.layer_norm(x, weight, bias),
        "torch": lambda x, weight, bias: lib.functional.layer_norm(x, (columns,), weight, bias),
        "jax": lambda x, weight, bias: lib.nn.standardize(x, epsilon=EPS) * weight + bias,
    }[lib.family]
    arrays = lib.normal(rows, columns), lib.normal(columns), lib.normal(columns), lib.normal(rows, columns)
    return lib.work(*arrays, generic=pulled_back(lib, norm))


@case(**ROWS | HALF)
def bias_gelu_bfloat16(lib, rows, columns):
    return lib.work(
        lib.normal(rows, columns),
        lib.normal(columns),
        generic=lambda x, bias: lib.nn.gelu(x + bias, approximate=False),
        torch=lambda x, bias: lib.functional.gelu(x + bias),
    )


@case(**ROWS | HALF)
def swiglu_backward_bfloat16(lib, rows, columns):
    nn = lib.functional if lib.family == "torch" else lib.nn
    arrays = (lib.normal(rows, columns) for _ in range(3))
    return lib.work(*arrays, generic=pulled_back(lib, lambda gate, value: nn.silu(gate) * value))


@case(small=(2**14,), large=(2**24,), large_on_gpu=(2**26,), **FUSING)
def axpy(lib, length):
    return lib.work(
        lib.normal(length),
        lib.normal(length),
        generic=lambda x, y: 1.5 * x + y,
        torch=lambda x, y: y.add(x, alpha=1.5),
    )


@case("sum_columns_float64", dtype="float64", **ROWS)
@case(**ROWS)
def sum_columns(lib, rows, columns):
    return lib.work(lib.normal(rows, columns), generic=lambda x: x.sum(0))


@case(small=(8, 16, 100), large=(64, 128, 2000), large_on_gpu=(128, 256, 2000))
def max_outer_axes(lib, batch, channels, places):
    return lib.work(
        lib.normal(batch, channels, places), generic=lambda x: x.max((0, 2)), torch=lambda x: x.amax((0, 2))
    )


@case(**ROWS)
def argmax_rows(lib, rows, columns):
    return lib.work(lib.normal(rows, columns), generic=lambda x: x.argmax(-1))


def permuted(lib, shape, axes):
    return lib.work(
        lib.normal(*shape),
        generic=lambda x: x.transpose(axes),
        numpy=lambda x: lib.xp.ascontiguousarray(x.transpose(axes)),
        torch=lambda x: x.permute(axes).contiguous(),
    )


@case("transpose_bfloat16", **ROWS | HALF)
@case(**ROWS)
def transpose(lib, rows, columns):
    return permuted(lib, (rows, columns), (1, 0))


@case(small=(2, 16, 14), large=(32, 128, 56), large_on_gpu=(128, 128, 56))
def channels_last(lib, batch, channels, side):
    return permuted(lib, (batch, channels, side, side), (0, 2, 3, 1))


@case(**TABLE)
def embedding(lib, entries, width, count):
    return lib.work(
        lib.normal(entries, width),
        lib.integers(entries, count),
        accy=lambda table, ids: lib.nn.embedding(table, ids),
        generic=lambda table, ids: table[ids],
        torch=lambda table, ids: lib.functional.embedding(ids, table),
    )


@case(**TABLE | FUSING)
def embedding_gradient(lib, entries, width, count):
    def gradient(ids, cotangent):
        look_up = lib.nn.embedding if lib.family == "accy" else lambda table, ids: table[ids]
        table = lib.xp.zeros((entries, width), dtype=np.float32)
        return lib.transforms.vjp(lambda table: look_up(table, ids), table)[1](cotangent)[0]

    return lib.work(
        lib.integers(entries, count),
        lib.normal(count, width),
        generic=gradient,
        torch=lambda ids, cotangent: cotangent.new_zeros(entries, width).index_add_(0, ids, cotangent),
    )
