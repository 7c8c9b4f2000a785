"""accy: a tensor compiler for NumPy-style Python. This module is also its array API namespace."""

import importlib
import typing
from math import e, inf, nan, pi

from numpy import dtype, floating, inexact, integer, ndim, number, shape, signedinteger, size, unsignedinteger

from accy.array import methods
from accy.array.context import ScalarType, default_device, default_dtype, devices, precision
from accy.array.core import Array
from accy.array.functions.arranging import (
    append,
    apply_along_axis,
    argwhere,
    array_split,
    atleast_1d,
    atleast_2d,
    column_stack,
    diag_indices,
    dstack,
    flatnonzero,
    fliplr,
    flipud,
    indices,
    ix_,
    rot90,
    select,
    tri,
    tril_indices,
    triu_indices,
)
from accy.array.functions.creation import (
    arange,
    array,
    asarray,
    astype,
    block_until_ready,
    eye,
    full,
    full_like,
    identity,
    linspace,
    logspace,
    meshgrid,
    ones,
    ones_like,
    to_device,
    tril,
    triu,
    zeros,
    zeros_like,
)
from accy.array.functions.datatypes import NamespaceInfo, can_cast, finfo, iinfo, isdtype, issubdtype
from accy.array.functions.dlpack import from_dlpack
from accy.array.functions.elementwise import (
    abs,
    acos,
    acosh,
    add,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bitcast,
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    cbrt,
    ceil,
    clip,
    copysign,
    cos,
    cosh,
    deg2rad,
    digamma,
    divide,
    equal,
    erf,
    erfc,
    erfinv,
    exp,
    exp2,
    expm1,
    floor,
    floor_divide,
    fmax,
    fmin,
    fmod,
    greater,
    greater_equal,
    heaviside,
    hypot,
    isclose,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    lgamma,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    nan_to_num,
    negative,
    nextafter,
    not_equal,
    positive,
    pow,
    rad2deg,
    reciprocal,
    remainder,
    round,
    rsqrt,
    sigmoid,
    sign,
    signbit,
    sin,
    sinc,
    sinh,
    sqrt,
    square,
    subtract,
    tan,
    tanh,
    trunc,
    xlogy,
)
from accy.array.functions.indexing import dynamic_slice, dynamic_update_slice, take, take_along_axis
from accy.array.functions.manipulation import (
    broadcast_arrays,
    broadcast_shapes,
    broadcast_to,
    concat,
    expand_dims,
    flip,
    hstack,
    matrix_transpose,
    moveaxis,
    pad,
    permute_dims,
    ravel,
    repeat,
    reshape,
    roll,
    split,
    squeeze,
    stack,
    swapaxes,
    tile,
    unstack,
    vstack,
)
from accy.array.functions.products import (
    contract,
    diag,
    diagonal,
    dot,
    einsum,
    inner,
    kron,
    matmul,
    outer,
    tensordot,
    vecdot,
)
from accy.array.functions.reductions import (
    all,
    allclose,
    any,
    argmax,
    argmin,
    array_equal,
    count_nonzero,
    cumprod,
    cumsum,
    cumulative_max,
    cumulative_min,
    cumulative_prod,
    cumulative_sum,
    diff,
    max,
    mean,
    min,
    prod,
    std,
    sum,
    var,
)
from accy.array.functions.samples import convolve, correlate, digitize, gradient, interp, polyval, trapezoid
from accy.array.functions.segments import bincount, histogram, segment_max, segment_min, segment_sum
from accy.array.functions.selection import (
    argsort,
    compact,
    median,
    nonzero,
    searchsorted,
    sort,
    top_k,
    unravel_index,
    where,
)
from accy.array.functions.sets import isin, unique, unique_all, unique_counts, unique_inverse, unique_values
from accy.array.functions.statistics import (
    average,
    corrcoef,
    cov,
    nanmax,
    nanmean,
    nanmin,
    nanstd,
    nansum,
    nanvar,
    percentile,
    ptp,
    quantile,
)
from accy.array.functions.stencil import stencil
from accy.array.jit import jit
from accy.array.launch import launch
from accy.array.promotion import result_type
from accy.array.tracing import spec
from accy.array.transforms.autodiff import (
    grad,
    hessian,
    jacfwd,
    jacrev,
    jvp,
    linearize,
    stop_gradient,
    value_and_grad,
    vjp,
)
from accy.array.transforms.control import cond, fori_loop, map, scan, switch, while_loop
from accy.array.transforms.custom import checkpoint, custom_jvp, custom_vjp
from accy.array.transforms.debug import debug_nans, debug_print
from accy.array.transforms.program import Interpreter, Op, Program, load, trace
from accy.array.transforms.vmap import vmap
from accy.backends import empty_cache
from accy.base.errors import AccyError, KernelError

__version__ = "0.1.0"
__array_api_version__ = methods.API_VERSIONS[-1]
__array_namespace_info__ = NamespaceInfo

bool = bool_ = ScalarType("bool")
int8, int16, int32, int64 = (ScalarType(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (ScalarType(f"uint{bits}") for bits in (8, 16, 32, 64))
float16, bfloat16, float32, float64 = (
    ScalarType(name) for name in ("float16", "bfloat16", "float32", "float64")
)
newaxis = None

# NumPy's names for the same things.
ndarray, transpose, concatenate, power, mod, absolute = Array, permute_dims, concat, pow, remainder, abs
arcsin, arccos, arctan, arctan2, arcsinh, arccosh, arctanh = asin, acos, atan, atan2, asinh, acosh, atanh
invert, left_shift, right_shift = bitwise_invert, bitwise_left_shift, bitwise_right_shift
amax, amin, true_divide, rint, around, fabs = max, min, divide, round, round, abs
radians, degrees, bitwise_not, copy, promote_types = deg2rad, rad2deg, bitwise_invert, array, result_type

# And JAX's.
jacobian, remat = jacrev, checkpoint

# Nothing is left uninitialised, and there are no complex numbers.
empty, empty_like = zeros, zeros_like
real = conj = positive
imag = zeros_like

methods.install()

_SUBJECTS = (
    "catalog",
    "distributed",
    "image",
    "kernel",
    "linalg",
    "nn",
    "optim",
    "random",
    "sparse",
    "spatial",
    "torch",
    "tree",
)


_LATE = {"cross": "linalg", "explain": "inspection", "profile": "inspection", "tune": "array.tuning"}


def __getattr__(name: str) -> typing.Any:
    """Imports `accy.nn`, the other subjects and a few functions when they are first used."""
    if name in _LATE:
        return getattr(importlib.import_module(f"accy.{_LATE[name]}"), name)
    if name not in _SUBJECTS:
        raise AttributeError(f"module 'accy' has no attribute {name!r}")
    return importlib.import_module(f"accy.{name}")


def __dir__() -> list[str]:
    """`accy.torch` is left out, as whatever looks at every name would import PyTorch."""
    return sorted({*globals(), *_LATE, *_SUBJECTS} - {"torch"})
