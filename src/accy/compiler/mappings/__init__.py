"""The ways to spread a group's rows and terms over blocks, threads and lanes."""

from accy.compiler.domain import Domain
from accy.compiler.mappings import cpu
from accy.compiler.mappings.gpu.across import Across
from accy.compiler.mappings.gpu.along import along
from accy.compiler.mappings.protocol import Mapping
from accy.kernel.hardware import Target


def choose(domain: Domain, target: Target) -> Mapping:
    if target.gpu:
        return along(domain, target) if domain.along else Across(domain, target)
    if not domain.along:
        return (cpu.Interleaved if domain.channels else cpu.Across)(domain, target)
    if cpu.Stacked.suits(domain, target):
        return cpu.Stacked(domain, target)
    return (cpu.Abreast if cpu.Abreast.suits(domain, target) else cpu.Along)(domain, target)
