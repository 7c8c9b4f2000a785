"""Scaled dot-product attention, in memory that grows only with the length."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from accy.base import dtypes, extents
from accy.kernel.hardware import Target
from accy.library.attention import cpu, cpu_decoding, gpu, gpu_decoding, gpu_sweeps, softmax
from accy.library.attention.definition import merge
from accy.library.attention.query import SHORT, Attention, AttentionGradient, AttentionWithTotals
from accy.library.attention.softmax import Operands
from accy.library.family import Descriptor, Family, Instance, Problem, Unused, with_every_batch_axis
from accy.tensor import build
from accy.tensor import primitives as p
from accy.tensor.node import Node, Type

# Longer heads would not leave room for their tiles.
_LONGEST_DIM = 512

# On a GPU one launch beats three even where most of its tile is empty, unless the heads are short as well.
_SHORT_ON_GPU, _SHORT_HEAD = 4, 16


def _pose(
    kind: type[Attention],
    node: Node,
    *given: Node,
    causal: bool,
    masked: bool,
    hidden: float,
    strict: bool,
    batched: Sequence[Sequence[bool]] = (),
    batched_results: Sequence[Sequence[bool]] = (),
    **_: Any,
) -> Problem | None:
    if given[3].ndim or not all(map(all, batched_results)):
        return None
    assert isinstance(node.types, tuple)
    *batch, heads, queries = node.types[0].shape[:-1]
    operands = with_every_batch_axis(given, batched)
    operands[3] = given[3]  # The scale stays a scalar.
    q, v = operands[0], operands[2]
    lengths = extents.size(batch), heads, v.shape[-3], queries, v.shape[-2], q.shape[-1], v.shape[-1]
    query = kind(q.dtype, *lengths, causal, operands[4].dtype if masked else None, hidden, strict)
    if len(operands) < len(query.operands):  # The composite leaves out offsets of 0.
        operands.insert(4 + masked, build.full((query.batch,), 0, dtypes.int64))
    return Problem(query, operands)


@dataclass(frozen=True)
class _Body:
    """A kernel as an Instance's body. Equal ones are built once."""

    kernel: Callable[..., None]
    query: Attention

    def __call__(self, schedule: Any, *hooks: Any) -> None:
        count = len(hooks) - len(self.query.operands)
        sinks = [*hooks[:count], Unused(), Unused()]
        self.kernel(schedule, Operands(self.query, *hooks[count:]), *sinks[:3])


def _call(
    kernel: Callable[..., None],
    query: Attention,
    schedule: Any,
    results: Sequence[Type],
    *operands: Node,
    buffers: int = 0,
) -> list[Node]:
    reads, body = (schedule.reads(query) + (1,) * len(operands))[: len(operands)], _Body(kernel, query)
    name = f"attention_{kernel.__name__}"
    instance = Instance(name, body, schedule, tuple(results), reads, writes_rows=True, buffers=buffers)
    return build.results(p.custom_call(*operands, instance=instance))


def _stacked(parts: int, like: Type) -> Type:
    return Type(dtypes.widened(like.dtype), (parts * like.shape[0], *like.shape[1:]))


def _total(parts: int, like: Type, stacked: Node) -> Node:
    return build.convert(build.reduce(build.reshape(stacked, (parts, *like.shape)), "add", [0]), like.dtype)


def _summed(
    kernel: Callable[..., None], query: Attention, plan: Any, results: Sequence[Type], *operands: Node
) -> list[Node]:
    if plan.parts == 1:
        return _call(kernel, query, plan, results, *operands)
    found = _call(kernel, query, plan, [_stacked(plan.parts, x) for x in results], *operands)
    return [_total(plan.parts, like, x) for like, x in zip(results, found, strict=True)]


def _forward(kernel: Callable[..., None], query: Attention, schedule: Any, *operands: Node) -> list[Node]:
    """Where the queries are too few to fill the machine, parts of the keys are attended to side by side."""
    if schedule.parts == 1:
        return _call(kernel, query, schedule, query.results, *operands)
    results = [_stacked(schedule.parts, x) for x in (query.output, query.per_query, query.per_query)]
    parts = _call(kernel, replace(query, strict=False), schedule, results, *operands)
    out, *rest = merge(schedule.parts, query.strict, *parts)
    return [build.convert(out, query.dtype), *rest][: len(query.results)]


def _on_cpu(query: Attention, panels: cpu.Panels, target: Target, *operands: Node) -> list[Node]:
    if not isinstance(query, AttentionGradient):
        return _forward(cpu.forward, query, panels, *operands)
    of_q, *others = query.results
    results = [*others, _stacked(panels.parts, of_q)]
    *rest, copies = _call(cpu.backward, query, panels, results, *operands, buffers=1)
    return [_total(panels.parts, of_q, copies), *rest]


def _on_gpu(
    query: Attention, plans: Sequence[gpu_sweeps.Plan], target: Target, *operands: Node
) -> list[Node]:
    if not isinstance(query, AttentionGradient):
        return _forward(gpu.forward, query, plans[0], *operands)
    *given, tops, totals, means = operands
    shifts, factors = softmax.shift(tops, build.where), softmax.reciprocal(totals, query.strict, build.where)
    if gpu_sweeps.is_folded(query):
        shifts = factors = (build.elementwise("log", factors) - shifts) * gpu_sweeps.LOG2_E
    of_q, of_k, of_v = query.results
    sweeps: list[Any] = [(gpu.key_and_value_gradient, [of_k, of_v])]
    if not extents.at_most(extents.maximum(query.dim, query.value_dim), plans[1].engine.longest_for_both):
        sweeps = [(gpu.key_gradient, [of_k]), (gpu.value_gradient, [of_v])]
    given += [shifts, factors, means]
    found = _summed(gpu.query_gradient, query, plans[0], [of_q], *given)
    return found + [x for kernel, types in sweeps for x in _summed(kernel, query, plans[1], types, *given)]


def _decoding(kernel: Callable[..., None]) -> Callable[..., list[Node]]:
    return lambda query, schedule, _, *operands: _forward(kernel, query, schedule, *operands)


def _descriptor(name: str, schedules: Any, expand: Any, device: str) -> Descriptor:
    def if_sized(query: Attention, target: Target) -> Iterator[Any]:
        fixed = all(isinstance(n, int) and n <= _LONGEST_DIM for n in (query.dim, query.value_dim))
        short = _SHORT_ON_GPU if target.gpu and extents.estimate(query.dim) > _SHORT_HEAD else SHORT
        if fixed and max(map(extents.estimate, (query.queries, query.keys))) > short:
            yield from schedules(query, target)

    return Descriptor(name, 1, dtypes.FLOATS, if_sized, expand, [device])


FAMILY = Family(
    "attention",
    Attention,
    {
        "attention": functools.partial(_pose, Attention),
        "attention_with_totals": functools.partial(_pose, AttentionWithTotals),
        "attention_gradient": functools.partial(_pose, AttentionGradient),
    },
    [
        _descriptor("streamed_attention", cpu_decoding.schedules, _decoding(cpu_decoding.forward), "cpu"),
        _descriptor("panel_attention", cpu.schedules, _on_cpu, "cpu"),
        _descriptor("team_attention", gpu_decoding.schedules, _decoding(gpu_decoding.forward), "gpu"),
        _descriptor("swept_attention", gpu.schedules, _on_gpu, "gpu"),
    ],
)
