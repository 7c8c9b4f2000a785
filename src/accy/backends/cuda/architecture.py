"""What code generation needs to know about a card. It takes no driver, so PTX can be made anywhere."""

from dataclasses import dataclass

from accy.base.errors import DeviceError
from accy.kernel.hardware import Target

# The newest PTX that each driver reads, as far as LLVM writes them.
_PTX_OF_DRIVER = {12080: 87, 12090: 88, 13000: 90}

_ARITHMETIC = frozenset({"fma", "exp2", "rough_log2", "reciprocal"})
_COOPERATION = frozenset({"ballot", "peers", "peek", "team_barrier"})
_AMPERE = _ARITHMETIC | _COOPERATION | {"keep_resident", "copy_async", "warp_product"}
_LATER = _AMPERE | {"await_kernels", "add_vectors"}
_HOPPER = _LATER | {"cluster_share", "copy_tile", "warpgroup_product", "fast_float64"}


@dataclass(frozen=True)
class Architecture:
    processor: str
    ptx: int
    target: Target

    @property
    def starts_early(self) -> bool:
        """Whether a kernel can be launched while the one before it runs."""
        return "await_kernels" in self.target.features


def describe(
    capability: tuple[int, int], driver: int, cores: int, shared_bytes: int, has_library: bool = False
) -> Architecture:
    """Plain PTX runs on every later card. Hopper's own instructions run on Hopper alone."""
    if capability < (8, 0):
        major, minor = capability
        raise DeviceError(f"the cuda device needs a card of sm_80 or later, but this is sm_{major}{minor}")
    hopper = capability == (9, 0)
    processor = "sm_90a" if hopper else "sm_90" if capability > (9, 0) else "sm_80"
    ptx = max(ptx for version, ptx in _PTX_OF_DRIVER.items() if version <= driver)
    features = _HOPPER if hopper else _LATER if capability > (9, 0) else _AMPERE
    target = Target(
        True,
        cores,
        vector_bytes=16,
        shared_bytes=shared_bytes,
        subgroup=32,
        features=features | {"vendor_product"} if has_library else features,
        processor=processor,
    )
    return Architecture(processor, ptx, target)


A100 = describe((8, 0), 12080, cores=108, shared_bytes=163 * 1024)
H100 = describe((9, 0), 12080, cores=132, shared_bytes=227 * 1024)
