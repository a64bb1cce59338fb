"""The general pooling kernel. It vectorizes over channels, so channels-first blocks are transposed in scratch.

Small windows with low overlap take one stage. Others are separable, with one stage per axis, starting from the last.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax import Array

from jaxlayers._codegen import cost_model, kernel
from jaxlayers._codegen.copies import VECTORS_PER_GROUP, copy_block
from jaxlayers._codegen.cost_model import CostEstimate, compute_oversize, estimate_copy_cycles, estimate_wall_cycles
from jaxlayers._codegen.cpu_info import CpuInfo
from jaxlayers._codegen.kernel import Kernel
from jaxlayers._codegen.memory import Ref, allocate_scratch
from jaxlayers._codegen.partition import make_block_phase
from jaxlayers._codegen.prefetch import Prefetcher
from jaxlayers._codegen.shapes import FLOAT_BYTES, FLOATS_PER_LINE, Shape, compute_strides, count_bytes
from jaxlayers._codegen.tiling import BlockSlice, Grid
from jaxlayers._codegen.values import Position
from jaxlayers._core.integers import ceil_div
from jaxlayers._ops.pool.cpu.axis import Axis, Range, has_low_overlap, make_axes
from jaxlayers._ops.pool.cpu.stage import PoolStage, Region, to_block_slice
from jaxlayers._ops.pool.descriptor import PoolDescriptor

BATCH, CHANNEL = "batch", "channel"
# The cost model: index arithmetic for each position, plus the work on each vector of its channels.
_CYCLES_PER_POSITION, _CYCLES_PER_VECTOR = 6, 3
# Larger windows are separable, which keeps each sum short.
_MAX_SINGLE_STAGE_AREA = 256
# Blocks that share a huge window each read all of it. So the working set may exceed the cache, up to this multiple
# of the smallest block's and this absolute limit.
_WORKING_SET_FACTOR, _MAX_WORKING_SET_BYTES = 3, 64 * cost_model.L2_BUDGET_BYTES


class _Footprint(NamedTuple):
    """The region that a block accesses in x, y or an intermediate array, with a static bound on its shape."""

    region: Region
    max_shape: Shape

    @property
    def origin(self) -> Position:
        return to_block_slice(self.region).origin

    def replace_axes(self, axes: Sequence[Axis], other: "_Footprint") -> "_Footprint":
        region = {**self.region, **{axis.name: other.region[axis.name] for axis in axes}}
        return _Footprint(region, {**self.max_shape, **{axis.name: other.max_shape[axis.name] for axis in axes}})

    def allocate_buffer(self) -> Ref:
        """Returns scratch for the region, indexed in whole-image coordinates."""
        buffer = allocate_scratch(self.max_shape, list(self.max_shape)[-2])
        return buffer.at({name: 0 - start for name, start in self.origin.items()})

    def copy_region(self, target: Ref, source: Ref) -> None:
        origin, size = to_block_slice(self.region)
        copy_block(target.at(origin), source.at(origin), size)


class BlockedPool:
    def __init__(self, pool: PoolDescriptor, cpu: CpuInfo) -> None:
        self._pool, self._cpu = pool, cpu
        self._axes = axes = make_axes(pool)
        is_single_stage = has_low_overlap(axes) and math.prod(axis.span for axis in axes) <= _MAX_SINGLE_STAGE_AREA
        self._stages = [axes] if is_single_stage else [[axis] for axis in axes]
        batch, channels = math.prod(pool.batch), pool.channels
        if pool.channels_first:  # batch and channels are adjacent in memory, so they merge
            batch, channels = 1, batch * channels
        self._x_shape = {BATCH: batch, **{axis.name: axis.input_size for axis in axes}, CHANNEL: channels}
        self._y_shape = {BATCH: batch, **{axis.name: axis.output_size for axis in axes}, CHANNEL: channels}
        self._result_shape = self._x_shape if pool.is_gradient else self._y_shape
        # Several independent accumulators hide latency. An argmax has enough other work to need only one cache line.
        has_argmax = pool.is_gradient and pool.reduction == "max"
        channel_multiple = FLOATS_PER_LINE if has_argmax else VECTORS_PER_GROUP * cpu.lane_count
        min_bytes = self._count_bytes({**dict.fromkeys(self._x_shape, 1), CHANNEL: min(channels, channel_multiple)})
        self._max_bytes = max(cost_model.L2_BUDGET_BYTES, min(_WORKING_SET_FACTOR * min_bytes, _MAX_WORKING_SET_BYTES))
        multiples = {CHANNEL: channel_multiple}
        self._block_shape = cost_model.search_block_shape(self._result_shape, multiples, self._estimate_cost)

    def _get_strides(self, shape: Shape) -> Shape:
        return compute_strides({CHANNEL: shape[CHANNEL], **shape} if self._pool.channels_first else shape)

    def _get_footprints(self, shape: Shape, block: BlockSlice | None = None) -> tuple[_Footprint, ...]:
        """Returns the footprints of `block` in the result, in y and in x. The default is the first block of `shape`."""
        origin, size = block or (dict.fromkeys(shape, 0), shape)
        result = outputs = _Footprint({name: Range(origin[name], size[name]) for name in shape}, shape)
        if self._pool.is_gradient:
            ranges = {axis.name: axis.get_output_range(result.region[axis.name]) for axis in self._axes}
            counts = {axis.name: axis.get_max_output_count(shape[axis.name]) for axis in self._axes}
            outputs = _Footprint({**result.region, **ranges}, {**shape, **counts})
        ranges = {axis.name: axis.get_input_range(outputs.region[axis.name]) for axis in self._axes}
        counts = {axis.name: axis.get_max_input_count(outputs.max_shape[axis.name]) for axis in self._axes}
        return result, outputs, _Footprint({**result.region, **ranges}, {**shape, **counts})

    def _list_stage_footprints(self, block_shape: Shape) -> tuple[list[_Footprint], list[_Footprint]]:
        """Returns the footprints of the arrays from x to y, and from dy to dx. An unused direction has none."""
        result, outputs, inputs = self._get_footprints(block_shape)
        forward, backward = [inputs], [outputs]
        for backward_axes, forward_axes in zip(self._stages, reversed(self._stages), strict=True):
            forward.append(forward[-1].replace_axes(forward_axes, outputs))
            backward.append(backward[-1].replace_axes(backward_axes, result))
        is_gradient = self._pool.is_gradient
        return [] if is_gradient and self._pool.is_linear else forward, backward if is_gradient else []

    def _count_bytes(self, block_shape: Shape) -> int:
        """Returns the size of the working set for one block of `block_shape`."""
        forward, backward = self._list_stage_footprints(block_shape)
        argmax_indices = forward[1:-1] if backward else []
        return count_bytes(*(footprint.max_shape for footprint in (*forward, *backward, *argmax_indices)))

    def _count_prefetch_steps(self) -> int:
        """Returns the calls of `Prefetcher.advance` per block: one per position of a stage's outer and pooled axes."""
        forward, backward = self._list_stage_footprints(self._block_shape)
        stages = [*zip(self._stages[::-1], forward[1:], strict=False), *zip(self._stages, backward[1:], strict=False)]
        count, names = 0, list(self._block_shape)
        for axes, footprint in stages:
            count += math.prod(footprint.max_shape[name] for name in names[: names.index(axes[-1].name) + 1])
        return count

    def is_within_scratch_limit(self) -> bool:
        return self._count_bytes(self._block_shape) <= cost_model.MAX_SCRATCH_BYTES

    def _estimate_cost(self, block_shape: Shape) -> CostEstimate:
        _, outputs, inputs = self._get_footprints(block_shape)
        byte_count, channels = self._count_bytes(block_shape), block_shape[CHANNEL]
        x_strides, y_strides = self._get_strides(self._x_shape), self._get_strides(self._y_shape)
        position_cycles = _CYCLES_PER_POSITION + _CYCLES_PER_VECTOR * ceil_div(channels, self._cpu.lane_count)
        block_cycles = cost_model.TASK_OVERHEAD_CYCLES + estimate_copy_cycles(inputs.max_shape, x_strides)
        block_cycles += estimate_copy_cycles(outputs.max_shape, y_strides)
        block_cycles += byte_count / FLOAT_BYTES / channels * position_cycles
        block_count = Grid(self._result_shape, block_shape, block_shape).block_count
        wall_cycles = estimate_wall_cycles(self._cpu.thread_count, block_count, block_count * block_cycles)
        return CostEstimate(block_count * block_cycles, wall_cycles, compute_oversize(byte_count / self._max_bytes))

    def call_kernel(self, *operands: Array) -> Array:
        def emit_block(block: BlockSlice, next_block: BlockSlice, *buffers: Ref) -> None:
            prefetchers = self._make_prefetchers(block, next_block, buffers)
            (self._emit_backward if self._pool.is_gradient else self._emit_forward)(block, prefetchers, *buffers)

        grid = Grid(self._result_shape, self._block_shape, self._block_shape)
        phase = make_block_phase(grid, self._cpu, emit_block, with_next=True)
        return kernel.call_kernel(Kernel([phase], [self._pool.results[0].memory_type]), self._cpu, *operands)[0]

    def _make_prefetchers(self, block: BlockSlice, next_block: BlockSlice, buffers: Sequence[Ref]) -> list[Prefetcher]:
        """Returns prefetchers for the operands of `next_block` and the result of `block`."""
        if not self._pool.is_gradient and len(self._stages) == 1:
            return []  # this kernel only streams x, so it has no computation to overlap with the loads
        _, outputs, inputs = self._get_footprints(self._block_shape, next_block)
        x, dy = (self._x_shape, inputs), (self._y_shape, outputs)
        operands = ([dy] if self._pool.is_linear else [x, dy]) if self._pool.is_gradient else [x]
        result = self._result_shape, self._get_footprints(self._block_shape, block)[0]
        step_count = self._count_prefetch_steps()
        return [
            Prefetcher(buffer.view(self._get_strides(shape)).at(footprint.origin), footprint.max_shape, step_count)
            for buffer, (shape, footprint) in zip(buffers, [*operands, result], strict=True)
        ]

    def _pack_operand(self, buffer: Ref, shape: Shape, footprint: _Footprint) -> Ref:
        """Returns `footprint` of `buffer` with channels last, transposing it into scratch if necessary."""
        array = buffer.view(self._get_strides(shape))
        if not self._pool.channels_first:
            return array
        packed = footprint.allocate_buffer()
        footprint.copy_region(packed, array)
        return packed

    def _get_stage_target(self, result: Ref, footprint: _Footprint, is_last: bool) -> Ref:
        return result if is_last and not self._pool.channels_first else footprint.allocate_buffer()

    def _emit_forward(self, block: BlockSlice, prefetchers: list[Prefetcher], x: Ref, y: Ref) -> None:
        _, outputs, inputs = self._get_footprints(self._block_shape, block)
        y = y.view(self._get_strides(self._y_shape))
        values, footprint = self._pack_operand(x, self._x_shape, inputs), inputs
        for axes in reversed(self._stages):
            source, footprint = values, footprint.replace_axes(axes, outputs)
            values = self._get_stage_target(y, footprint, is_last=axes is self._stages[0])
            stage = PoolStage(axes, footprint.region, inputs.region, prefetchers)
            (stage.emit_max if self._pool.reduction == "max" else stage.emit_sum)(values, source)
        if self._pool.channels_first:
            footprint.copy_region(y, values)

    def _emit_argmax(self, x: Ref, outputs: _Footprint, inputs: _Footprint, prefetchers: list[Prefetcher]) -> list[Ref]:
        """Returns the argmax indices of each stage, in axis order."""
        source, footprint = self._pack_operand(x, self._x_shape, inputs), inputs
        stage_indices: list[Ref] = []
        for axes in reversed(self._stages):
            footprint = footprint.replace_axes(axes, outputs)
            indices = footprint.allocate_buffer()
            values = None if axes is self._stages[0] else footprint.allocate_buffer()
            stage = PoolStage(axes, footprint.region, inputs.region, prefetchers)
            stage.emit_argmax(indices, source, stage_indices[0] if stage_indices else None, values)
            source, stage_indices = values or source, [indices, *stage_indices]
        return stage_indices

    def _emit_backward(self, block: BlockSlice, prefetchers: list[Prefetcher], *buffers: Ref) -> None:
        *x, dy, dx = buffers
        result, outputs, inputs = self._get_footprints(self._block_shape, block)
        dx = dx.view(self._get_strides(self._x_shape))
        stage_indices = self._emit_argmax(x[0], outputs, inputs, prefetchers) if x else [None] * len(self._stages)
        grads, footprint = self._pack_operand(dy, self._y_shape, outputs), outputs
        for axes, indices in zip(self._stages, stage_indices, strict=True):
            source, footprint = grads, footprint.replace_axes(axes, result)
            grads = self._get_stage_target(dx, footprint, is_last=axes is self._stages[-1])
            PoolStage(axes, footprint.region, inputs.region, prefetchers).emit_gradient(grads, source, indices)
        if self._pool.channels_first:
            footprint.copy_region(dx, grads)
