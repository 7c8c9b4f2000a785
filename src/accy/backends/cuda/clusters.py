"""The PTX with which the blocks of a cluster pass values to one another."""

import functools

from accy.backends.cuda.assembly import assembly
from accy.backends.llvm.code import VOID, Value
from accy.backends.llvm.emitter import Emitter
from accy.base import dtypes
from accy.kernel import ir
from accy.kernel.ir import Memory, Op

_GATE_BYTES = 8

_OPEN = """mbarrier.init.shared::cta.b64 [$0], 1; mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {bytes};
    fence.mbarrier_init.release.cluster;"""
_SEND = """{{ .reg .b32 place, gate;
    mapa.shared::cluster.u32 place, $0, $2; mapa.shared::cluster.u32 gate, $1, $2;
    st.async.shared::cluster.mbarrier::complete_tx::bytes.b{bits} [place], $3, [gate]; }}"""
_AWAIT = """{ .reg .pred over; again:
    mbarrier.try_wait.parity.shared::cta.b64 over, [$0], 0; @!over bra again; }"""


def _posted_bytes(op: Op) -> int:
    return len(op.results) * op.attributes["period"] * ir.dtype_of(op.operands[0]).itemsize


class ClusterOps(Emitter):
    """Each `cluster_share` has a mailbox in every block: a gate that counts bytes, then the values.

    A block waits for its own mailbox alone, so it cannot end while anything is on its way to it.
    """

    block_number: Value
    thread_number: Value

    def reserve_mailboxes(self, kernel: ir.Kernel) -> list[Memory]:
        self.threads = kernel.threads
        shares = (op for op in ir.ops(kernel.body) if op.name == "cluster_share")
        self.mailboxes = {
            op: Memory("shared", dtypes.uint8, _GATE_BYTES + _posted_bytes(op)) for op in shares
        }
        return list(self.mailboxes.values())

    def open_mailboxes(self) -> None:
        def open_gates() -> None:
            for op, mailbox in self.mailboxes.items():
                assembly(self.code, VOID, _OPEN.format(bytes=_posted_bytes(op)), self.memories[mailbox])

        if self.mailboxes:
            self.code.branch(self.code.binary("icmp eq", self.thread_number, 0), open_gates)
            assembly(self.code, VOID, "barrier.cluster.arrive.relaxed;")

    def op_cluster_share(self, op: Op) -> list[Value]:
        """Each run of `period` threads posts to one block, or to several if there are too few runs."""
        code, blocks, period = self.code, op.attributes["cluster"], op.attributes["period"]
        values, gate = list(map(self.value, op.operands)), self.memories[self.mailboxes[op]]
        type_, bits = values[0].type, 8 * ir.dtype_of(op.operands[0]).itemsize
        column, run = (code.binary(name, self.thread_number, period) for name in ("urem", "udiv"))
        first = code.offset(code.offset(gate, "i8", _GATE_BYTES), type_.element, column)

        def send(receiver: Value) -> None:
            rank = code.binary("urem", self.block_number, blocks)
            own = code.offset(first, type_.element, code.binary("mul", rank, period))
            for number, x in enumerate(values):
                place = code.offset(own, type_.element, number * blocks * period)
                assembly(code, VOID, _SEND.format(bits=bits), place, gate, receiver, x)

        if op is next(iter(self.mailboxes)):
            assembly(code, VOID, "barrier.cluster.wait;")
        for served in range(0, blocks, self.threads // period):
            receiver = code.binary("add", run, served)
            code.branch(code.binary("icmp ult", receiver, blocks), functools.partial(send, receiver))
        assembly(code, VOID, _AWAIT, gate)
        places = (code.offset(first, type_.element, n * period) for n in range(len(op.results)))
        return [code.load(type_, place) for place in places]
