"""Every public function on its own, eagerly and under `jit`. The small size shows the cost of a call.

The functions are listed in functions.txt, as expressions that each library evaluates in its own namespace.
"""

import ast
import contextlib
import functools
import importlib
import math
import re
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from benchmarks.case import Work, case

SIZES = {"small": (8, 8), "large": (2048, 2048)}
PEERS = ("numpy", "torch", "jax")


def matrices(rng, rows, columns):
    """A stack of 8 × 8 matrices that are positive definite."""
    noise = rng.uniform(0, 0.05, (-(-rows * columns // 64), 8, 8))
    return np.eye(8) + noise + noise.swapaxes(1, 2)


# Each takes a generator, and the numbers of rows and columns.
OPERANDS = {
    **dict.fromkeys(["x", "y"], lambda rng, r, c: rng.uniform(0.05, 0.95, (r, c))),
    **dict.fromkeys(["m", "n"], lambda rng, r, c: rng.random((r, c)) < 0.5),
    **dict.fromkeys(["i", "j"], lambda rng, r, c: rng.integers(1, 30, (r, c))),
    "z": lambda rng, r, c: rng.standard_normal((r, c)),
    "big": lambda rng, r, c: rng.uniform(1, 20, (r, c)),
    "flat": lambda rng, r, c: rng.random(r * c),
    "row": lambda rng, r, c: rng.random(c),
    "column": lambda rng, r, c: rng.random(r),
    "ascending": lambda rng, r, c: np.sort(rng.random(c)),
    "taps": lambda rng, r, c: rng.random(5),
    "window": lambda rng, r, c: rng.random((3, 3)),
    "points": lambda rng, r, c: rng.random((r * c // 3, 3)),
    "images": lambda rng, r, c: rng.random((-(-r // 256), 8, min(r, 32), c)),
    "filters": lambda rng, r, c: rng.random((8, 8, 3, 3)),
    "matrices": matrices,
    "lower": lambda *given: np.tril(matrices(*given)),
    "few": lambda rng, r, c: np.arange(0, 20, 3),
    "ids": lambda rng, r, c: rng.integers(30, size=r * c),
    "rows": lambda rng, r, c: rng.integers(r, size=r),
    "columns": lambda rng, r, c: rng.integers(c, size=c),
    "labels": lambda rng, r, c: rng.integers(c, size=r),
    "picks": lambda rng, r, c: rng.integers(c, size=(r, c)),
    "places": lambda rng, r, c: rng.integers(r * c, size=r * c),
    "words": lambda rng, r, c: rng.integers(2**32, size=(r * c // 4, 4), dtype=np.uint32),
}

# Where a library's functions are, in the order of search; and what it calls those that have other names.
MODULES = {
    "accy": "accy accy.nn",
    "numpy": "numpy scipy.special scipy",
    "cupy": "cupy cupyx.scipy.special cupyx.scipy",
    "torch": "torch.nn.functional torch torch.special",
    "jax": "jax.numpy jax.nn jax.scipy.special jax.scipy.linalg jax.lax jax.ops jax",
}
RENAMED = {
    "numpy": "lgamma:gammaln sigmoid:expit log_sigmoid:log_expit concat:concatenate",
    "torch": """max:amax min:amin equal:eq bitwise_invert:bitwise_not log_sigmoid:logsigmoid
        repeat:repeat_interleave expand_dims:unsqueeze permute_dims:permute take_along_axis:take_along_dim
        broadcast_arrays:broadcast_tensors""",
}


@dataclass(frozen=True)
class Function:
    """A line of the table."""

    section: str
    expression: str
    own: dict[str, str]
    """The expressions of the libraries that write it differently."""

    @property
    def answer(self):
        """The library that the others are checked against. CuPy lacks too many functions to be it."""
        if self.section == "draws":
            return "accy"
        return "torch" if self.section == "networks" else "numpy.host"


def read_table():
    section, table = "", {}
    for line in Path(__file__).with_suffix(".txt").read_text("utf-8").splitlines():
        if line.startswith("["):
            section = line.strip("[]")
        elif line and not line.startswith("#"):
            first, *others = line.split(" ; ")
            name, _, expression = first.rpartition(" = ")
            spellings = [other.split(": ", 1) for other in others]
            own = {library: text for libraries, text in spellings for library in libraries.split(", ")}
            table[name or re.search(r"(\w+)\(", expression)[1]] = Function(section, expression, own)
    return table


def dense(x):
    if isinstance(x, tuple | list):
        return [*map(dense, x)]
    return x.copy() if hasattr(x, "copy") else x.contiguous()


def assigned(x, index, values):
    x = x.copy() if hasattr(x, "copy") else x.clone()
    x[index] = values
    return x


def at(ufunc, x, index, values):
    ufunc.at(x := x.copy(), index, values)
    return x


def lookup(lib, name, rows, columns):
    """What `name` stands for in an expression of this library's, or None."""
    local = {"R": rows, "C": columns, "N": rows * columns, "inf": math.inf, "slice": slice}
    local |= {"assigned": assigned, "at": at}
    if name == "rng":
        return lib.xp.random.default_rng(0)
    name = dict(pair.split(":") for pair in RENAMED.get(lib.family, "").split()).get(name, name)
    modules = MODULES["cupy" if lib.xp.__name__ == "cupy" else lib.family].split()
    places = [SimpleNamespace(**local), *map(importlib.import_module, modules)]
    return next((getattr(place, name) for place in places if hasattr(place, name)), None)


def operand(lib, name, rows, columns):
    if name == "key":
        return lib.xp.random.key(0, device=lib.device) if lib.family == "accy" else lib.jax.random.PRNGKey(0)
    return lib.array(OPERANDS[name](lib.rng, rows, columns))


def names_in(expression):
    """The variables that an expression reads, in a fixed order."""
    nodes = [node for node in ast.walk(ast.parse(expression)) if isinstance(node, ast.Name)]
    stored = {node.id for node in nodes if isinstance(node.ctx, ast.Store)}
    return sorted({node.id for node in nodes} - stored)


def work(function, lib, rows, columns):
    expression = function.own.get(lib.xp.__name__, function.own.get(lib.family, function.expression))
    if expression == "-":
        return None
    operands = [name for name in names_in(expression) if name in OPERANDS or name == "key"]
    known = {name: lookup(lib, name, rows, columns) for name in names_in(expression) if name not in operands}
    if any(x is None for x in known.values()):
        return None
    if function.section == "views" and lib.family in ("numpy", "torch"):
        expression, known["dense"] = f"dense({expression})", dense
    call = eval(f"lambda {', '.join(operands)}: {expression}", known)
    if lib.family == "jax" and {"i", "j", "arange", "indices"} & {*names_in(expression)}:
        lib.jax.config.update("jax_enable_x64", True)  # Its integers would be half as wide as the others'.
    arrays = [operand(lib, name, rows, columns) for name in operands]
    if function.section == "eager":
        return Work(functools.partial(call, *arrays), sum(x.nbytes for x in arrays))
    made = lib.work(*arrays, generic=call)
    return made if operands or lib.device == "cpu" else Work(functools.partial(placed, lib, made.call))


def placed(lib, call):
    """A call with no operand to tell it the device."""
    scope = {"accy": "default_device", "torch": "device"}.get(lib.family)
    with getattr(lib.xp, scope)(lib.device) if scope else contextlib.nullcontext():
        return call()


def register(name, function):
    checked = {"checked": lambda result: np.zeros(0)} if function.section == "draws" else {}
    for way, subject in ("eager", "accy.eager"), ("jit", "accy"):
        if way == "eager" or function.section != "eager":

            @case(f"{way}_{name}", libraries=(subject, *PEERS), answer=function.answer, **SIZES, **checked)
            def timed(lib, rows, columns):
                return work(function, lib, rows, columns)


def descending(lib, rows, columns, ours, theirs):
    """Steps of an optimiser, which update its state and the parameters in place."""
    weights, gradient = lib.normal(rows, columns), lib.normal(rows, columns)
    if lib.family == "torch":
        weights.grad, optimizer = gradient, theirs([weights])
        return Work(lambda: optimizer.step() or weights[:2], weights.nbytes)

    def step(carried, gradient):
        weights, state = ours(lib.xp.optim).step(gradient, carried[1], carried[0])
        return (weights, state), weights[:2]

    return Work(lib.carrying(step, (weights, ours(lib.xp.optim).init(weights)), gradient), weights.nbytes)


@case(libraries=("accy", "torch"), answer="torch", **SIZES)
def jit_sgd(lib, rows, columns):
    return descending(
        lib,
        rows,
        columns,
        lambda optim: optim.sgd(optim.warmup_cosine(0.01, 0, 100, end=0.01), momentum=0.9),
        lambda weights: lib.xp.optim.SGD(weights, 0.01, momentum=0.9, fused=True),
    )


@case(libraries=("accy", "torch"), answer="torch", **SIZES)
def jit_adamw(lib, rows, columns):
    return descending(
        lib,
        rows,
        columns,
        lambda optim: optim.adamw(0.01),
        lambda weights: lib.xp.optim.AdamW(weights, 0.01, fused=True),
    )


TABLE = read_table()
for name, function in TABLE.items():
    register(name, function)
