"""The weight and bias gradient, by Winograd's algorithm."""

import functools
from collections.abc import Sequence

import numpy as np

from jaxlayers._codegen.control_flow import Variable, loop
from jaxlayers._codegen.copies import allocate_zeros
from jaxlayers._codegen.cost_model import estimate_copy_cycles
from jaxlayers._codegen.memory import Ref, allocate_scratch, open_scratch_scope
from jaxlayers._codegen.offset_tables import OffsetTable
from jaxlayers._codegen.partition import Task
from jaxlayers._codegen.shapes import FLOAT_BYTES, Shape, count_elements, select_axes
from jaxlayers._codegen.tiling import BlockSlice
from jaxlayers._codegen.values import Int, maximum
from jaxlayers._core.integers import ceil_div, round_up
from jaxlayers._ops.conv.cpu.direct_weight_grad import DirectWeightGrad
from jaxlayers._ops.conv.cpu.loop_nest import PIXELS
from jaxlayers._ops.conv.cpu.packing import pack_output_grad
from jaxlayers._ops.conv.cpu.plan import Buffers
from jaxlayers._ops.conv.cpu.split_reduction import Gradients, WeightGradPlan, accumulate_bias_grad
from jaxlayers._ops.conv.cpu.winograd import transforms
from jaxlayers._ops.conv.cpu.winograd.guard import ChannelNorms, Guard
from jaxlayers._ops.conv.cpu.winograd.transforms import PANEL, POINT, TILE, BlockTiles, InputBlock, WinogradPlan
from jaxlayers._ops.conv.descriptor import BATCH, IN, OUT, SPATIAL, TAPS

# Zeroing a task's accumulators, transforming them to taps and checking those costs as much as this many transforms.
_FINALIZATION_TRANSFORMS = 7


class WinogradWeightGrad(WinogradPlan, WeightGradPlan):  # type: ignore[misc]  # both are the same NamedTuple
    def count_scratch_bytes(self) -> int:
        accumulator_count = self.tiling.point_count * self.block[IN] * self.padded_outputs
        return super().count_scratch_bytes() + accumulator_count * FLOAT_BYTES

    def estimate_block_cycles(self) -> tuple[float, float]:
        (nest, microkernel, block, _), tiling = self, self.tiling
        tile_count, panel_count = tiling.count_tiles(block), microkernel.count_panels(block)
        transform_cycles = transforms.estimate_transform_cycles(self.count_scratch_bytes())
        input_vectors, output_vectors = ceil_div(block[IN], microkernel.lane_count), panel_count * microkernel.nr
        cycles = self.make_packer().estimate_cycles(IN)
        cycles += estimate_copy_cycles(select_axes(block, (*PIXELS, OUT)), nest.result_strides, OUT)
        tile_vectors = tiling.point_count * input_vectors + tiling.accumulator_count * output_vectors
        cycles += tile_count * tile_vectors * transform_cycles
        panel_cycles = microkernel.estimate_cycles(block[IN], tile_count * tiling.used_fraction)
        cycles += tiling.point_count * panel_count * panel_cycles
        return cycles, _FINALIZATION_TRANSFORMS * transform_cycles * tiling.point_count * block[IN] * output_vectors

    def accumulate_gradients(self, gradients: Gradients, task: Task, buffers: Buffers) -> None:
        inputs, outputs = {IN: round_up(self.block[IN], self.microkernel.lane_count)}, {OUT: self.padded_outputs}
        norms, largest_accumulators = (ChannelNorms(inputs), ChannelNorms(outputs)), allocate_zeros(outputs)
        with open_scratch_scope():
            transformed = _TransformedGradient(self, buffers, task, norms)
            for block, next_block in task.loop_blocks():
                transformed.accumulate_block(block, next_block, gradients.db)
            transformed.transform_to_taps(gradients.dw, largest_accumulators)
        Guard(DirectWeightGrad(*self), buffers, task, norms).check_gradients(gradients.dw, largest_accumulators)


class _TransformedGradient:
    """Accumulates the gradient of one block of weights in the Winograd domain."""

    def __init__(self, plan: WinogradWeightGrad, buffers: Buffers, task: Task, norms: Sequence[ChannelNorms]) -> None:
        self._plan, self._buffers, self._task, (self._x_norms, self._dy_norms) = plan, buffers, task, norms
        tiling, block = plan.tiling, plan.block
        self._x, self._dy_shape = InputBlock(plan), tiling.pad_to_tiles(block)
        self._dy = allocate_scratch({**self._dy_shape, OUT: plan.padded_outputs}, SPATIAL[-1])
        tiles, inputs = {TILE: tiling.count_tiles(block)}, select_axes(block, [IN])
        transformed_shape = plan.make_panel_shape(tiling.accumulator_count, tiles, block[OUT])
        self._transformed_dy = allocate_scratch(transformed_shape, POINT)
        self._accumulators = allocate_zeros(plan.make_panel_shape(tiling.point_count, inputs, block[OUT]), POINT)

    def accumulate_block(self, block: BlockSlice, next_block: BlockSlice, db: Ref | None) -> None:
        (nest, microkernel, block_shape, _), tiling = self._plan, self._plan.tiling
        x, width = self._x, microkernel.panel_width
        x.packer.pack_block(x.packed, self._buffers.source, block)
        pack_output_grad(nest, self._dy, self._buffers.result, block, select_axes(self._dy_shape, SPATIAL))
        self._reduce_channels(block, db)
        tiles = x.make_tiles(self._task.inner_grid, block, self._dy.strides)
        self._transform_output_grad(tiles, block.size[OUT])
        rows = OffsetTable.from_strides(block.size[IN], block_shape[IN], 1, width)
        call_count = tiling.point_count * microkernel.count_tiles(block_shape[IN], block_shape)
        prefetchers = x.packer.make_prefetchers(self._buffers, next_block, next_block, call_count)
        for sub_filter in x.loop_sub_filters(0, tiles, block.size[IN]):
            for point, dy_point in transforms.loop_points(tiling, sub_filter):
                reduction = tiles.select_tiles(dy_point, x.transformed.strides[TILE], width)
                for panel in loop(ceil_div(block.size[OUT], width)):
                    output = self._accumulators.at({POINT: sub_filter.first_point + point, PANEL: panel})
                    rhs = self._transformed_dy.at({POINT: dy_point, PANEL: panel})
                    operands = output, x.transformed.at({POINT: point}), rhs
                    microkernel.multiply_panel(*operands, rows, reduction, accumulate=True, prefetchers=prefetchers)

    def transform_to_taps(self, dw: Ref, largest_accumulators: Ref) -> None:
        """Writes `dw`, and each output channel's largest accumulator, weighted by its coefficient in a tap."""
        size = self._task.outer.size
        for matrices, first_point, taps in transforms.loop_filter_weights(self._plan.tiling, dw):
            transposed = [matrix.T for matrix in matrices]
            coefficients = functools.reduce(np.kron, [np.abs(matrix).max(axis=1) for matrix in matrices]).tolist()
            for output, panel_position in self._plan.loop_output_vectors(size[OUT]):
                largest = Variable(largest_accumulators.at({OUT: output}).load())
                for channel in loop(size[IN]):
                    accumulators = self._accumulators.at({**panel_position, POINT: first_point, IN: channel})
                    terms = [abs(accumulators.at({POINT: point}).load()) * c for point, c in enumerate(coefficients)]
                    largest.value = maximum(functools.reduce(maximum, terms), largest.value)
                    origin = taps.at({IN: channel, OUT: output})
                    for tap, value in transforms.transform_from_points(transposed, accumulators, TAPS):
                        origin.at(tap).store(value)
                largest_accumulators.at({OUT: output}).store(largest.value)

    def _transform_output_grad(self, tiles: BlockTiles, output_count: Int) -> None:
        tiling = self._plan.tiling
        tile_strides = tiling.get_tile_strides(self._dy.strides)
        matrices = [matrix.T for matrix in tiling.output_matrices]
        for tile in loop(tiles.offsets.length):
            origin = self._dy.offset_by(tiles.offsets.get_row(tile)[1])
            for output, panel_position in self._plan.loop_output_vectors(output_count):
                dy = origin.at({OUT: output}).view(tile_strides)
                points = self._transformed_dy.at({**panel_position, TILE: tile})
                transforms.transform_to_points(points, matrices, dy, SPATIAL)

    def _reduce_channels(self, block: BlockSlice, db: Ref | None) -> None:
        """Updates the norms of x and dy, and the bias gradient, from the packed blocks."""

        def make_pixel_table(packed: Ref, shape: Shape) -> OffsetTable:
            pixel_count = block.size[BATCH] * count_elements(shape, SPATIAL)
            return OffsetTable.from_strides(pixel_count, count_elements(shape, PIXELS), packed.strides[SPATIAL[-1]])

        dy_pixels = make_pixel_table(self._dy, self._dy_shape)
        self._x_norms.add_pixels(self._x.packed, make_pixel_table(self._x.packed, self._x.packer.shape))
        self._dy_norms.add_pixels(self._dy, dy_pixels)
        accumulate_bias_grad(db, self._dy, block, self._plan.padded_outputs, dy_pixels)
