"""What the host's processor can do, and how many of its cores this process may use."""

import contextlib
import functools
import math
import os
from pathlib import Path

import llvmlite.binding as llvm

from accy.backends.cpu import amx
from accy.backends.llvm.machine import Machine
from accy.base import world
from accy.base.errors import DeviceError
from accy.kernel.hardware import Target


@functools.cache
def host_machine() -> Machine:
    features = llvm.get_host_cpu_features()
    if features.get("amx-bf16"):
        features["amx-bf16"] = amx.ask_permission()
    return Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features.flatten())


def target_of(machine: Machine, cores: int) -> Target:
    has = {feature[1:] for feature in machine.features.split(",") if feature.startswith("+")}
    target = functools.partial(Target, False, cores, processor=machine.processor)
    if not machine.triple.startswith("x86_64"):
        return target(16, 2**20, vector_registers=32, features=frozenset({"fma", "call", "interrupted"}))
    features = frozenset(has & {"fma", "f16c"} | {"call", "interrupted"})
    if "avx2" in has:
        features |= {"word_masks", "compress", "lookup"}
    if {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= has:
        features |= has & {"avx512bf16"}
        if {"avx512bf16", "sse4a"} <= has:  # Only AMD's is faster than two multiply-adds.
            features |= {"dot_pairs"}
        if "amx-bf16" in has:
            features |= {"core_product"}
        # On Intel's, the square root of a whole register takes 19 cycles, and the cache that the cores share
        # is hardly faster than memory.
        if "sse4a" not in has:
            features |= {"slow_sqrt", "slow_shared_cache"}
        features |= {"scale", "mask_registers"}
        return target(64, 2**20, vector_registers=32, features=features)
    if {"avx2", "sse4a"} <= has:
        features |= {"slow_gather"}
    return target(32 if "avx2" in has else 16, 2**19, vector_registers=16, features=features)


def usable_cores() -> int:
    if setting := os.environ.get("ACCY_NUM_THREADS", "").strip():
        if not setting.isdecimal() or not 1 <= int(setting) <= 4096:
            raise DeviceError(f"ACCY_NUM_THREADS must be a whole number from 1 to 4096, but is {setting!r}")
        return int(setting)
    ranks = world.on_this_host()[1]
    own, launchers = (_allowed(process) for process in (0, os.getppid() if ranks > 1 else 0))
    cores = own if own < launchers else own // ranks  # A launcher may have given each rank cores of its own.
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # A container's quota.
        with contextlib.suppress(OSError, ValueError):
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files)
            quota, period = map(int, text.split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period) // ranks)
    return max(1, cores)


def _allowed(process: int) -> int:
    return len(os.sched_getaffinity(process)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
