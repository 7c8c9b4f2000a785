"""The ways to spread a group's rows and terms over blocks, threads and lanes."""

from accy.compiler.domain import Domain
from accy.compiler.mappings import cpu, gpu
from accy.compiler.mappings.protocol import Mapping
from accy.kernel.hardware import Target


def choose(domain: Domain, target: Target) -> Mapping:
    backend = gpu if target.gpu else cpu
    return backend.Along(domain, target) if domain.along else backend.Across(domain, target)
