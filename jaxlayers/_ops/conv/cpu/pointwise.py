"""The forward pass and the input gradient of a 1x1 conv whose channels come first.

The lanes run along the pixels and the microkernel's rows are output channels, so nothing is transposed and results are
stored directly. That matters where there are too few channels to amortise a transpose.
"""

from jaxlayers._codegen import cost_model
from jaxlayers._codegen.control_flow import loop
from jaxlayers._codegen.copies import copy_block
from jaxlayers._codegen.cost_model import CostEstimate, compute_oversize, estimate_copy_cycles, estimate_wall_cycles
from jaxlayers._codegen.cpu_info import CpuInfo
from jaxlayers._codegen.kernel import Kernel
from jaxlayers._codegen.memory import allocate_scratch
from jaxlayers._codegen.offset_tables import OffsetTable, OffsetTableSet, compute_offsets
from jaxlayers._codegen.partition import Partition, Task, partition_blocks
from jaxlayers._codegen.prefetch import Prefetcher, advance_prefetchers
from jaxlayers._codegen.shapes import Shape, count_bytes, count_elements, select_axes, sort_axes
from jaxlayers._codegen.tiling import BlockSlice, Grid
from jaxlayers._codegen.values import Position, minimum
from jaxlayers._core.integers import ceil_div
from jaxlayers._ops.conv.cpu.loop_nest import CHANNELS, LoopNest
from jaxlayers._ops.conv.cpu.microkernel import MAX_REDUCTION_SIZE, Microkernel, rank_microkernels
from jaxlayers._ops.conv.cpu.packing import pack_bias
from jaxlayers._ops.conv.cpu.plan import Buffers, ConvPlan
from jaxlayers._ops.conv.descriptor import BATCH, GROUP, IN, MEMBER, OUT, SPATIAL

# An image's pixels are contiguous, and are split into panels of the microkernel's width.
PANEL, PIXEL = "panel", "pixel"


class PointwiseConv(ConvPlan):
    def partition_result(self, step: int = 1) -> Partition:
        sizes = _get_panel_sizes(self.nest, self.microkernel)
        pixel_grid, channel_grid = Grid(sizes, self.block, (BATCH, PANEL)), Grid(sizes, self.block, CHANNELS)
        return partition_blocks(pixel_grid, self.thread_count, channel_grid)

    def estimate_cost(self) -> CostEstimate:
        nest, microkernel, block, thread_count = self
        pixels = {PIXEL: block[PANEL] * microkernel.panel_width}
        inputs, outputs, partition = select_axes(nest.sizes, [IN]), select_axes(block, [OUT]), self.partition_result()
        cycles = cost_model.TASK_OVERHEAD_CYCLES + block[PANEL] * microkernel.estimate_cycles(block[OUT], inputs[IN])
        cycles += estimate_copy_cycles(pixels | inputs, {PIXEL: 1, IN: nest.source_strides[IN]})
        store_cycles = estimate_copy_cycles(pixels | outputs, {PIXEL: 1, OUT: nest.result_strides[OUT]})
        cycles += cost_model.MEMORY_STALL_FRACTION * store_cycles
        channel_blocks = partition.outer_grid.block_count
        block_count = channel_blocks * partition.inner_grid.block_count
        pack_cycles = estimate_copy_cycles(outputs | inputs, nest.weight_strides)
        total_cycles = block_count * cycles + channel_blocks * partition.range_count * pack_cycles
        # The working set includes the prefetched inputs, and a block must not exceed an image.
        scratch_bytes = count_bytes(outputs | inputs, pixels | outputs) + 2 * count_bytes(pixels | inputs)
        image_fraction = pixels[PIXEL] / count_elements(nest.sizes, SPATIAL)
        oversize = compute_oversize(scratch_bytes / cost_model.L2_BUDGET_BYTES, image_fraction)
        return CostEstimate(total_cycles, estimate_wall_cycles(thread_count, block_count, total_cycles), oversize)

    def build_kernel(self) -> Kernel:
        return self.make_kernel(self.make_phase(self.partition_result(), self._emit_task))

    def _emit_task(self, task: Task, buffers: Buffers) -> None:
        nest, microkernel, block, _ = self
        channels, channel_grid = task.outer, self.partition_result().outer_grid
        input_count, width = nest.sizes[IN], microkernel.panel_width
        pixel_strides = {PANEL: width, PIXEL: 1}
        source, result = (array.view({**array.strides, **pixel_strides}) for array in (buffers.source, buffers.result))
        lhs = allocate_scratch(sort_axes({OUT: block[OUT], IN: input_count}, nest.weight_strides))
        rhs = allocate_scratch({PANEL: block[PANEL], IN: input_count, PIXEL: width}, PANEL)
        copy_block(lhs, buffers.weights.at(channels.origin), {OUT: channels.size[OUT], IN: input_count})
        bias = pack_bias(buffers.bias, channels, select_axes(block, [OUT]))
        reduction = OffsetTable.from_strides(input_count, input_count, lhs.strides[IN], rhs.strides[IN])
        row_ranges = [{OUT: range(shape[OUT])} for shape in channel_grid.list_block_shapes()]
        row_tables = [compute_offsets(ranges, lhs.strides, result.strides, {OUT: 1}) for ranges in row_ranges]
        rows = OffsetTableSet(row_tables).select_table(channel_grid.get_shape_index(channels))
        along_pixels = microkernel._replace(lanes_axis=PIXEL, column_axis=PIXEL)
        pixels, call_count = {PANEL: block[PANEL], PIXEL: width}, ceil_div(block[OUT], microkernel.mr) * block[PANEL]
        for blocks in task.loop_blocks():
            origin, next_origin = ({**channels.origin, **self._get_pixel_origin(each)} for each in blocks)
            copy_block(rhs, source.at(origin), {IN: input_count, **pixels})
            prefetchers = [
                Prefetcher(source.at(next_origin), {IN: input_count, **pixels}, call_count),
                Prefetcher(result.at(next_origin), {OUT: block[OUT], **pixels}, call_count),
            ]
            output = result.at(origin)
            for tile_rows in along_pixels.loop_row_tiles(rows):
                for panel in loop(block[PANEL]):
                    advance_prefetchers(prefetchers)
                    operands = output.at({PANEL: panel}), lhs, rhs.at({PANEL: panel})
                    along_pixels.multiply_tile(*operands, tile_rows, reduction, accumulate=False, bias=bias)

    def _get_pixel_origin(self, block: BlockSlice) -> Position:
        """An image's last block overlaps the previous one, so that it is full, and stores some values twice."""
        width = self.microkernel.panel_width
        last_origin = count_elements(self.nest.sizes, SPATIAL) - self.block[PANEL] * width
        return {BATCH: block.origin[BATCH], PIXEL: minimum(block.origin[PANEL] * width, last_origin)}


def _get_panel_sizes(nest: LoopNest, microkernel: Microkernel) -> Shape:
    panel_count = ceil_div(count_elements(nest.sizes, SPATIAL), microkernel.panel_width)
    return {**select_axes(nest.sizes, (*CHANNELS, BATCH)), PANEL: panel_count}


def list_plans(nest: LoopNest, cpu: CpuInfo) -> list[ConvPlan]:
    """Returns no plan for any other conv, or for a reduction that would have to be split."""
    conv, pixel_count = nest.conv, count_elements(nest.sizes, SPATIAL)
    microkernel = rank_microkernels(OUT, {GROUP: 1, OUT: pixel_count}, cpu)[0]
    is_pointwise = conv.tap_count == 1 and conv.stride == conv.unit_steps and not any(map(any, conv.padding))
    is_channels_first = nest.source_strides[IN] == nest.result_strides[OUT] == pixel_count
    is_in_range = pixel_count >= microkernel.panel_width and nest.sizes[IN] <= MAX_REDUCTION_SIZE
    if not (is_pointwise and is_channels_first and is_in_range):
        return []
    max_block = {**_get_panel_sizes(nest, microkernel), MEMBER: 1, GROUP: 1, BATCH: 1}
    return [PointwiseConv.search_block(nest, microkernel, cpu.thread_count, max_block, {})]
