"""The forward pass and the input gradient, by direct convolution of packed blocks."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from jaxlayers._codegen import cost_model
from jaxlayers._codegen.control_flow import loop
from jaxlayers._codegen.copies import copy_block
from jaxlayers._codegen.cost_model import CostEstimate, compute_oversize, estimate_copy_cycles
from jaxlayers._codegen.cpu_info import CpuInfo
from jaxlayers._codegen.kernel import Kernel
from jaxlayers._codegen.memory import Ref, allocate_scratch
from jaxlayers._codegen.offset_tables import OffsetTableSet, compute_offsets, make_ranges
from jaxlayers._codegen.partition import Task
from jaxlayers._codegen.prefetch import Prefetcher
from jaxlayers._codegen.shapes import FLOAT_BYTES, Shape, count_bytes, count_elements, select_axes, sort_axes
from jaxlayers._codegen.tiling import BlockSlice, Grid, unravel_index
from jaxlayers._codegen.values import Int, Position, minimum
from jaxlayers._core.integers import round_up
from jaxlayers._ops.conv.cpu.loop_nest import PIXELS, REDUCTION, AxisWindow, LoopNest
from jaxlayers._ops.conv.cpu.microkernel import MAX_REDUCTION_SIZE, Microkernel, rank_microkernels
from jaxlayers._ops.conv.cpu.packing import InputPacker, pack_bias, store_result
from jaxlayers._ops.conv.cpu.plan import Buffers, ConvPlan
from jaxlayers._ops.conv.descriptor import GROUP, IN, MEMBER, OUT, SPATIAL, TAPS

# With too few channels to fill a vector, the lanes run along this axis: each takes its own block of pixels.
PIXEL_BLOCK = "pixel_block"
# Up to this many pixels, loading a weight takes longer than multiplying by it.
_MAX_MEMORY_BOUND_PIXELS = 32
# With more vectors of outputs, the lanes that a partial last vector wastes do not justify another lanes axis.
_MAX_NARROW_VECTORS = 4
# The smallest partial vector that is fast to copy.
_MIN_CHUNK_INPUTS = 4


class DirectConv(ConvPlan):
    @property
    def _is_interleaved(self) -> bool:
        return self.microkernel.lanes_axis == PIXEL_BLOCK

    @property
    def _blocks_per_step(self) -> int:
        return self.microkernel.lane_count if self._is_interleaved else 1

    def estimate_cost(self) -> CostEstimate:
        nest, microkernel, block, _ = self
        packer, lanes_axis = InputPacker(nest, block), microkernel.lanes_axis
        phase_count, reduction_size = count_elements(nest.phase_counts), count_elements(block, REDUCTION)
        accumulator_shape = {**nest.get_result_shape(block), **microkernel.pad_channels(block)}
        pack_cycles = packer.estimate_cycles(GROUP if lanes_axis == GROUP else None)
        result_shape, pixel_count = accumulator_shape | select_axes(block, (GROUP, OUT)), count_elements(block, PIXELS)
        store_cycles = estimate_copy_cycles(result_shape, nest.result_strides, lanes_axis)
        panel_cycles = phase_count * microkernel.estimate_cycles(pixel_count, reduction_size / phase_count)
        panel_shape = {**select_axes(block, REDUCTION), **microkernel.panel_shape}
        panel_cycles += estimate_copy_cycles(panel_shape, nest.weight_strides, lanes_axis)
        # Interleaved blocks are copied twice, and held twice.
        copy_count = 2 * microkernel.lane_count if self._is_interleaved else 1
        chunk_cycles = copy_count * pack_cycles + microkernel.count_panels(block) * panel_cycles
        scratch_bytes = copy_count * count_bytes(packer.shape, accumulator_shape) + count_bytes(panel_shape)
        reduction_ratio = reduction_size / phase_count / MAX_REDUCTION_SIZE
        oversize = compute_oversize(scratch_bytes / cost_model.L2_BUDGET_BYTES, reduction_ratio)
        cycles = self.make_grid(REDUCTION).block_count * chunk_cycles + copy_count * store_cycles
        return self.scale_block_cost(cycles, oversize, self._blocks_per_step)

    def build_kernel(self) -> Kernel:
        def emit_task(task: Task, buffers: Buffers) -> None:
            for index in loop(task.stop, start=task.start, step=self._blocks_per_step):
                block = (_InterleavedBlocks if self._is_interleaved else OutputBlock)(self, buffers, task, index)
                block.compute_products(block.make_prefetchers())
                block.store_result()

        return self.make_kernel(self.make_phase(self.partition_result(self._blocks_per_step), emit_task))


def list_lanes_axes(sizes: Shape, lane_count: int, fallback_axis: str) -> list[str]:
    """Returns the axes worth vectorising. None needs zero weights between groups, through which a NaN would pass."""
    if sizes[OUT] % lane_count == 0 or sizes[OUT] > _MAX_NARROW_VECTORS * lane_count:
        return [OUT]
    return [OUT] + [GROUP] * (sizes[GROUP] > 1) + [fallback_axis] * (sizes[GROUP] < lane_count)


def list_plans(nest: LoopNest, cpu: CpuInfo) -> Iterator[ConvPlan]:
    for axis in list_lanes_axes(nest.sizes, cpu.lane_count, PIXEL_BLOCK):
        microkernel = rank_microkernels(axis, nest.sizes, cpu)[0]
        yield search_plan(nest, microkernel, cpu.thread_count, {**nest.sizes, MEMBER: 1}, microkernel.panel_shape)


def search_plan(
    nest: LoopNest, microkernel: Microkernel, thread_count: int, max_block: Shape, multiples: Shape
) -> DirectConv:
    """Like `ConvPlan.search_block`, with the limits on the reduction axes added."""
    # Partial vectors are slow to copy, so a chunk holds whole ones unless the taps alone make a long reduction.
    taps_per_phase = count_elements(nest.sizes, TAPS) / count_elements(nest.phase_counts)
    input_counts = (microkernel.lane_count, _MIN_CHUNK_INPUTS)
    input_multiple = next((count for count in input_counts if count * taps_per_phase <= MAX_REDUCTION_SIZE), 1)
    multiples = {**multiples, IN: input_multiple, **dict(zip(TAPS, nest.phase_counts.values(), strict=True))}
    is_memory_bound = count_elements(nest.sizes, PIXELS) <= _MAX_MEMORY_BOUND_PIXELS
    input_pitch_bytes = nest.weight_strides[IN] * FLOAT_BYTES
    if is_memory_bound and nest.weight_strides[OUT] == 1 and 2 * input_pitch_bytes >= cost_model.PAGE_BYTES:
        # Each input's weights are a separate stream for the hardware prefetcher.
        max_block = {**max_block, IN: min(max_block[IN], cost_model.MAX_PREFETCH_STREAMS)}
    return DirectConv.search_block(nest, microkernel, thread_count, max_block, multiples)


def allocate_packed_input(nest: LoopNest, packer: InputPacker, microkernel: Microkernel) -> Ref:
    """Keeps the source's axis order, which is the fastest to copy, except that the lanes axis is innermost."""
    shape = sort_axes(packer.shape, nest.source_strides)
    if microkernel.lanes_axis in shape:
        shape[microkernel.lanes_axis] = shape.pop(microkernel.lanes_axis)
    shape[GROUP] = round_up(shape[GROUP], microkernel.panel_shape[GROUP])
    return allocate_scratch(shape, SPATIAL[-1], IN)


class OutputBlock:
    """Accumulates block `index` of a task in scratch."""

    def __init__(self, plan: DirectConv, buffers: Buffers, task: Task, index: Int) -> None:
        self._plan, self._buffers, self._task, self._index = plan, buffers, task, index
        nest, microkernel, block, _ = plan
        self._packer = InputPacker(nest, block)
        self._accumulator_shape = {**nest.get_result_shape(block), **microkernel.pad_channels(block)}
        self._packed_input, self.accumulators = self._allocate_arrays()

    def make_prefetchers(self) -> Sequence[Prefetcher]:
        """Returns prefetchers for the next block's first chunk of inputs, and for this block's result."""
        nest, microkernel, block, _ = self._plan
        panel_passes = self._plan.make_grid(REDUCTION).block_count * count_elements(nest.phase_counts)
        call_count = panel_passes * microkernel.count_tiles(count_elements(block, PIXELS), block)
        this_block, next_block = (self._task.get_block(self._index + step) for step in (0, 1))
        return self._packer.make_prefetchers(self._buffers, next_block, this_block, call_count)

    def compute_products(self, prefetchers: Sequence[Prefetcher] = ()) -> None:
        nest, microkernel, block, _ = self._plan
        chunks, channels = self._plan.make_grid(REDUCTION), self._task.outer
        phase_count = count_elements(nest.phase_counts)
        panel = allocate_scratch({**select_axes(block, REDUCTION), **microkernel.pad_channels(microkernel.panel_shape)})
        rows = self._build_row_tables().select_table(self._get_shape_index())
        reductions = self._build_reduction_tables(chunks, panel)
        bias = pack_bias(self._buffers.bias, channels, microkernel.pad_channels(block))
        for chunk_index in loop(chunks.block_count):
            chunk = chunks.get_block(chunk_index)
            self._pack_input(chunk)
            for panel_origin in microkernel.loop_panels(channels.size):
                origin, size = microkernel.slice_panel(channels | chunk, panel_origin, nest.sizes)
                copy_block(panel, self._buffers.weights.at(origin), size)
                for phase in loop(phase_count):
                    output = self.accumulators.at({**panel_origin, **unravel_index(phase, nest.phase_counts)})
                    operands = output, self._packed_input.at(panel_origin), panel
                    reduction = reductions.select_table(chunks.get_shape_index(chunk) * phase_count + phase)
                    accumulate, panel_bias = chunk_index > 0, bias and bias.at(panel_origin)
                    microkernel.multiply_panel(
                        *operands, rows, reduction, accumulate=accumulate, bias=panel_bias, prefetchers=prefetchers
                    )

    def store_result(self) -> None:
        store_result(self._plan.nest, self._buffers.result, self.accumulators, self._task.get_block(self._index))

    def _allocate_arrays(self) -> tuple[Ref, Ref]:
        packed_input = allocate_packed_input(self._plan.nest, self._packer, self._plan.microkernel)
        return packed_input, allocate_scratch(self._accumulator_shape, SPATIAL[-1])

    def _pack_input(self, chunk: BlockSlice) -> None:
        self._packer.pack_block(self._packed_input, self._buffers.source, self._task.get_block(self._index) | chunk)

    def _get_shape_index(self) -> Int:
        return self._task.inner_grid.get_shape_index(self._task.get_block(self._index))

    def _build_row_tables(self) -> OffsetTableSet:
        """Returns the offsets of the cells in the packed input and in the accumulators, for each block shape."""
        input_strides = self._packer.get_cell_strides(self._packed_input)
        output_strides = self._plan.nest.get_cell_strides(self.accumulators.strides)
        shapes = self._task.inner_grid.list_block_shapes()
        return OffsetTableSet([compute_offsets(make_ranges(shape), input_strides, output_strides) for shape in shapes])

    def _build_reduction_tables(self, chunks: Grid, panel: Ref) -> OffsetTableSet:
        """Returns the offsets of the reduction in the packed input and in `panel`, for each chunk shape and phase."""
        tables, windows = [], self._plan.nest.windows.values()
        for shape in chunks.list_block_shapes():
            inputs, tap_ranges = {IN: range(shape[IN])}, [range(shape[axis]) for axis in TAPS]
            for taps in itertools.product(*map(AxisWindow.group_taps_by_phase, windows, tap_ranges)):
                indices = {
                    axis: [self._packer.get_packed_index(axis, tap) for tap in axis_taps]
                    for axis, axis_taps in zip(SPATIAL, taps, strict=True)
                }
                input_offsets = compute_offsets({**inputs, **indices}, self._packed_input.strides)
                panel_offsets = compute_offsets({**inputs, **dict(zip(TAPS, taps, strict=True))}, panel.strides)
                tables.append(np.hstack([input_offsets, panel_offsets]))
        return OffsetTableSet(tables)


class _InterleavedBlocks(OutputBlock):
    """One block in each lane. Each is packed separately, and then all are transposed together."""

    def make_prefetchers(self) -> Sequence[Prefetcher]:
        return ()

    def store_result(self) -> None:
        shape = {PIXEL_BLOCK: self._plan.microkernel.lane_count, **self._accumulator_shape}
        deinterleaved = allocate_scratch(shape, PIXEL_BLOCK)
        copy_block(deinterleaved, self.accumulators, shape)
        for lane, block in self._loop_lanes():
            store_result(self._plan.nest, self._buffers.result, deinterleaved.at(lane), block)

    def _allocate_arrays(self) -> tuple[Ref, Ref]:
        nest, lanes = self._plan.nest, {PIXEL_BLOCK: self._plan.microkernel.lane_count}
        self._input_shape = sort_axes(self._packer.shape, nest.source_strides)
        self._accumulator_shape = sort_axes(self._accumulator_shape, nest.result_strides)
        return allocate_scratch(self._input_shape | lanes), allocate_scratch(self._accumulator_shape | lanes)

    def _pack_input(self, chunk: BlockSlice) -> None:
        shape = {PIXEL_BLOCK: self._plan.microkernel.lane_count, **self._input_shape}
        deinterleaved = allocate_scratch(shape, PIXEL_BLOCK)
        for lane, block in self._loop_lanes():
            self._packer.pack_block(deinterleaved.at(lane), self._buffers.source, block | chunk)
        copy_block(self._packed_input, deinterleaved, shape)

    def _get_shape_index(self) -> Int:
        return 0  # every lane computes a full block

    def _loop_lanes(self) -> Iterator[tuple[Position, BlockSlice]]:
        for lane in loop(minimum(self._task.inner_grid.block_count - self._index, self._plan.microkernel.lane_count)):
            yield {PIXEL_BLOCK: lane}, self._task.get_block(self._index + lane)
