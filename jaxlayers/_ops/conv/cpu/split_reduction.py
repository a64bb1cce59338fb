"""Splits a weight gradient's reduction among threads. Each task sums one block of weights over one range of pixels.

The partial sums are added in a fixed order, so the result does not depend on which thread ran which task.
"""

from typing import NamedTuple

from jaxlayers._codegen import cost_model, shapes
from jaxlayers._codegen.control_flow import Variable, loop, loop_chunks, when
from jaxlayers._codegen.copies import copy_block, fill_zeros
from jaxlayers._codegen.cost_model import CostEstimate, compute_oversize, estimate_copy_cycles, estimate_wall_cycles
from jaxlayers._codegen.emitter import get_emitter
from jaxlayers._codegen.kernel import Kernel, Phase
from jaxlayers._codegen.memory import Ref, allocate_scratch
from jaxlayers._codegen.offset_tables import OffsetTable
from jaxlayers._codegen.partition import Partition, Task
from jaxlayers._codegen.shapes import Shape, compute_extent, compute_strides, count_elements, select_axes, sort_axes
from jaxlayers._codegen.tiling import BlockSlice
from jaxlayers._codegen.values import Bool, Int, is_equal, minimum, splat
from jaxlayers._core.integers import ceil_div, round_up
from jaxlayers._ops.conv.cpu.loop_nest import PIXELS, REDUCTION
from jaxlayers._ops.conv.cpu.microkernel import MAX_REDUCTION_SIZE
from jaxlayers._ops.conv.cpu.plan import Buffers, ConvPlan
from jaxlayers._ops.conv.descriptor import GROUP, IN, MEMBER, OUT, TAPS

WEIGHTS = (MEMBER, GROUP, OUT, *TAPS, IN)
_MAX_PARTIAL_SUM_BYTES = 12 << 20
# The elements whose partial sums one task adds.
_ELEMENTS_PER_TASK = 2048
# Enough independent accumulators to hide the latency of an addition.
_VECTORS_PER_ITERATION = 8
# Zeroing an accumulator and adding it to the other partial sums.
_CYCLES_PER_ACCUMULATOR = 0.5


class Gradients(NamedTuple):
    """A task's accumulators, which start as zeros."""

    dw: Ref
    db: Ref | None


class GradientLayout(NamedTuple):
    """The layout of one block's `Gradients`. Sizes and strides count float32 elements."""

    dw_strides: Shape
    db_strides: Shape
    db_offset: int
    size: int

    def view_memory(self, memory: Ref, has_bias: bool) -> Gradients:
        db = memory.offset_by(self.db_offset).view(self.db_strides) if has_bias else None
        return Gradients(memory.view(self.dw_strides), db)


class WeightGradPlan(ConvPlan):
    """The part of a weight gradient's kernel that all algorithms share."""

    @property
    def merges_taps(self) -> bool:
        """Whether the inputs of a whole row of taps form one contiguous run of vectors."""
        return False

    def accumulate_gradients(self, gradients: Gradients, task: Task, buffers: Buffers) -> None:
        raise NotImplementedError

    def estimate_block_cycles(self) -> tuple[float, float]:
        """Returns the cycles for one block of weights and pixels, and the algorithm's own cycles for each task."""
        raise NotImplementedError

    def compute_usage_ratio(self) -> float:
        """Returns a block's working set over its limit."""
        raise NotImplementedError

    def estimate_cost(self) -> CostEstimate:
        oversize = compute_oversize(self.compute_usage_ratio(), count_elements(self.block, PIXELS) / MAX_REDUCTION_SIZE)
        return CostEstimate(*self._select_split()[1:], oversize)

    def compute_layout(self) -> GradientLayout:
        nest, microkernel, block, _ = self
        channels, lane_count = microkernel.pad_channels(block), microkernel.lane_count
        if microkernel.lanes_axis == IN:
            input_count = block[IN] if self.merges_taps else round_up(block[IN], lane_count)
            shape = {**channels, **select_axes(block, TAPS), IN: input_count}
            strides = compute_strides(shape)
            if self.merges_taps:
                row_pitch = round_up(strides[TAPS[-2]], lane_count)
                row_strides = compute_strides(select_axes(shape, (*channels, *TAPS[:-1])))
                strides |= {axis: stride * row_pitch for axis, stride in row_strides.items()}
            extent = compute_extent(strides, shape) + lane_count
        else:
            rows = sort_axes(select_axes(block, REDUCTION), nest.weight_strides)
            strides = compute_strides({**rows, **channels}, list(rows)[-1])
            extent = compute_extent(strides, {**rows, **channels})
        dw_size, db_size = (round_up(size, shapes.FLOATS_PER_LINE) for size in (extent, count_elements(channels)))
        return GradientLayout(strides, compute_strides(channels), dw_size, dw_size + db_size)

    def build_kernel(self) -> Kernel:
        weights, layout, has_bias = self.make_grid(WEIGHTS), self.compute_layout(), self.nest.conv.has_bias
        split_count = self._select_split()[0]
        split_size = weights.block_count * layout.size

        def compute_partial_sums(task: Task, buffers: Buffers) -> None:
            shape, is_split = {"element": layout.size}, split_count > 1
            memory = buffers.shared.offset_by(task.task_index * layout.size) if is_split else allocate_scratch(shape)
            fill_zeros(memory.view({"element": 1}), shape)
            self.accumulate_gradients(layout.view_memory(memory, has_bias), task, buffers)
            if not is_split:
                _store_gradients(buffers, layout.view_memory(memory, has_bias), task.outer)

        def add_partial_sums(index: Int, *refs: Ref) -> None:
            totals = refs[-1].offset_by(index * _ELEMENTS_PER_TASK)
            for split in loop(split_count, start=1):
                length = minimum(split_size - index * _ELEMENTS_PER_TASK, _ELEMENTS_PER_TASK)
                for at in loop(length, step=self.microkernel.lane_count):
                    totals.offset_by(at).store(
                        totals.offset_by(at).load() + totals.offset_by(split * split_size + at).load()
                    )

        def store_block(index: Int, *refs: Ref) -> None:
            gradients = layout.view_memory(refs[-1].offset_by(index * layout.size), has_bias)
            _store_gradients(self.view_buffers(refs), gradients, weights.get_block(index))

        first_phase = self.make_phase(Partition(self.make_grid(PIXELS), weights, split_count), compute_partial_sums)
        if split_count == 1:
            return self.make_kernel(first_phase)
        return self.make_kernel(
            first_phase,
            Phase(ceil_div(split_size, _ELEMENTS_PER_TASK), add_partial_sums),
            Phase(weights.block_count, store_block),
            shared_bytes=split_count * split_size * shapes.FLOAT_BYTES,
        )

    def _select_split(self) -> tuple[int, float, float]:
        """Returns the fastest number of pixel ranges, with its total cycles and its wall cycles."""
        nest, microkernel, block, thread_count = self
        block_cycles, algorithm_cycles = self.estimate_block_cycles()
        weight_blocks, pixel_blocks = (self.make_grid(axes).block_count for axes in (WEIGHTS, PIXELS))
        size = count_elements(block, REDUCTION) * count_elements(microkernel.pad_channels(block))
        split_bytes = weight_blocks * (size * shapes.FLOAT_BYTES + 2 * shapes.CACHE_LINE_BYTES)
        max_splits = max(1, min(pixel_blocks, _MAX_PARTIAL_SUM_BYTES // split_bytes))
        min_splits = ceil_div(pixel_blocks, MAX_REDUCTION_SIZE)
        store_cycles = estimate_copy_cycles(select_axes(block, WEIGHTS), nest.weight_strides, microkernel.lanes_axis)
        task_cycles = store_cycles + size * _CYCLES_PER_ACCUMULATOR + algorithm_cycles + cost_model.TASK_OVERHEAD_CYCLES

        def estimate_split(split_count: int) -> tuple[int, float, float]:
            total_cycles = weight_blocks * (pixel_blocks * block_cycles + split_count * task_cycles)
            task_count = weight_blocks * split_count
            longest_task = ceil_div(pixel_blocks, split_count) * block_cycles + task_cycles
            return split_count, total_cycles, estimate_wall_cycles(thread_count, task_count, task_count * longest_task)

        candidates = {1, *(ceil_div(tasks_per_thread * thread_count, weight_blocks) for tasks_per_thread in (1, 2, 4))}
        estimates = [estimate_split(min(max(count, min_splits), max_splits)) for count in sorted(candidates)]
        return min(estimates, key=lambda estimate: estimate[2])


def _store_gradients(buffers: Buffers, gradients: Gradients, block: BlockSlice) -> None:
    copy_block(buffers.weights.at(block.origin), gradients.dw, block.size)
    if buffers.bias is not None and gradients.db is not None:
        with when(_owns_bias(block)):
            copy_block(buffers.bias.at(block.origin), gradients.db, {axis: block.size[axis] for axis in (GROUP, OUT)})


def _owns_bias(block: BlockSlice) -> Bool:
    """Of the blocks that have the same output channels, the first computes their bias gradient."""
    return is_equal(sum(block.origin[axis] for axis in (*TAPS, IN)), 0)


def accumulate_bias_grad(db: Ref | None, dy: Ref, block: BlockSlice, channel_count: int, pixels: OffsetTable) -> None:
    """Adds `channel_count` contiguous channels of `dy` to `db`, at each offset in the last column of `pixels`."""
    if db is None:
        return
    lane_count = get_emitter().lane_count
    with when(_owns_bias(block)):
        for start, length in loop_chunks(round_up(channel_count, lane_count), _VECTORS_PER_ITERATION * lane_count):
            assert isinstance(length, int)
            sums = {channel: Variable(splat(0)) for channel in range(0, length, lane_count)}
            for *_, offset in pixels.loop_rows():
                pixel = dy.offset_by(start + offset)
                for channel, total in sums.items():
                    total.value += pixel.offset_by(channel).load()
            for channel, total in sums.items():
                ref = db.offset_by(start).offset_by(channel)
                ref.store(ref.load() + total.value)
