"""The "cpu" implementation of LRN. The kernel is imported on first use, because it imports llvmlite."""

import math

from jax import Array

from jaxlayers._codegen.cpu_info import CpuInfo
from jaxlayers._dispatch.cpu import make_cpu_implementation
from jaxlayers._ops.lrn.descriptor import LrnDescriptor

_MAX_CHANNELS = 1 << 16  # each of a block's scratch arrays holds every channel
_WORK_PER_ELEMENT = 32  # the time per element of x, in multiply-adds


def _run_lrn(lrn: LrnDescriptor, cpu: CpuInfo, *operands: Array) -> list[Array]:
    from jaxlayers._codegen.kernel import call_kernel
    from jaxlayers._ops.lrn.cpu.kernel import build_kernel

    # The formula is one long dependency chain. Two registers per vector give the CPU two chains to interleave.
    cpu = cpu._replace(lane_count=2 * cpu.lane_count)
    return call_kernel(build_kernel(lrn, cpu), cpu, *operands)


def _get_unsupported_reason(lrn: LrnDescriptor, cpu: CpuInfo) -> str | None:
    channels = lrn.shape[lrn.axis]
    return f"needs at most {_MAX_CHANNELS} channels, not {channels}" if channels > _MAX_CHANNELS else None


CPU = make_cpu_implementation(
    "cpu",
    _run_lrn,
    estimate_work=lambda lrn: _WORK_PER_ELEMENT * math.prod(lrn.shape),
    check_support=_get_unsupported_reason,
)
