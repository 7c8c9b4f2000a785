"""A Plan's loops, branches and flags as one LLVM function. A subclass launches, and finds the buffers."""

from collections.abc import Sequence

from accy.backends.llvm.code import I8, I32, I64, Code, Value, constant
from accy.backends.llvm.indices import Indices
from accy.backends.plan import Branch, HostCall, Launch, Plan, Repeat, Slot, Step, While, walk
from accy.base.extents import Extent


class Steps:
    """The function gives 0, or one more than the number of the first flag that was set."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.code = code = Code()
        self.indices = Indices(code, narrow_scalars=False)
        self.flags = code.variable(f"[{len(plan.errors)} x i32]")
        words = code.variable(f"[{1 + max(map(_words, walk(plan.steps)), default=0)} x i64]")
        self.arguments = code.offset(words, "i64", 1)
        """What a kernel or callback is given. The word before is the subclass's own."""

    def buffer(self, slot: Slot) -> Value:
        """The address of anything but a flag."""
        raise NotImplementedError

    def call(self, step: Launch | HostCall) -> None:
        """Runs a step whose `arguments` are ready."""
        raise NotImplementedError

    def interrupted(self) -> Value:
        """An int64 that ends While loops unless it is 0."""
        return constant(I64, 0)

    def function(self, header: str) -> str:
        code = self.code
        for flag in range(len(self.plan.errors)):
            code.store(constant(I32, 0), self.address(Slot("flag", flag)))
        self.steps(self.plan.steps)
        code.line(f"ret {self.status()}")
        return code.function(header)

    def address(self, slot: Slot) -> Value:
        if slot.kind == "flag":
            assert isinstance(slot.at, int)
            return self.code.offset(self.flags, "i32", slot.at)
        return self.buffer(slot)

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
                self.call(step)
            case HostCall(_, buffers):
                self.fill(buffers, host_lengths(step))
                self.call(step)
            case Repeat(counter, count, body):

                def iteration(value: Value) -> None:
                    self.indices.bind(counter, value)
                    self.steps(body)

                code.count(constant(I64, 0), self.indices.value(count), iteration)
            case While(test, condition, body):

                def goes_on() -> Value:
                    self.steps(test)
                    stop = code.binary("or", self.status(), self.interrupted())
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
