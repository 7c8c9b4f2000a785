"""What a schedule may know about the hardware that it is written for."""

from dataclasses import dataclass

CACHE_LINE = 64
"""In bytes, on a CPU."""

STREAMS = 8
"""A CPU core reads memory fastest from about so many places at once."""

UNCACHEABLE_BYTES = 32 * 2**20
"""A CPU writes whole vectors of a result of this size straight to memory."""


@dataclass(frozen=True)
class Target:
    gpu: bool
    cores: int
    """How many blocks make progress at once: CPU threads, or a GPU's multiprocessors."""
    vector_bytes: int
    """The width of a SIMD register, or of a GPU thread's widest memory access."""
    shared_bytes: int
    """Fast memory for one block: a GPU's shared memory, or a CPU core's own cache."""
    vector_registers: int = 0
    subgroup: int = 0
    """Threads that can shuffle values among themselves; 0 if that size cannot be relied on."""
    features: frozenset[str] = frozenset()
    """The optional ops of `accy.kernel.ir.OPS` that are there; "fma" if it is one instruction;
    "fast_float64" if tensor cores multiply those as quickly as threads multiply float32; "add_vectors" if
    one atomic can add to several neighbouring float32; and on a CPU "word_masks" if loads and stores of four
    bytes a lane take a mask, and "mask_registers" if all instructions do."""
    processor: str = ""
    """Its name, under which tuning results are kept."""

    @property
    def cluster(self) -> int:
        """The most blocks that can share values as they run. Every card with clusters allows eight."""
        return 8 if "cluster_share" in self.features else 1

    def lanes(self, itemsize: int) -> int:
        return self.vector_bytes // itemsize
