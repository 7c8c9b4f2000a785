"""A whole plan, loops and branches included, as one CUDA graph.

Extents and the arena's addresses are built into the nodes. The addresses of arguments and outputs are read
from a table, which is uploaded when it changes. A loop's counter lives on the card too.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from accy.backends.cuda import native, steering
from accy.backends.cuda.blas import Routine
from accy.backends.cuda.driver import checked, cuda, filled
from accy.backends.cuda.launch import WORD, Entry, Layout, Parameters, addresses_of, with_geometry
from accy.backends.cuda.modules import Function
from accy.backends.cuda.ordering import Access, accesses, prerequisites
from accy.backends.plan import Branch, Launch, Repeat, Slot, Step, While, walk
from accy.base.extents import Expr
from accy.kernel.ir import Kernel

if TYPE_CHECKING:
    from accy.backends.cuda.device import CudaDevice

# A turn of a conditional node costs as much as several small kernels, so a Repeat's body is written out
# until a turn has about this many.
_KERNELS_PER_TURN = 64
_MOST_WRITTEN_OUT = 1024
"""A plan of no more launches than this in all has its Repeats written out whole."""


class Graph:
    """Build and call it inside the context."""

    def __init__(self, device: CudaDevice, layout: Layout) -> None:
        count = layout.plan.arguments + len(layout.plan.output_bytes)
        self._table = device.memory.allocate(WORD * count)
        self._kept: list[object] = []
        graph = checked(cuda.cuGraphCreate(0))
        weakref.finalize(self, cuda.cuGraphDestroy, graph).atexit = False
        builder = _Builder(device, layout, self._table.address, self._kept, graph)
        builder.add(layout.plan.steps, {})
        builder.flush()
        self._instance = checked(cuda.cuGraphInstantiate(graph, 0))
        self._recordings = [x for x in self._kept if isinstance(x, _Recording)]
        weakref.finalize(self, cuda.cuGraphExecDestroy, self._instance).atexit = False
        context, stream = int(device.context.handle), int(device.context.stream)
        self.replay = native.Replay(context, stream, int(self._instance), self._table.address, count)

    def __call__(self, addresses: Sequence[int]) -> None:
        for recording in self._recordings:
            recording.update(self._instance, addresses)
        self.replay(addresses)


class _Recording:
    """A library's kernels, as a node. They know nothing of the table, so new addresses are recorded anew."""

    def __init__(self, routine: Routine, words: Sequence[int | Entry], builder: _Builder) -> None:
        self.routine, self.words, after = routine, words, builder.last
        self.buffers = [builder.layout.arena if isinstance(word, Entry) else word for word in words]
        with routine.recorded(self.buffers) as graph:
            self.node = checked(cuda.cuGraphAddChildGraphNode(builder.graph, after, len(after), graph))

    def update(self, instance: Any, addresses: Sequence[int]) -> None:
        if (buffers := addresses_of(self.words, addresses)) != self.buffers:
            with self.routine.recorded(buffers) as graph:
                checked(cuda.cuGraphExecChildGraphNodeSetParams(instance, self.node, graph))
            self.buffers = buffers


class _Builder:
    """Adds steps to one graph: the outermost, or the body of a conditional node."""

    def __init__(
        self, device: CudaDevice, layout: Layout, table: int, kept: list[object], graph: Any
    ) -> None:
        self.device, self.layout, self.table, self.kept, self.graph = device, layout, table, kept, graph
        self.is_straight = _is_straight(layout)
        """Only then do kernels start early. That is a precaution: compute-sanitizer cannot be relied on to
        check graphs with conditional nodes, as docs/architecture.md explains."""
        self.waiting: list[tuple[Function, int, list[int | Entry], list[Access]]] = []
        self.last: list[Any] = []
        """The nodes that nothing depends on yet."""

    def inside(self, graph: Any) -> _Builder:
        return _Builder(self.device, self.layout, self.table, self.kept, graph)

    def add(self, steps: Sequence[Step], counters: Mapping[Expr, int]) -> None:
        layout = self.layout
        for step in steps:
            match step:
                case Launch():
                    function, words = layout.functions[step.kernel], layout.words(step, counters)
                    if isinstance(function, Routine):
                        self.flush()
                        self.kept.append(recording := _Recording(function, words, self))
                        self.last = [recording.node]
                    elif blocks := layout.evaluate(step.kernel.blocks):
                        self.waiting.append((function, blocks, words, accesses(step, layout.evaluate)))
                case Repeat():
                    self.repeat(step, counters)
                case While(test, condition, body):
                    handle = self.new_handle()
                    self.add(test, counters)
                    self.decide(handle, condition, looping=True)
                    (loop,) = self.conditional("WHILE", handle, 1)
                    loop.add(body + test, counters)
                    loop.decide(handle, condition, looping=True)
                case Branch(condition, if_true, if_false):
                    handle = self.new_handle()
                    self.decide(handle, condition, looping=False)
                    for arm, body in zip(self.conditional("IF", handle, 2), (if_true, if_false), strict=True):
                        arm.add(body, counters)
                        arm.flush()

    def repeat(self, step: Repeat, counters: Mapping[Expr, int]) -> None:
        count, inner = self.layout.evaluate(step.count), list(walk(step.body))
        flat = all(isinstance(each, Launch) for each in inner)
        copies = max(1, _KERNELS_PER_TURN // max(1, len(inner))) if flat else 1
        looped = count - count % copies if count >= 2 * copies and not self.is_straight else 0
        if looped:
            handle, words = self.new_handle(), self.device.memory.allocate(WORD * copies)
            self.kept.append(words)
            self.count(handle, words.address, copies, looped, onward=False)
            (loop,) = self.conditional("WHILE", handle, 1)
            for copy in range(copies):
                loop.add(step.body, {**counters, step.counter: words.address + WORD * copy + 1})
            loop.count(handle, words.address, copies, looped, onward=True)
        for i in range(looped, count):
            self.add(step.body, {**counters, step.counter: 2 * i})

    def count(self, handle: Any, words: int, copies: int, limit: int, onward: bool) -> None:
        values = {"handle": int(handle), "copies": copies, "limit": limit, "onward": onward}
        self.steer(steering.count(self.device.target), [words], values)

    def decide(self, handle: Any, condition: Slot, looping: bool) -> None:
        values = {"handle": int(handle), "checks": len(self.layout.plan.errors) if looping else 0}
        self.steer(
            steering.decide(self.device.target), [self.layout.word(condition), self.layout.flags], values
        )

    def steer(self, kernel: Kernel, buffers: Sequence[int | Entry], values: Mapping[str, int]) -> None:
        """Adds a kernel of `steering` after all that has been added."""
        self.flush()
        words = [*buffers, *(2 * values[str(symbol)] for symbol in kernel.symbols), False]
        self.last = [self.kernel(self.device.modules.steering(kernel), 1, words, [])]

    def flush(self) -> None:
        """Makes nodes of the waiting launches, each after those whose buffers it conflicts with."""
        nodes: list[Any] = []
        needs = prerequisites([touched for *_, touched in self.waiting])
        launches = list(zip(self.waiting, needs, strict=True))
        holding = {i for (function, *_), earlier in launches if not function.can_queue for i in earlier}
        for number, ((function, blocks, words, _), earlier) in enumerate(launches):
            after = [nodes[i] for i in earlier]
            nodes.append(self.kernel(function, blocks, [*words, number not in holding], after))
        needed = set().union(*needs)
        self.last = [node for i, node in enumerate(nodes) if i not in needed] or self.last
        self.waiting = []

    def kernel(self, function: Function, blocks: int, words: Sequence[int | Entry], after: list[Any]) -> Any:
        """With no kernels to come `after`, it follows the `last` nodes, which may not be kernels."""
        final = [self.table + WORD * word.number + 1 if isinstance(word, Entry) else word for word in words]
        parameters = Parameters(function, blocks, final, self.device.memory)
        self.kept.append(parameters)
        node = filled(cuda.CUgraphNodeParams(), type=cuda.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL)
        filled(node.kernel, func=function.handle, kernelParams=parameters.address)
        with_geometry(node.kernel, function, blocks)
        edges = (
            [_programmatic_edge()] * len(after)
            if function.starts_early and self.is_straight and after
            else None
        )
        after = after or self.last
        return checked(cuda.cuGraphAddNode(self.graph, after, edges, len(after), node))

    def new_handle(self) -> Any:
        return checked(cuda.cuGraphConditionalHandleCreate(self.graph, self.device.context.handle, 0, 0))

    def conditional(self, kind: str, handle: Any, bodies: int) -> list[_Builder]:
        node = filled(cuda.CUgraphNodeParams(), type=cuda.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL)
        filled(node.conditional, handle=handle, size=bodies, ctx=self.device.context.handle)
        node.conditional.type = getattr(cuda.CUgraphConditionalNodeType, f"CU_GRAPH_COND_TYPE_{kind}")
        self.last = [checked(cuda.cuGraphAddNode(self.graph, self.last, None, len(self.last), node))]
        return [self.inside(graph) for graph in node.conditional.phGraph_out]


def _is_straight(layout: Layout) -> bool:
    """Whether the graph can do without conditional nodes."""

    def launches(steps: Sequence[Step]) -> float:
        def each(step: Step) -> float:
            if isinstance(step, Repeat):
                return max(1, layout.evaluate(step.count)) * max(1, launches(step.body))
            return 1 if isinstance(step, Launch) else math.inf

        return sum(map(each, steps))

    return launches(layout.plan.steps) <= max(_MOST_WRITTEN_OUT, len(layout.plan.steps))


def _programmatic_edge() -> Any:
    """Lets the later kernel start while the earlier one runs. It then waits before it touches a buffer."""
    kind = cuda.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
    return filled(
        cuda.CUgraphEdgeData(), type=int(kind), from_port=cuda.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
    )
