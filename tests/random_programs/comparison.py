"""Compares a device with the reference, and cuts a Program on which they differ down to a few ops.

For a long run: `python -m tests.random_programs.comparison cpu 0 10000`.
"""

import dataclasses
import faulthandler
import sys
import traceback

import numpy as np

from accy.backends import get_device
from accy.base import dtypes
from accy.base.elementwise import ELEMENTWISE
from accy.compiler import compile_program
from accy.tensor.node import Type
from accy.tensor.program import Program, record
from accy.tensor.reference import Reference
from accy.transforms.dependence import replay, upstream

from .generator import Case, random_case
from .processors import guarded_device

EXACT = {"negative", "abs", "floor", "ceil", "trunc", "round", "copysign", "nextafter"}
SUMS = {"reduce", "cumulative", "scatter", "dot_general"}
NOISY_RUNS = 16


def epsilon(dtype):
    return float(dtypes.ml_dtypes.finfo(dtype).eps)


class Noisy(Reference):
    """Rounds as badly as a device may. Runs with the same seed and opposite signs err in opposite ways."""

    def __init__(self, symbols, seed, sign):
        super().__init__(symbols)
        self.rng, self.sign = np.random.default_rng(seed), sign

    def evaluate(self, node, *operands):
        value = super().evaluate(node, *operands)
        if node.op in ("equal", "not_equal") and self.sign > 0 and operands[0].dtype in dtypes.FLOATS:
            close = np.isclose(*(x.astype(float) for x in operands), 32 * epsilon(operands[0].dtype), 0)
            return np.asarray(close if node.op == "equal" else ~close)
        if node.op not in SUMS | ELEMENTWISE.keys() or node.op in EXACT or node.dtype not in dtypes.FLOATS:
            return value
        how = node.params.get("combine", node.op)
        size = abs(value.astype(float))
        if how == "dot_general" or (node.op in SUMS and how == "add"):
            magnitudes = [abs(x) if x.dtype in dtypes.FLOATS else x for x in operands]
            size = super().evaluate(node, *magnitudes).astype(float)
            if (
                node.op in ("scatter", "cumulative") and node.dtype not in dtypes.HALVES
            ):  # These may run in order.
                size *= 1 + min(operands[-1].size / 64, 100)
        elif node.op in SUMS and how == "multiply":
            size *= operands[0].size ** 0.5
        elif node.op in ("lgamma", "digamma"):
            size += 1
        elif how in ("maximum", "minimum", None):
            size = np.zeros_like(size)
        direction = self.sign * self.rng.choice([-1.7, -1, 1, 1.7], value.shape)
        with np.errstate(all="ignore"):
            error = np.nan_to_num(size, posinf=0) * max(
                epsilon(node.dtype), 8 * epsilon(dtypes.widened(node.dtype))
            )
            noisy = value.astype(float) + direction * error
            return np.where((noisy == 0) | np.isnan(noisy), np.copysign(noisy, direction), noisy).astype(
                node.dtype
            )


def distance(a, b):
    """Elementwise: 0 where they agree, NaNs included, and infinite where only one is finite."""
    with np.errstate(all="ignore"):
        same = (a == b) | ((a != a) & (b != b))
        gap = abs(a.astype(float) - b.astype(float)) if a.dtype in dtypes.FLOATS else np.inf
        return np.where(same, 0, np.where(np.isnan(gap), np.inf, gap))


def disagreement(case, results):
    """How `results` differ from the reference by more than rounding explains, if they do."""
    expected = Reference(case.symbols).run(case.program, case.arguments)
    gaps = [distance(a, b) for a, b in zip(results, expected, strict=True)]
    for run in range(NOISY_RUNS):
        if not any(gap.any() for gap in gaps):
            break
        noisy = Noisy(case.symbols, run // 2, (-1) ** run).run(case.program, case.arguments)
        for gap, a, b in zip(gaps, noisy, expected, strict=True):
            rounding = (
                4 * epsilon(b.dtype) * np.nan_to_num(abs(b.astype(float)), posinf=0)
                if b.dtype in dtypes.FLOATS
                else 0
            )
            gap[gap / 4 <= distance(a, b) + rounding / 4] = 0
    for at, gap in enumerate(gaps):
        if gap.any():
            where = tuple(map(int, np.argwhere(gap)[0]))
            return (
                f"result {at} differs in {np.count_nonzero(gap)} of {gap.size} elements, "
                f"first at {where}: {results[at][where]} for {expected[at][where]}"
            )
    return None


def device_named(name):
    """As well as accy's devices, there are "guarded-native", "guarded-avx2" and the like."""
    return guarded_device(name.removeprefix("guarded-")) if name.startswith("guarded-") else get_device(name)


def failure(case, device_name):
    """What goes wrong when `case` runs on a device, if anything."""
    device, program, known = device_named(device_name), case.program, Reference(case.symbols).known
    storages = [device.upload(x) for x in case.arguments]
    try:
        executable = compile_program(program, device, donated=case.donated)
        outputs = executable(storages, [case.symbols[symbol] for symbol in program.symbols])
        results = [
            device.download(s, y.dtype, known(y.shape)) for s, y in zip(outputs, program.results, strict=True)
        ]
    except Exception:
        return traceback.format_exc(limit=-4)
    for at, (storage, x) in enumerate(zip(storages, case.arguments, strict=True)):
        if at not in case.donated and distance(device.download(storage, x.dtype, x.shape), x).any():
            return f"argument {at} was overwritten"
    return disagreement(case, results)


def cut(case, results, opened=None):
    """The part of `case` that gives `results`, in which the node `opened` is one more parameter."""
    program = case.program
    values = dict(zip(program.parameters, case.arguments, strict=True))
    if opened:
        prefix = Program(program.parameters, tuple(upstream([opened], values)), (opened,))
        values[opened] = Reference(case.symbols).run(prefix, case.arguments)[0]
    used = {*results, *(x for node in upstream(results, values) for x in node.operands)}
    inputs = [x for x in values if x in used]
    smaller = record(
        lambda *nodes: replay(results, dict(zip(inputs, nodes, strict=True))), [x.type for x in inputs]
    )
    donated = {program.parameters[at] for at in case.donated}
    return Case(
        smaller, [values[x] for x in inputs], case.symbols, frozenset(map(inputs.index, donated & used))
    )


def smaller_cases(case):
    results = case.program.results
    nodes = [node for node in case.program.nodes if isinstance(node.types, Type)]
    if case.donated:
        yield dataclasses.replace(case, donated=frozenset())
    yield from (cut(case, [node]) for node in nodes if (node,) != results)
    if len(results) > 1:
        yield from (cut(case, results[:at] + results[at + 1 :]) for at in range(len(results)))
    yield from (cut(case, results, node) for node in reversed(nodes) if node.operands and node not in results)


def report(case, device_name):
    """The smallest failing case that can be cut from `case`, and its failure."""
    while smaller := next((c for c in smaller_cases(case) if failure(c, device_name)), None):
        case = smaller
    return (
        f"{case.program}\nsymbols {case.symbols}, donated {set(case.donated)}\n{failure(case, device_name)}"
    )


def main(device_name, start, stop):
    faulthandler.enable()
    failed = 0
    for seed in range(int(start), int(stop)):
        print(f"seed {seed}", end="\r", file=sys.stderr, flush=True)
        if failure(case := random_case(seed), device_name):
            failed += 1
            print(f"seed {seed} fails on {device_name}:\n{report(case, device_name)}\n", flush=True)
    print(f"{failed} of {int(stop) - int(start)} programs failed on {device_name}")
    return min(failed, 1)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
