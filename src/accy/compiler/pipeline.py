"""The stages of compilation, in order."""

import os
import sys
from collections.abc import Collection

from accy.backends.plan import Launch, Plan, walk
from accy.compiler.layouts import choose_layouts
from accy.compiler.loops import improve_loops
from accy.compiler.pairs import reduce_pairs
from accy.compiler.planner import make_plan
from accy.compiler.select import select
from accy.compiler.simplify import simplify
from accy.kernel.hardware import Target
from accy.library.attention.recognition import recognise
from accy.tensor.program import Program
from accy.transforms.rewrite import prune


def plan_program(
    program: Program, target: Target, donated: Collection[int] = (), stages: dict[str, Program] | None = None
) -> Plan:
    """`stages` is given the Programs on the way."""
    simple = prune(simplify(recognise(program), target))
    improved = reduce_pairs(improve_loops(simple, target), target)
    selected = simplify(choose_layouts(select(improved, target)))
    plan = make_plan(selected, program.symbols, target, donated)  # Fuses, lowers and plans memory.
    stages = {} if stages is None else stages
    stages |= {"traced": program, "simplified": simple, "selected": selected}
    if os.environ.get("ACCY_DEBUG"):
        kernels = dict.fromkeys(step.kernel for step in walk(plan.steps) if isinstance(step, Launch))
        programs = (f"# {name}\n{stage}" for name, stage in stages.items())
        print(*programs, *kernels, sep="\n\n", file=sys.stderr)
    return plan
