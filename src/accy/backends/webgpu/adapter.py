"""What code generation needs to know about an adapter. It takes no driver, so WGSL can be made anywhere."""

from dataclasses import dataclass

from accy.kernel.hardware import Target

# WebGPU does not tell. Too many cost a small GPU little, and too few leave a large one idle.
_CORES = {"DiscreteGPU": 128, "CPU": 8}
_INTEGRATED_CORES = 32

# Shared memory that schedules leave for emulated shuffles.
_BOARD_BYTES = 4096


@dataclass(frozen=True)
class Adapter:
    name: str
    kind: str
    """WebGPU's adapter type, such as "DiscreteGPU" or "CPU"."""
    features: frozenset[str]
    """WebGPU's optional features."""
    threads: int
    shared_bytes: int
    blocks_across: int
    """The most blocks along one dimension of a grid."""
    buffers: int
    """The most that a kernel can bind."""
    buffer_bytes: int
    stores_components: bool
    """Whether a store to one component of a vector leaves the others alone, which WGSL does not promise."""
    fuses: bool = False
    """Whether `fma` rounds once, which WGSL does not promise either."""

    @property
    def target(self) -> Target:
        """It has no subgroups, and no `peek`: a block never waits for another."""
        return Target(
            gpu=True,
            cores=_CORES.get(self.kind, _INTEGRATED_CORES),
            vector_bytes=16,
            shared_bytes=self.shared_bytes - _BOARD_BYTES,
            features=frozenset({"exp2", "fma"} if self.fuses else {"exp2"}),
            processor=f"webgpu {self.name}",
        )
