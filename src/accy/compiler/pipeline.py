"""The stages of compilation, in order."""

import dataclasses
import os
import sys
from collections.abc import Collection, Iterator

from accy.backends.plan import Launch, Plan, Preparation, walk
from accy.compiler.layouts import choose_layouts
from accy.compiler.loops import improve_loops
from accy.compiler.pairs import reduce_pairs
from accy.compiler.planner import make_plan
from accy.compiler.preparing import out_of_loops, preparations
from accy.compiler.resident.regions import place_by_place
from accy.compiler.select import select
from accy.compiler.simplify import simplify
from accy.kernel.hardware import Target
from accy.library.attention.recognition import recognise
from accy.tensor.node import Node
from accy.tensor.program import Program
from accy.transforms.dependence import between
from accy.transforms.rewrite import prune


def plan_program(
    program: Program,
    target: Target,
    donated: Collection[int] = (),
    stages: dict[str, Program] | None = None,
    constants: Collection[int] = (),
) -> Plan:
    """`stages` is given the Programs on the way. `constants` are the parameters that never change."""
    simple = prune(simplify(recognise(program), target))
    improved = place_by_place(reduce_pairs(improve_loops(simple, target), target), target)
    selected = out_of_loops(simplify(choose_layouts(select(improved, target, constants))))
    prepared = preparations(selected, constants)
    each_call = (
        between([*selected.parameters, *prepared], selected.results, selected) if prepared else selected
    )
    plan = make_plan(each_call, program.symbols, target, donated)  # Fuses, lowers and plans memory.
    stages = {} if stages is None else stages
    stages |= {"traced": program, "simplified": simple, "selected": each_call}
    if os.environ.get("ACCY_DEBUG"):
        kernels = dict.fromkeys(step.kernel for step in walk(plan.steps) if isinstance(step, Launch))
        programs = (f"# {name}\n{stage}" for name, stage in stages.items())
        print(*programs, *kernels, sep="\n\n", file=sys.stderr)
    return dataclasses.replace(plan, preparations=tuple(_planned(prepared, selected, target)))


def _planned(
    prepared: dict[Node, tuple[Node, ...]], program: Program, target: Target
) -> Iterator[Preparation]:
    plans: dict[str, Plan] = {}
    for x, sources in prepared.items():
        if (text := str(own := between(sources, [x]))) not in plans:
            plans[text] = make_plan(own, (), target, ())
        yield Preparation(text, plans[text], tuple(map(program.parameters.index, sources)))
