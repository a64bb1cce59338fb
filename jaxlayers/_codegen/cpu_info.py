"""Detects the CPU for which kernels are generated."""

import contextlib
import functools
import os
import sys
from typing import NamedTuple

_LANE_COUNTS = (4, 8, 16)


class CpuInfo(NamedTuple):
    triple: str  # LLVM's target triple, CPU model and feature string
    model: str
    features: str
    lane_count: int  # float32 values in a vector
    register_count: int  # vector registers
    thread_count: int = 1

    def __str__(self) -> str:
        return f"{self.model} with {self.lane_count} lanes and {self.thread_count} threads"


def detect_cpu_info() -> CpuInfo | None:
    """Returns the host CPU with the environment's settings applied, or None if kernels cannot or may not run on it."""
    if os.environ.get("JAXLAYERS_CPU_KERNELS") == "0" or (cpu := _detect_instruction_set()) is None:
        return None
    lane_count = _read_positive_int("JAXLAYERS_CPU_LANES", cpu.lane_count)
    if lane_count not in _LANE_COUNTS:
        raise ValueError(f"JAXLAYERS_CPU_LANES must be one of {_LANE_COUNTS}, but it is {lane_count}.")
    register_count = 32 if lane_count == 16 else cpu.register_count  # as in AVX-512
    pool_size = count_pool_threads()
    thread_count = min(_read_positive_int("JAXLAYERS_CPU_THREADS", pool_size), pool_size)
    return cpu._replace(lane_count=lane_count, register_count=register_count, thread_count=thread_count)


def count_pool_threads() -> int:
    """Returns how many of XLA's threads can run at once. XLA sizes its pool by the first integer variable."""
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for name in ("PJRT_NPROC", "NPROC"):
        with contextlib.suppress(KeyError, ValueError):
            return max(min(int(os.environ[name]), core_count), 1)
    return core_count


def _read_positive_int(variable: str, default: int) -> int:
    text = os.environ.get(variable) or str(default)
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{variable} must be a positive integer, but it is {text!r}.")
    return int(text)


@functools.cache
def _detect_instruction_set() -> CpuInfo | None:
    if sys.platform not in ("linux", "darwin"):
        return None
    from llvmlite import binding

    triple, model = binding.get_process_triple(), binding.get_host_cpu_name()
    if triple.startswith(("aarch64", "arm64")):
        # Every AArch64 CPU has NEON, and the kernels' static shapes gain nothing from SVE's scalable vectors.
        return CpuInfo(triple, "generic", "+neon", lane_count=4, register_count=32)
    if not triple.startswith("x86_64"):
        return None
    features = binding.get_host_cpu_features()
    if all(features.get(name) for name in ("avx512f", "avx512bw", "avx512vl")):
        return CpuInfo(triple, model, features.flatten(), lane_count=16, register_count=32)
    if all(features.get(name) for name in ("avx2", "fma", "f16c")):
        return CpuInfo(triple, model, features.flatten(), lane_count=8, register_count=16)
    return None
