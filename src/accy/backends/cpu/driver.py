"""A Plan as one native function, loops and branches included.

    int64 run(int64 *call)

`call` holds the address of the table of statics, the symbols' values, the arguments, the outputs and the
arena. The statics are the pool, its launch function, the scratch bytes for each thread, a word that ends
While loops once it is set, and whatever `Driver.statics` lists; so the code holds no address, and can be
cached. The scratch follows the arena.
The result is 0, or one more than the number of the first flag that was set.
"""

from collections.abc import Sequence

from accy.backends.llvm.code import I8, I32, I64, POINTER, VOID, Code, Value, constant
from accy.backends.llvm.indices import Indices
from accy.backends.plan import Branch, HostCall, Launch, Plan, Repeat, Slot, Step, While, walk
from accy.base.extents import Extent
from accy.kernel.ir import Kernel

# The words with which the table of statics begins.
_POOL, _LAUNCH, _SCRATCH_BYTES, _INTERRUPT, _FIRST_STATIC = range(5)


class Driver:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.statics: dict[Kernel | HostCall | Slot, int] = {}
        """The kernels, callbacks and constants whose addresses the table must hold, in order."""
        self.code = code = Code()
        self.indices = Indices(code, narrow_scalars=False)
        self.call = Value(POINTER, "%call")
        self.table = self.word(self.call, 0)
        self.arena = self.word(self.call, 1 + len(plan.symbols) + plan.arguments + len(plan.output_bytes))
        for position, symbol in enumerate(plan.symbols, 1):
            self.indices.bind(symbol, code.load(I64, code.offset(self.call, "i64", position)))
        self.scratch = code.offset(self.arena, "i8", self.indices.value(plan.arena_bytes))
        self.flags = code.variable(f"[{len(plan.errors)} x i32]")
        self.interrupt = self.word(self.table, _INTERRUPT)
        words = code.variable(f"[{1 + max(map(_words, walk(plan.steps)), default=0)} x i64]")
        code.store(self.interrupt, words)
        self.arguments = code.offset(words, "i64", 1)

    def module(self) -> str:
        code = self.code
        for flag in range(len(self.plan.errors)):
            code.store(constant(I32, 0), self.address(Slot("flag", flag)))
        self.steps(self.plan.steps)
        code.line(f"ret {self.status()}")
        return code.function("define i64 @run(ptr %call) nounwind")

    def word(self, table: Value, position: int) -> Value:
        return self.code.load(POINTER, self.code.offset(table, "i64", position))

    def static(self, item: Kernel | HostCall | Slot) -> Value:
        return self.word(self.table, _FIRST_STATIC + self.statics.setdefault(item, len(self.statics)))

    def address(self, slot: Slot) -> Value:
        if slot.kind == "arena":
            return self.code.offset(self.arena, "i8", self.indices.value(slot.at))
        assert isinstance(slot.at, int)
        if slot.kind == "flag":
            return self.code.offset(self.flags, "i32", slot.at)
        if slot.kind == "constant":
            return self.static(slot)
        return self.word(self.call, 1 + len(self.plan.symbols) + self.plan.entry(slot))

    def status(self) -> Value:
        code, status = self.code, constant(I64, 0)
        for flag in reversed(range(len(self.plan.errors))):
            failed = code.binary("icmp ne", code.load(I32, self.address(Slot("flag", flag))), 0)
            status = code.select(failed, flag + 1, status)
        return status

    def holds(self, condition: Slot) -> Value:
        return self.code.binary("icmp ne", self.code.load(I8, self.address(condition)), 0)

    def steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            self.step(step)

    def step(self, step: Step) -> None:
        code = self.code
        match step:
            case Launch(kernel, buffers):
                self.fill(buffers, kernel.symbols)
                pool, launch = self.word(self.table, _POOL), self.word(self.table, _LAUNCH)
                scratch_bytes = self.word(self.table, _SCRATCH_BYTES)
                job = (self.static(kernel), self.arguments, self.indices.value(kernel.blocks))
                arguments = (pool, *job, self.scratch, code.cast("ptrtoint", scratch_bytes, "i64"))
                code.effect(VOID, f"call void {launch.name}({', '.join(map(str, arguments))})")
            case HostCall(_, buffers):
                self.fill(buffers, host_lengths(step))
                code.effect(VOID, f"call void {self.static(step).name}({self.arguments})")
            case Repeat(counter, count, body):

                def iteration(value: Value) -> None:
                    self.indices.bind(counter, value)
                    self.steps(body)

                code.count(constant(I64, 0), self.indices.value(count), iteration)
            case While(test, condition, body):

                def goes_on() -> Value:
                    self.steps(test)
                    failed = self.status()
                    stop = code.binary("or", failed, code.effect(I64, f"load volatile i64, {self.interrupt}"))
                    return code.binary("and", self.holds(condition), code.binary("icmp eq", stop, 0))

                code.repeat(goes_on, lambda: self.steps(body))
            case Branch(condition, if_true, if_false):
                code.branch(self.holds(condition), lambda: self.steps(if_true), lambda: self.steps(if_false))

    def fill(self, buffers: Sequence[Slot], lengths: Sequence[Extent]) -> None:
        for position, value in enumerate([*map(self.address, buffers), *map(self.indices.value, lengths)]):
            self.code.store(value, self.code.offset(self.arguments, "i64", position))


def host_lengths(call: HostCall) -> list[Extent]:
    """What follows the addresses in a callback's arguments."""
    return [length for type_ in call.types for length in type_.shape]


def _words(step: Step) -> int:
    if isinstance(step, Launch):
        return len(step.buffers) + len(step.kernel.symbols)
    return len(step.buffers) + len(host_lengths(step)) if isinstance(step, HostCall) else 0
