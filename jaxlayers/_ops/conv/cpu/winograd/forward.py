"""The forward pass and the input gradient, by Winograd's algorithm.

Its products mix the taps of a filter. An output on which that could matter is replaced with a NaN sentinel, and then
every non-finite output is recomputed by direct convolution.
"""

import math
from collections.abc import Sequence

from jaxlayers._codegen import cost_model, shapes
from jaxlayers._codegen.control_flow import Variable, loop, when
from jaxlayers._codegen.copies import copy_block, fill_zeros
from jaxlayers._codegen.cost_model import L2_BUDGET_BYTES, CostEstimate, compute_oversize, estimate_copy_cycles
from jaxlayers._codegen.kernel import Kernel, Phase
from jaxlayers._codegen.lanes import has_match
from jaxlayers._codegen.memory import Ref, allocate_scratch
from jaxlayers._codegen.offset_tables import OffsetTable
from jaxlayers._codegen.partition import Task
from jaxlayers._codegen.prefetch import Prefetcher
from jaxlayers._codegen.shapes import Shape, compute_extent, compute_strides, count_bytes, count_elements, select_axes
from jaxlayers._codegen.tiling import BlockSlice, Grid, unravel_index
from jaxlayers._codegen.values import Int, Position, Vector, is_equal, is_nan, maximum, minimum, splat, where
from jaxlayers._core.integers import ceil_div, round_up
from jaxlayers._ops.conv.cpu.direct import OutputBlock, search_plan
from jaxlayers._ops.conv.cpu.loop_nest import CHANNELS, PIXELS, REDUCTION
from jaxlayers._ops.conv.cpu.microkernel import MAX_REDUCTION_SIZE
from jaxlayers._ops.conv.cpu.packing import pack_bias, slice_result, store_result
from jaxlayers._ops.conv.cpu.plan import Buffers
from jaxlayers._ops.conv.cpu.winograd import transforms
from jaxlayers._ops.conv.cpu.winograd.transforms import PANEL, POINT, STREAMED_BYTES, TILE, InputBlock, WinogradPlan
from jaxlayers._ops.conv.descriptor import GROUP, IN, MEMBER, OUT, SPATIAL, TAPS

# A tap adds its rounding error to outputs that read only zeros through it, so no tap may exceed another by more.
_MAX_TAP_RATIO = 128
_MIN_NORMAL = 2.0**-126
# The cycles to load a vector of transformed weights, by their total size: they stay in the L2 cache, in a small part of
# the last-level cache, in most of it, or in neither.
_WEIGHT_LOAD_CYCLES = ((L2_BUDGET_BYTES, 0.5), (3 * STREAMED_BYTES, 2), (8 * STREAMED_BYTES, 3), (math.inf, 8))


def _estimate_load_cycles(weight_bytes: int) -> float:
    return next(cycles for limit, cycles in _WEIGHT_LOAD_CYCLES if weight_bytes < limit)


class WinogradConv(WinogradPlan):
    @property
    def _transformed_weight_shape(self) -> Shape:
        sizes = self.nest.sizes
        panels = self.make_panel_shape(self.tiling.point_count, select_axes(sizes, [IN]), sizes[OUT])
        return {**select_axes(sizes, (MEMBER, GROUP)), **panels}

    @property
    def _panel_grid(self) -> Grid:
        return Grid(self.nest.sizes, {MEMBER: 1, **self.microkernel.panel_shape}, CHANNELS)

    def bound_workspace_bytes(self) -> tuple[int, int]:
        panel_bytes = count_bytes(select_axes(self.nest.sizes, REDUCTION)) * self.microkernel.panel_width
        return count_bytes(self._transformed_weight_shape), max(super().bound_workspace_bytes()[1], panel_bytes)

    def estimate_cost(self) -> CostEstimate:
        (nest, microkernel, block, thread_count), tiling = self, self.tiling
        tile_count, panel_count = tiling.count_tiles(block), microkernel.count_panels(block)
        phase_count, chunk_count = len(tiling.phases), self.make_grid([IN]).block_count
        weight_bytes = count_bytes(self._transformed_weight_shape)
        transform_cycles = transforms.estimate_transform_cycles(self.count_scratch_bytes())
        load_cycles = _estimate_load_cycles(weight_bytes // nest.conv.group_count)

        pack_cycles = self.make_packer().estimate_cycles(IN) * (phase_count if chunk_count > 1 else 1)
        point_cycles = tile_count * ceil_div(block[IN], microkernel.lane_count) * transform_cycles
        multiply_cycles = tiling.used_fraction * microkernel.estimate_cycles(tile_count, block[IN])
        point_cycles += panel_count * (multiply_cycles + block[IN] * microkernel.nr * load_cycles)
        store_cycles = estimate_copy_cycles({**nest.get_result_shape(block), OUT: block[OUT]}, nest.result_strides, OUT)
        accumulator_vectors = phase_count * tile_count * tiling.accumulator_count * panel_count * microkernel.nr
        store_cycles += accumulator_vectors * transform_cycles
        oversize = compute_oversize(self.compute_usage_ratio(), block[IN] / MAX_REDUCTION_SIZE)
        chunk_cycles = pack_cycles + tiling.point_count * point_cycles
        cost = self.scale_block_cost(chunk_count * chunk_cycles + store_cycles, oversize)

        filter_cycles = estimate_copy_cycles(select_axes(nest.sizes, (*CHANNELS, *REDUCTION)), nest.weight_strides, OUT)
        vector_count = weight_bytes / shapes.FLOAT_BYTES / microkernel.lane_count
        vector_cycles = transforms.estimate_transform_cycles(weight_bytes) + 2 * _estimate_load_cycles(weight_bytes)
        filter_cycles += vector_count * vector_cycles
        filter_wall_cycles = cost_model.estimate_wall_cycles(thread_count, self._panel_grid.block_count, filter_cycles)
        return CostEstimate(cost.total_cycles + filter_cycles, cost.wall_cycles + filter_wall_cycles, oversize)

    def build_kernel(self) -> Kernel:
        """Its first phase writes the transformed weights, and each output channel's lower bound, to shared memory."""
        weight_shape, sizes = self._transformed_weight_shape, self.nest.sizes
        weight_strides = compute_strides(weight_shape, POINT)
        bound_shape = {**select_axes(sizes, (MEMBER, GROUP)), OUT: round_up(sizes[OUT], self.microkernel.panel_width)}
        bound_offset = round_up(compute_extent(weight_strides, weight_shape), shapes.FLOATS_PER_LINE)

        def view_shared(shared: Ref) -> tuple[Ref, Ref]:
            return shared.view(weight_strides), shared.offset_by(bound_offset).view(compute_strides(bound_shape))

        def transform_weights(index: Int, *refs: Ref) -> None:
            buffers = self.view_buffers(refs)
            self._transform_panel(buffers.weights, self._panel_grid.get_block(index), *view_shared(buffers.shared))

        def convolve_blocks(task: Task, buffers: Buffers) -> None:
            for index in loop(task.stop, start=task.start):
                block = _WinogradBlock(self, buffers, task, index)
                block.compute_outputs(*view_shared(buffers.shared), block.make_prefetchers())
                block.recompute_non_finite()
                block.store_result()

        return self.make_kernel(
            Phase(self._panel_grid.block_count, transform_weights),
            self.make_phase(self.partition_result(), convolve_blocks),
            shared_bytes=bound_offset * shapes.FLOAT_BYTES + count_bytes(bound_shape),
        )

    def locate_panel(self, transformed_weights: Ref, origin: Position) -> Ref:
        return transformed_weights.at({**origin, PANEL: origin[OUT] // self.microkernel.panel_width, OUT: 0})

    def _transform_panel(self, weights: Ref, panel: BlockSlice, transformed_weights: Ref, lower_bounds: Ref) -> None:
        reduction = select_axes(self.nest.sizes, REDUCTION)
        width, lane_count = self.microkernel.panel_width, self.microkernel.lane_count
        packed = allocate_scratch({**reduction, OUT: width})
        copy_block(packed, weights.at(panel.origin), {**reduction, **panel.size})
        target = self.locate_panel(transformed_weights, panel.origin)
        for matrices, first_point, taps in transforms.loop_filter_weights(self.tiling, packed):
            for channel in loop(reduction[IN]):
                for output in loop(width, step=lane_count):
                    channels = {IN: channel, OUT: output}
                    points = target.at({**channels, POINT: first_point})
                    transforms.transform_to_points(points, matrices, taps.at(channels), TAPS)
        for output in loop(width, step=lane_count):
            bounds = lower_bounds.at(panel.origin).at({OUT: output})
            bounds.store(_compute_lower_bound(packed.at({OUT: output}), reduction))


def _compute_lower_bound(filters: Ref, shape: Shape) -> Vector:
    """Returns the smallest output that each of `filters` may keep, or NaN if all must be computed directly."""
    min_magnitude, weakest_tap, strongest_tap = (Variable(splat(value)) for value in (math.inf, math.inf, 0))
    min_weight = Variable(splat(math.inf))
    for tap in loop(count_elements(shape, TAPS)):
        tap_magnitude = Variable(splat(0))
        for channel in loop(shape[IN]):
            weight = filters.at({IN: channel, TAPS[-1]: tap}).load()
            magnitude, min_weight.value = abs(weight), minimum(weight, min_weight.value)
            extremes = minimum(magnitude, min_magnitude.value), maximum(magnitude, tap_magnitude.value)
            min_magnitude.value, tap_magnitude.value = extremes
        weakest_tap.value = minimum(tap_magnitude.value, weakest_tap.value)
        strongest_tap.value = maximum(tap_magnitude.value, strongest_tap.value)
    # A zero weight must mask its input, however large that is, which only direct convolution does.
    is_safe = (min_magnitude.value > 0) & (strongest_tap.value < weakest_tap.value * _MAX_TAP_RATIO)
    # With positive operands, cancellation can give a negative or zero output where direct convolution gives neither.
    lower_bound = where(min_weight.value > 0, splat(_MIN_NORMAL), splat(-math.inf))
    return where(is_safe, lower_bound, splat(math.nan))


class _WinogradBlock:
    """Computes block `index` of a task in scratch."""

    def __init__(self, plan: WinogradConv, buffers: Buffers, task: Task, index: Int) -> None:
        self._plan, self._buffers, self._task, self._index = plan, buffers, task, index
        self._block = task.get_block(index)
        tiling, channels = plan.tiling, {OUT: plan.padded_outputs}
        self._input = InputBlock(plan)
        tiles = {TILE: tiling.count_tiles(plan.block)}
        self._accumulator_shape = plan.make_panel_shape(tiling.accumulator_count, tiles, plan.block[OUT])
        self._accumulators = allocate_scratch(self._accumulator_shape, POINT)
        output_shape = plan.nest.get_result_shape(tiling.pad_to_tiles(plan.block))
        self._outputs = allocate_scratch({**output_shape, **channels}, SPATIAL[-1])
        self._cell_strides = plan.nest.get_cell_strides(self._outputs.strides)
        self._tiles = self._input.make_tiles(task.inner_grid, self._block, self._cell_strides)
        self._checksums = allocate_scratch(channels)  # NaN for each channel that has a non-finite output

    def make_prefetchers(self) -> Sequence[Prefetcher]:
        """Returns prefetchers for the next block's first chunk of inputs, and for this block's result."""
        plan = self._plan
        tile_count = plan.microkernel.count_tiles(self._tiles.offsets.max_length, plan.block)
        call_count = plan.make_grid([IN]).block_count * plan.tiling.point_count * tile_count
        next_block = self._task.get_block(self._index + 1)
        return self._input.packer.make_prefetchers(self._buffers, next_block, self._block, call_count)

    def compute_outputs(self, transformed_weights: Ref, lower_bounds: Ref, prefetchers: Sequence[Prefetcher]) -> None:
        plan, (origin, size) = self._plan, self._task.outer
        bias = pack_bias(self._buffers.bias, self._task.outer, {OUT: plan.padded_outputs})
        for output in loop(size[OUT], step=plan.microkernel.lane_count):
            self._checksums.at({OUT: output}).store(splat(0))
        lower_bounds = lower_bounds.at(origin)
        has_safe_filter = has_match(lower_bounds, 0, size[OUT], lambda bound: ~is_nan(bound))
        for phase in loop(len(plan.tiling.phases)):
            with when(has_safe_filter):
                self._accumulate_products(phase, plan.locate_panel(transformed_weights, origin), prefetchers)
            self._transform_outputs(phase, lower_bounds, bias)

    def recompute_non_finite(self) -> None:
        nest, microkernel, block, _ = self._plan
        block = {**block, OUT: min(block[OUT], microkernel.panel_width)}
        direct_plan = search_plan(nest, microkernel, 1, block, select_axes(block, (*PIXELS, *CHANNELS)))
        for origin in microkernel.loop_panels(self._task.outer.size):
            panel = microkernel.slice_panel(self._task.outer, origin, nest.sizes)
            with when(has_match(self._checksums, origin[OUT], origin[OUT] + panel.size[OUT], is_nan)):
                direct = OutputBlock(direct_plan, self._buffers, self._task._replace(outer=panel), self._index)
                direct.compute_products()
                outputs, size = self._outputs.at(origin), slice_result(nest, self._block | panel).size
                transforms.replace_non_finite(outputs, direct.accumulators, size)

    def store_result(self) -> None:
        store_result(self._plan.nest, self._buffers.result, self._outputs, self._block)

    def _accumulate_products(self, phase: Int, weights: Ref, prefetchers: Sequence[Prefetcher]) -> None:
        (_, microkernel, block, _), tiling = self._plan, self._plan.tiling
        chunks, inputs, width = self._plan.make_grid([IN]), self._input, microkernel.panel_width
        has_one_product_each = all(
            len(sub_filters) == 1 and len(tiling.accumulators[sub_filters[0].shape]) == tiling.accumulator_count
            for sub_filters in tiling.phases
        )
        accumulate = chunks.block_count > 1 or not has_one_product_each
        if accumulate:
            fill_zeros(self._accumulators, self._accumulator_shape)
        call_count = microkernel.count_tiles(self._tiles.offsets.max_length, microkernel.panel_shape)
        for chunk in chunks.loop_blocks():
            with when(chunks.block_count > 1 or is_equal(phase, 0)):
                inputs.packer.pack_block(inputs.packed, self._buffers.source, self._block | chunk)
            reduction = OffsetTable.from_strides(chunk.size[IN], block[IN], 1, width)
            for sub_filter in inputs.loop_sub_filters(phase, self._tiles, chunk.size[IN]):
                for point, accumulator in transforms.loop_points(tiling, sub_filter):
                    rows = self._tiles.select_tiles(accumulator, inputs.transformed.strides[TILE], width)
                    for panel in loop(ceil_div(self._block.size[OUT], width)):
                        rhs = weights.at({**chunk.origin, POINT: sub_filter.first_point + point, PANEL: panel})
                        output = self._accumulators.at({POINT: accumulator, PANEL: panel})
                        next_panel = Prefetcher(rhs.at({PANEL: 1}), {IN: block[IN], OUT: width}, call_count)
                        lhs, all_prefetchers = inputs.transformed.at({POINT: point}), (*prefetchers, next_panel)
                        microkernel.multiply_panel(
                            output, lhs, rhs, rows, reduction, accumulate=accumulate, prefetchers=all_prefetchers
                        )
                        if self._tiles.has_partial_tiles and not accumulate:  # a stale NaN would trigger recomputing
                            stop = rows.start + rows.length
                            fill_zeros(output, {TILE: rows.start, OUT: width})
                            fill_zeros(output.at({TILE: stop}), {TILE: self._tiles.offsets.length - stop, OUT: width})

    def _transform_outputs(self, phase: Int, lower_bounds: Ref, bias: Ref | None) -> None:
        plan, tiling = self._plan, self._plan.tiling
        tile_strides = {**tiling.get_tile_strides(self._cell_strides), OUT: 1}
        outputs = self._outputs.at(unravel_index(phase, plan.nest.phase_counts)).view(tile_strides)
        for tile in loop(self._tiles.offsets.length):
            origin = outputs.offset_by(self._tiles.offsets.get_row(tile)[1])
            for output, panel_position in plan.loop_output_vectors(self._block.size[OUT]):
                checksum, lower_bound = (array.at({OUT: output}).load() for array in (self._checksums, lower_bounds))
                channel_bias = bias and bias.at({OUT: output})
                accumulators = self._accumulators.at({**panel_position, TILE: tile})
                for position, value in transforms.transform_from_points(tiling.output_matrices, accumulators, SPATIAL):
                    value = plan.microkernel.add_bias(where(value >= lower_bound, value, splat(math.nan)), channel_bias)
                    origin.at({**position, OUT: output}).store(value)
                    checksum += value
                self._checksums.at({OUT: output}).store(checksum * 0)
