"""A Plan as one native function, loops and branches included.

    int64 run(int64 *call)

`call` holds the address of the table of statics, the symbols' values, the arguments, the outputs and the
arena. The statics are the pool, its launch function, the scratch bytes for each thread, a word that ends
While loops once it is set, and whatever `Driver.statics` lists; so the code holds no address, and can be
cached. The scratch follows the arena.
The result is 0, or one more than the number of the first flag that was set.
"""

from accy.backends.llvm.code import I64, POINTER, VOID, Value
from accy.backends.llvm.steps import Steps
from accy.backends.plan import HostCall, Launch, Plan, Slot
from accy.kernel.ir import Kernel

# The words with which the table of statics begins.
_POOL, _LAUNCH, _SCRATCH_BYTES, _INTERRUPT, _FIRST_STATIC = range(5)


class Driver(Steps):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.statics: dict[Kernel | HostCall | Slot, int] = {}
        """The kernels, callbacks and constants whose addresses the table must hold, in order."""
        code, self.given = self.code, Value(POINTER, "%call")
        self.table = self.word(self.given, 0)
        self.arena = self.word(self.given, 1 + len(plan.symbols) + plan.arguments + len(plan.output_bytes))
        for position, symbol in enumerate(plan.symbols, 1):
            self.indices.bind(symbol, code.load(I64, code.offset(self.given, "i64", position)))
        self.scratch = code.offset(self.arena, "i8", self.indices.value(plan.arena_bytes))
        self.interrupt = self.word(self.table, _INTERRUPT)
        code.store(self.interrupt, code.offset(self.arguments, "i64", -1))

    def module(self) -> str:
        return self.function("define i64 @run(ptr %call) nounwind")

    def word(self, table: Value, position: int) -> Value:
        return self.code.load(POINTER, self.code.offset(table, "i64", position))

    def static(self, item: Kernel | HostCall | Slot) -> Value:
        return self.word(self.table, _FIRST_STATIC + self.statics.setdefault(item, len(self.statics)))

    def buffer(self, slot: Slot) -> Value:
        if slot.kind == "arena":
            return self.code.offset(self.arena, "i8", self.indices.value(slot.at))
        if slot.kind == "constant":
            return self.static(slot)
        return self.word(self.given, 1 + len(self.plan.symbols) + self.plan.entry(slot))

    def interrupted(self) -> Value:
        return self.code.effect(I64, f"load volatile i64, {self.interrupt}")

    def call(self, step: Launch | HostCall) -> None:
        code = self.code
        if isinstance(step, HostCall):
            code.effect(VOID, f"call void {self.static(step).name}({self.arguments})")
            return
        pool, launch, scratch_bytes = (self.word(self.table, n) for n in (_POOL, _LAUNCH, _SCRATCH_BYTES))
        job = (self.static(step.kernel), self.arguments, self.indices.value(step.kernel.blocks))
        arguments = (pool, *job, self.scratch, code.cast("ptrtoint", scratch_bytes, "i64"))
        code.effect(VOID, f"call void {launch.name}({', '.join(map(str, arguments))})")
