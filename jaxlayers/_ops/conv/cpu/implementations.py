"""The "cpu" and "cpu_winograd" implementations. The kernels, and llvmlite with them, are imported on first use."""

import functools
import math
import operator
from typing import TYPE_CHECKING

from jaxlayers._codegen.cost_model import MAX_SCRATCH_BYTES
from jaxlayers._codegen.cpu_info import CpuInfo
from jaxlayers._dispatch.cpu import make_cpu_implementation
from jaxlayers._ops.conv.cpu.loop_nest import build_loop_nest
from jaxlayers._ops.conv.descriptor import ConvDescriptor

if TYPE_CHECKING:
    from jaxlayers._ops.conv.cpu.plan import ConvPlan
    from jaxlayers._ops.conv.cpu.winograd.transforms import WinogradPlan

# A kernel's tables have a row for each phase of a stride, and for each of Winograd's sub-filters.
_MAX_PHASES, _MAX_WINOGRAD_TAPS = 4096, 16384
# A conv's workspace stays below this plus twice its weights.
_WORKSPACE_BOUND_BYTES = 64_000_000
# With fewer channels in a group, the transforms take longer than the multiplications that they save.
_MIN_WINOGRAD_CHANNELS = 8
# Winograd's kernel takes twice as long to compile, which a smaller speedup would not amortise.
_MIN_WINOGRAD_SPEEDUP = 1.05
# Loading or storing an element takes as long as this many multiply-adds, and dominates a depthwise conv.
_WORK_PER_ELEMENT = 16


@functools.lru_cache(maxsize=256)
def plan_direct(conv: ConvDescriptor, cpu: CpuInfo) -> "ConvPlan":
    """Returns the direct convolution with the least estimated time."""
    from jaxlayers._ops.conv.cpu import direct, direct_weight_grad, pointwise, unpacked

    nest = build_loop_nest(conv)
    if conv.result_role == "w":
        plans = [*direct_weight_grad.list_plans(nest, cpu), *unpacked.list_plans(nest, cpu)]
    else:
        plans = [*direct.list_plans(nest, cpu), *unpacked.list_plans(nest, cpu), *pointwise.list_plans(nest, cpu)]
    return min(plans, key=lambda plan: plan.estimate_cost().wall_cycles)


@functools.lru_cache(maxsize=256)
def plan_winograd(conv: ConvDescriptor, cpu: CpuInfo) -> "WinogradPlan":
    from jaxlayers._ops.conv.cpu.winograd import forward, weight_grad

    algorithm = weight_grad.WinogradWeightGrad if conv.result_role == "w" else forward.WinogradConv
    return algorithm.find_fastest(build_loop_nest(conv), cpu)


def _estimate_work(conv: ConvDescriptor) -> int:
    return conv.pixel_count * conv.get_size("w") + _WORK_PER_ELEMENT * (conv.get_size("x") + conv.get_size("y"))


def _check_direct_support(conv: ConvDescriptor, cpu: CpuInfo) -> str | None:
    if conv.result_role == "x" and math.prod(conv.stride) > _MAX_PHASES:
        return f"needs strides whose product is at most {_MAX_PHASES}, not {conv.stride}"
    return None


def _check_winograd_support(conv: ConvDescriptor, cpu: CpuInfo) -> str | None:
    if conv.tap_count > _MAX_WINOGRAD_TAPS:
        return f"needs at most {_MAX_WINOGRAD_TAPS} taps, not {conv.tap_count}"
    if reason := _check_direct_support(conv, cpu):
        return reason
    shared_bytes, thread_bytes = plan_winograd(conv, cpu).bound_workspace_bytes()
    bound = _WORKSPACE_BOUND_BYTES + 2 * conv.get_size("w") * conv.operand_dtypes[1].itemsize
    if shared_bytes + MAX_SCRATCH_BYTES > bound or thread_bytes > MAX_SCRATCH_BYTES:
        return "needs a workspace of more than 64 MB plus twice the weights"
    return None


def _is_direct_profitable(conv: ConvDescriptor) -> bool:
    """A matrix-vector product uses each weight once, so XLA, which does not pack the weights, is faster."""
    return conv.result_role == "x" or conv.pixel_count * conv.tap_count * conv.group_count > 1


def _is_winograd_profitable(conv: ConvDescriptor) -> bool:
    has_overlap = any(map(operator.gt, conv.dilated_kernel_shape, conv.stride))
    is_wide = min(conv.group_inputs, conv.group_outputs) >= _MIN_WINOGRAD_CHANNELS
    is_always_recomputed = conv.result_role == "w" and conv.has_input_members
    return has_overlap and is_wide and not conv.is_highest_precision and not is_always_recomputed


DIRECT = make_cpu_implementation(
    "cpu",
    lambda conv, cpu, *operands: plan_direct(conv, cpu).call_kernel(cpu, *operands),
    lambda conv, cpu: plan_direct(conv, cpu).estimate_cost().wall_cycles,
    estimate_work=_estimate_work,
    check_support=_check_direct_support,
    is_profitable=_is_direct_profitable,
)
WINOGRAD = make_cpu_implementation(
    "cpu_winograd",
    lambda conv, cpu, *operands: plan_winograd(conv, cpu).call_kernel(cpu, *operands),
    lambda conv, cpu: _MIN_WINOGRAD_SPEEDUP * plan_winograd(conv, cpu).estimate_cost().wall_cycles,
    estimate_work=_estimate_work,
    check_support=_check_winograd_support,
    is_profitable=_is_winograd_profitable,
)
