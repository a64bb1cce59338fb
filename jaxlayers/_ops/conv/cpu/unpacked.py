"""Direct convolution that accesses the source and the result in place.

A depthwise or narrow layer does so little with each element that packing would double its time. This algorithm needs
the channels last and in whole panels, and skips the products with padding.
"""

from jaxlayers._codegen import cost_model
from jaxlayers._codegen.copies import copy_block
from jaxlayers._codegen.cost_model import CostEstimate, compute_oversize, estimate_copy_cycles
from jaxlayers._codegen.cpu_info import CpuInfo
from jaxlayers._codegen.kernel import Kernel
from jaxlayers._codegen.memory import FLOAT32, Ref, allocate_scratch
from jaxlayers._codegen.partition import Task
from jaxlayers._codegen.prefetch import advance_prefetchers
from jaxlayers._codegen.shapes import FLOAT_BYTES, Shape, count_bytes, count_elements, select_axes
from jaxlayers._codegen.tiling import BlockSlice
from jaxlayers._codegen.values import Position
from jaxlayers._ops.conv.cpu.loop_nest import CHANNELS, PIXELS, REDUCTION, LoopNest
from jaxlayers._ops.conv.cpu.microkernel import MAX_REDUCTION_SIZE, rank_microkernels
from jaxlayers._ops.conv.cpu.packing import InputPacker, pack_bias, slice_result
from jaxlayers._ops.conv.cpu.plan import Buffers, ConvPlan
from jaxlayers._ops.conv.cpu.split_reduction import WEIGHTS, Gradients, WeightGradPlan, accumulate_bias_grad
from jaxlayers._ops.conv.cpu.tap_sets import TapSets
from jaxlayers._ops.conv.descriptor import GROUP, IN, MEMBER, OUT, SPATIAL, TAPS

PANEL = "panel"
# A larger kernel has many small tap sets along the edges, and enough work to amortise packing.
_MAX_KERNEL_SIZE, _MAX_DEPTHWISE_TAPS = 7, 16
# These bound the size of the offset tables.
_MAX_TAP_SETS, _MAX_BLOCK_PIXELS = 256, 2048
# One group is a small part of each pixel, and those parts compete for a few cache sets.
_CACHE_CONFLICT_PENALTY = 1.5
# The rows of the source and the result that this block and the prefetched one need.
_CACHED_ROWS = 8


class UnpackedConv(ConvPlan):
    """The forward pass or the input gradient."""

    def estimate_cost(self) -> CostEstimate:
        nest, microkernel, block, _ = self
        reduction, partition = select_axes(block, REDUCTION), self.partition_result()
        weight_bytes = count_bytes({**reduction, **microkernel.pad_channels(block)})
        oversize = compute_oversize(
            max(weight_bytes, _count_block_bytes(nest, block)) / cost_model.L2_BUDGET_BYTES,
            count_elements(nest.get_result_shape(block)) / _MAX_BLOCK_PIXELS,
            count_elements(reduction) / count_elements(nest.phase_counts) / MAX_REDUCTION_SIZE,
        )
        set_sizes = TapSets(nest, block).list_set_sizes()
        cycles = sum(count * microkernel.estimate_cycles(pixels, taps * block[IN]) for count, pixels, taps in set_sizes)
        cycles *= _CACHE_CONFLICT_PENALTY if microkernel.lanes_axis == OUT and nest.sizes[GROUP] > 1 else 1
        # Each task packs its weights once.
        panel_shape = {**reduction, **microkernel.panel_shape}
        pack_cycles = estimate_copy_cycles(panel_shape, nest.weight_strides, microkernel.lanes_axis)
        cycles = (cycles + partition.range_count * pack_cycles) * microkernel.count_panels(block)
        chunk_cycles = cycles / partition.inner_grid.block_count + _estimate_stall_cycles(nest, block)
        return self.scale_block_cost(nest.sizes[IN] // block[IN] * chunk_cycles, oversize)

    def build_kernel(self) -> Kernel:
        def emit_task(task: Task, buffers: Buffers) -> None:
            bias = pack_bias(buffers.bias, task.outer, self.microkernel.pad_channels(self.block))
            for chunk in self.make_grid([IN]).loop_blocks():
                panels = self._pack_weights(buffers.weights, task.outer | chunk)
                for block, next_block in task._replace(outer=task.outer | chunk).loop_blocks():
                    self._compute_block(buffers, panels, bias, block, next_block)

        return self.make_kernel(self.make_phase(self.partition_result(), emit_task))

    def _compute_block(
        self, buffers: Buffers, panels: Ref, bias: Ref | None, block: BlockSlice, next_block: BlockSlice
    ) -> None:
        nest, microkernel, block_shape, _ = self
        source, result = _locate_block(nest, buffers, block)
        call_count = microkernel.count_tiles(count_elements(nest.get_result_shape(block_shape)), block_shape)
        prefetchers = InputPacker(nest, block_shape).make_prefetchers(buffers, next_block, next_block, call_count)
        accumulate = block.origin[IN] > 0
        for pixels, reduction in TapSets(nest, block_shape).loop_sets(block.origin, panels.strides):
            for rows in microkernel.loop_row_tiles(pixels):
                for origin in microkernel.loop_panels(block.size):
                    advance_prefetchers(prefetchers)
                    rhs, panel_bias = self._get_panel(panels, origin), bias and bias.at(origin)
                    output, lhs = result.at(origin), source.at(origin)
                    microkernel.multiply_tile(output, lhs, rhs, rows, reduction, accumulate=accumulate, bias=panel_bias)

    def _get_panel(self, panels: Ref, origin: Position) -> Ref:
        shape = self.microkernel.panel_shape
        panels_per_group = self.block[OUT] // shape[OUT]
        return panels.at({PANEL: origin[GROUP] // shape[GROUP] * panels_per_group + origin[OUT] // shape[OUT]})

    def _pack_weights(self, weights: Ref, channels: BlockSlice) -> Ref:
        _, microkernel, block, _ = self
        shape = {**select_axes(block, (*TAPS, IN)), **microkernel.pad_channels(microkernel.panel_shape)}
        panels = allocate_scratch({PANEL: microkernel.count_panels(block), **shape})
        for origin in microkernel.loop_panels(channels.size):
            copy_block(self._get_panel(panels, origin), weights.at(channels.origin).at(origin), shape)
        return panels


class UnpackedWeightGrad(WeightGradPlan):
    def estimate_block_cycles(self) -> tuple[float, float]:
        nest, microkernel, block, _ = self
        cycles = sum(
            count * microkernel.estimate_cycles(max(taps, 1) * block[IN], pixels)
            for count, pixels, taps in TapSets(nest, block).list_set_sizes()
        )
        mean_cycles = cycles * microkernel.count_panels(block) / self.make_grid(PIXELS).block_count
        return mean_cycles + _estimate_stall_cycles(nest, block), 0

    def compute_usage_ratio(self) -> float:
        dw_bytes = count_bytes(select_axes(self.block, WEIGHTS))
        return (_count_block_bytes(self.nest, self.block) + dw_bytes) / cost_model.L2_BUDGET_BYTES

    def accumulate_gradients(self, gradients: Gradients, task: Task, buffers: Buffers) -> None:
        nest, microkernel, block_shape, _ = self
        call_count = microkernel.count_tiles(count_elements(block_shape, REDUCTION), block_shape)
        for block, next_block in task.loop_blocks():
            x, dy = _locate_block(nest, buffers, block)
            prefetchers = InputPacker(nest, block_shape).make_prefetchers(buffers, next_block, next_block, call_count)
            for pixels, rows in TapSets(nest, block_shape).loop_sets(block.origin, gradients.dw.strides):
                for origin in microkernel.loop_panels(block.size):
                    output, lhs, rhs = (array.at(origin) for array in (gradients.dw, x, dy))
                    microkernel.multiply_panel(output, lhs, rhs, rows, pixels, accumulate=True, prefetchers=prefetchers)
                accumulate_bias_grad(gradients.db, dy, block, count_elements(block_shape, CHANNELS), pixels)


def _locate_block(nest: LoopNest, buffers: Buffers, block: BlockSlice) -> tuple[Ref, Ref]:
    """Returns the origin of `block` in the source and in the result."""
    strided = {axis: block.origin[axis] * window.stride for axis, window in nest.windows.items()}
    return buffers.source.at({**block.origin, **strided}), buffers.result.at(slice_result(nest, block).origin)


def _get_result_block_shape(nest: LoopNest, block: Shape) -> Shape:
    return {**nest.get_result_shape(block), **select_axes(block, CHANNELS)}


def _count_block_bytes(nest: LoopNest, block: Shape) -> int:
    return count_bytes(InputPacker(nest, block).shape, _get_result_block_shape(nest, block))


def _estimate_stall_cycles(nest: LoopNest, block: Shape) -> float:
    result_cycles = estimate_copy_cycles(_get_result_block_shape(nest, block), nest.result_strides)
    return cost_model.MEMORY_STALL_FRACTION * (InputPacker(nest, block).estimate_cycles() + result_cycles)


def list_plans(nest: LoopNest, cpu: CpuInfo) -> list[ConvPlan]:
    """Returns no plan for a conv that needs packing."""
    sizes, tap_count, is_weight_grad = nest.sizes, nest.conv.tap_count, nest.conv.result_role == "w"
    if sizes[IN] == sizes[OUT] == 1:
        axis, is_suitable = GROUP, nest.source_strides[GROUP] == 1 and tap_count <= _MAX_DEPTHWISE_TAPS
    else:
        # Each input is loaded many times, and the result may hold partial sums, so neither can be half precision.
        is_float32 = nest.conv.operand_dtypes[0] == nest.conv.dtype == FLOAT32
        axis, is_suitable = OUT, is_float32 and not is_weight_grad and max(nest.conv.kernel_shape) <= _MAX_KERNEL_SIZE
    microkernels = [each for each in rank_microkernels(axis, sizes, cpu) if sizes[axis] % each.panel_shape[axis] == 0]
    if not (is_suitable and microkernels and nest.result_strides[axis] == 1):
        return []
    max_inputs = max(MAX_REDUCTION_SIZE * count_elements(nest.phase_counts) // tap_count, 1)
    input_count = max(count for count in range(1, max_inputs + 1) if sizes[IN] % count == 0)
    max_block = {**sizes, MEMBER: 1, IN: input_count, **{name: min(sizes[name], _MAX_BLOCK_PIXELS) for name in PIXELS}}
    multiples = {**microkernels[0].panel_shape, **select_axes(max_block, REDUCTION)}
    if is_weight_grad:  # the bias gradient sums a pixel's channels as one run, of the same length in every block
        multiples[GROUP] = sizes[GROUP]
    else:  # long runs stream fastest, so rows stay whole while a few of them fit in the cache
        pixel_bytes = sizes[GROUP] * max(sizes[IN], sizes[OUT]) * FLOAT_BYTES
        multiples[SPATIAL[-1]] = max(cost_model.L2_BUDGET_BYTES // (_CACHED_ROWS * pixel_bytes), 1)
    algorithm = UnpackedWeightGrad if is_weight_grad else UnpackedConv
    plan = algorithm.search_block(nest, microkernels[0], cpu.thread_count, max_block, multiples)
    fits = TapSets(nest, plan.block).count_sets() <= _MAX_TAP_SETS and plan.estimate_cost().oversize == 1
    return [plan] if fits else []
