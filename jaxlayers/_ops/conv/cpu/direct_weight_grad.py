"""The weight and bias gradient, by direct convolution of packed blocks."""

from collections.abc import Iterator

import numpy as np

from jaxlayers._codegen.cost_model import L2_BUDGET_BYTES, estimate_copy_cycles
from jaxlayers._codegen.cpu_info import CpuInfo
from jaxlayers._codegen.memory import Ref, allocate_scratch
from jaxlayers._codegen.offset_tables import OffsetTableSet, compute_offsets, make_ranges
from jaxlayers._codegen.partition import Task
from jaxlayers._codegen.shapes import Shape, count_bytes, count_elements, pad_pitch, select_axes, sort_axes
from jaxlayers._core.integers import ceil_div
from jaxlayers._ops.conv.cpu.direct import allocate_packed_input, list_lanes_axes
from jaxlayers._ops.conv.cpu.loop_nest import PIXELS, REDUCTION, LoopNest
from jaxlayers._ops.conv.cpu.microkernel import rank_microkernels
from jaxlayers._ops.conv.cpu.packing import InputPacker, pack_output_grad
from jaxlayers._ops.conv.cpu.plan import Buffers, ConvPlan
from jaxlayers._ops.conv.cpu.split_reduction import Gradients, WeightGradPlan, accumulate_bias_grad
from jaxlayers._ops.conv.descriptor import GROUP, IN, MEMBER, OUT, SPATIAL, TAPS


class DirectWeightGrad(WeightGradPlan):
    @property
    def merges_taps(self) -> bool:
        nest, microkernel, block, _ = self
        tap_step = InputPacker(nest, block).get_packed_index(SPATIAL[-1], 1)
        is_contiguous = pad_pitch(block[IN]) == block[IN] and tap_step == 1
        return microkernel.lanes_axis == IN and block[GROUP] == 1 and is_contiguous

    def estimate_block_cycles(self) -> tuple[float, float]:
        nest, microkernel, block, _ = self
        innermost_axis = list(microkernel.pad_channels(block))[-1]
        cycles = InputPacker(nest, block).estimate_cycles(microkernel.lanes_axis)
        cycles += estimate_copy_cycles(select_axes(block, (*PIXELS, GROUP, OUT)), nest.result_strides, innermost_axis)
        panel_cycles = microkernel.estimate_cycles(count_elements(self._get_row_shape()), count_elements(block, PIXELS))
        return cycles + microkernel.count_panels(block) * panel_cycles, 0

    def compute_usage_ratio(self) -> float:
        nest, microkernel, block, _ = self
        channels = microkernel.pad_channels(block)
        packed_bytes = count_bytes(InputPacker(nest, block).shape, {**select_axes(block, PIXELS), **channels})
        dw_bytes = count_bytes({**select_axes(block, REDUCTION), **channels})
        return (2 * packed_bytes + dw_bytes) / L2_BUDGET_BYTES  # this block and the prefetched one

    def accumulate_gradients(self, gradients: Gradients, task: Task, buffers: Buffers) -> None:
        nest, microkernel, block_shape, _ = self
        packer, channels = InputPacker(nest, block_shape), microkernel.pad_channels(block_shape)
        x = allocate_packed_input(nest, packer, microkernel)
        dy = allocate_scratch({**select_axes(block_shape, PIXELS), **channels}, SPATIAL[-1])
        rows = OffsetTableSet([self._compute_row_offsets(packer, x, gradients.dw)]).select_table(0)
        x_strides, shapes = packer.get_cell_strides(x), task.inner_grid.list_block_shapes()
        pixel_tables = OffsetTableSet([compute_offsets(make_ranges(shape), x_strides, dy.strides) for shape in shapes])
        call_count = microkernel.count_tiles(rows.max_length, block_shape)
        for block, next_block in task.loop_blocks():
            packer.pack_block(x, buffers.source, block)
            pack_output_grad(nest, dy, buffers.result, block, padded_shape={})
            pixels = pixel_tables.select_table(task.inner_grid.get_shape_index(block))
            prefetchers = packer.make_prefetchers(buffers, next_block, next_block, call_count)
            for origin in microkernel.loop_panels(block.size):
                output, lhs, rhs = (array.at(origin) for array in (gradients.dw, x, dy))
                microkernel.multiply_panel(output, lhs, rhs, rows, pixels, accumulate=True, prefetchers=prefetchers)
            accumulate_bias_grad(gradients.db, dy, block, count_elements(channels), pixels)

    def _get_row_shape(self) -> Shape:
        """Returns the microkernel's rows on each axis. If the lanes run along the inputs, a row is a whole vector."""
        rows, lane_count = select_axes(self.block, (*TAPS, IN)), self.microkernel.lane_count
        if self.microkernel.lanes_axis != IN:
            return sort_axes(rows, self.nest.weight_strides)
        if self.merges_taps:
            return {**rows, TAPS[-1]: 1, IN: ceil_div(rows[TAPS[-1]] * rows[IN], lane_count)}
        return {**rows, IN: ceil_div(rows[IN], lane_count)}

    def _compute_row_offsets(self, packer: InputPacker, x: Ref, dw: Ref) -> np.ndarray:
        indices = make_ranges(self._get_row_shape())
        if self.microkernel.lanes_axis == IN:
            indices[IN] = [row * self.microkernel.lane_count for row in indices[IN]]
        return compute_offsets(indices, {**packer.get_tap_strides(x), IN: x.strides[IN]}, dw.strides)


def list_plans(nest: LoopNest, cpu: CpuInfo) -> Iterator[ConvPlan]:
    for axis in list_lanes_axes(nest.sizes, cpu.lane_count, IN):
        microkernel = rank_microkernels(axis, nest.sizes, cpu)[0]
        multiples = {**microkernel.panel_shape, IN: cpu.lane_count}
        yield DirectWeightGrad.search_block(nest, microkernel, cpu.thread_count, {**nest.sizes, MEMBER: 1}, multiples)
