"""Recomputes directly each weight gradient that Winograd's algorithm may have got wrong.

The algorithm's products mix the taps of a filter, so each tap receives the rounding error of its neighbours. No value
is ever rounded to zero: it is kept, recomputed, or proved to have only zero terms.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence

from jaxlayers._codegen import values
from jaxlayers._codegen.bits import has_set_bit
from jaxlayers._codegen.control_flow import Variable, loop, when
from jaxlayers._codegen.copies import allocate_zeros, fill_zeros, loop_vector_groups, loop_vectors
from jaxlayers._codegen.lanes import loop_true_lanes, reduce_lanes
from jaxlayers._codegen.memory import Ref, allocate_scratch, open_scratch_scope
from jaxlayers._codegen.offset_tables import OffsetTable
from jaxlayers._codegen.partition import Task
from jaxlayers._codegen.shapes import Shape, count_elements, select_axes
from jaxlayers._codegen.tiling import BlockSlice, loop_positions, unravel_index
from jaxlayers._codegen.values import Condition, Int, Position, Vector, is_finite, maximum, minimum, splat, where
from jaxlayers._core.integers import ceil_div
from jaxlayers._ops.conv.cpu.direct_weight_grad import DirectWeightGrad
from jaxlayers._ops.conv.cpu.loop_nest import PIXELS, REDUCTION
from jaxlayers._ops.conv.cpu.plan import Buffers
from jaxlayers._ops.conv.cpu.winograd.term_mask import compute_term_mask
from jaxlayers._ops.conv.cpu.winograd.transforms import replace_non_finite
from jaxlayers._ops.conv.descriptor import IN, OUT, SPATIAL, TAPS

_UNIT_ROUNDOFF = 2.0**-24
# A gradient's error bound is the larger of two terms. This one is relative to the largest gradient of its filter.
_FILTER_ERROR = 3e-5
# This one is relative to norm(x) * norm(dy), which bounds every partial sum. It covers a filter whose terms cancel.
_NORM_ERROR = 4 * _UNIT_ROUNDOFF
# The typical error is about 10 unit roundoffs of the accumulators. Up to this ratio of the largest accumulator to a
# tap's largest gradient, the tap is therefore accurate to 1e-5.
_MAX_ACCUMULATOR_RATIO = 16
# Uncorrelated operands give gradients of about norm(x) * norm(dy) / sqrt(pixel count). If a tap's largest gradient is
# smaller by this ratio, its terms cancel, and the accumulators may have been far above their final values.
_MAX_CANCELLATION_RATIO = 2
# Bounds what a sum of squares loses to underflow: 2**26 squares below 2**-126.
_UNDERFLOW_BOUND = 2.0**-100
# Recomputing one gradient costs as much as this many gradients in the microkernel.
_SCALAR_RECOMPUTE_COST = 400
# The term mask costs about a fifth of the pass. It is computed once this many recomputed gradients have been zero.
_ZEROS_BEFORE_TERM_MASK = 8


def _merge_tap_axes(gradients: Ref) -> Ref:
    return gradients.view({**gradients.strides, "tap": gradients.strides[TAPS[-1]]})


class ChannelNorms:
    """Accumulates an upper bound on the L2 norm of each channel of an operand, over a task's pixels."""

    def __init__(self, channels: Shape) -> None:
        self._channels, self._square_sums, self._maxima = channels, allocate_zeros(channels), allocate_zeros(channels)

    def add_pixels(self, packed: Ref, pixels: OffsetTable) -> None:
        """Adds the pixels of a `packed` block. The last column of `pixels` holds their offsets."""
        for group in loop_vector_groups(self._channels, packed, self._square_sums, self._maxima):
            totals = [[Variable(ref.load()) for ref in refs[1:]] for refs, _ in group]
            for *_, offset in pixels.loop_rows():
                for (square_sum, largest), (refs, _) in zip(totals, group, strict=True):
                    value = refs[0].offset_by(offset).load()
                    square_sum.value = values.multiply_add(value, value, square_sum.value)
                    largest.value = maximum(abs(value), largest.value)
            for (square_sum, largest), (refs, _) in zip(totals, group, strict=True):
                refs[1].store(square_sum.value)
                refs[2].store(largest.value)

    def load_norms(self, channels: Position) -> Vector:
        """Returns the norms at `channels`, with the lanes along the outputs. Only an all-zero channel's is zero."""
        square_sum, largest = (array.at(channels).load_along(OUT) for array in (self._square_sums, self._maxima))
        return values.sqrt(square_sum + where(largest > 0, splat(_UNDERFLOW_BOUND), splat(0)))


class Guard:
    """Checks the weight gradients of one task."""

    def __init__(self, direct: DirectWeightGrad, buffers: Buffers, task: Task, norms: Sequence[ChannelNorms]) -> None:
        self._direct, self._buffers, self._task, self._norms = direct, buffers, task, norms
        self._taps, layout = select_axes(direct.block, TAPS), direct.compute_layout()
        gradient_count = count_elements(direct.block, (*REDUCTION, OUT))
        scalar_budget = gradient_count // _SCALAR_RECOMPUTE_COST + _ZEROS_BEFORE_TERM_MASK
        self._scalar_budget: Variable[Int] = Variable(scalar_budget)
        self._zero_count: Variable[Int] = Variable(0)
        self._has_term_mask: Variable[Int] = Variable(0)
        self._mask_shape = {"element": layout.size}
        self._term_mask = _merge_tap_axes(allocate_scratch(self._mask_shape).view(layout.dw_strides))

    def check_gradients(self, dw: Ref, largest_accumulators: Ref) -> None:
        """Recomputes single gradients within the budget. Past it, or if a whole tap is inaccurate, whole panels."""
        nest, microkernel, block, _ = self._direct
        filters = _merge_tap_axes(dw)
        smallest_taps = self._find_smallest_taps(filters)
        pixel_count = splat(self._task.stop - self._task.start) * count_elements(block, PIXELS)
        for origin in microkernel.loop_panels(self._task.outer.size):
            panel = microkernel.slice_panel(self._task.outer, origin, nest.sizes)
            stop, checksum = origin[OUT] + panel.size[OUT], Variable(splat(0))
            for output in loop(stop, start=origin[OUT], step=microkernel.lane_count):
                smallest_tap, accumulator = (a.at({OUT: output}).load() for a in (smallest_taps, largest_accumulators))
                max_norm = smallest_tap * _MAX_CANCELLATION_RATIO * values.sqrt(pixel_count)
                # No norm is within a limit of NaN.
                norm_limit = where(smallest_tap * _MAX_ACCUMULATOR_RATIO >= accumulator, max_norm, splat(math.nan))
                is_valid = values.make_lane_mask(stop - output)
                for channel in loop(panel.size[IN]):
                    self._update_term_mask()
                    channels = {IN: channel, OUT: output}
                    checksum.value += self._check_filters(filters.at(channels), channels, norm_limit, is_valid) * 0
            with when((~is_finite(checksum.value)).any()):
                self._recompute_panel(dw.at(origin), panel)

    def _update_term_mask(self) -> None:
        has_many_zeros = self._zero_count.value > _ZEROS_BEFORE_TERM_MASK - 1
        with when(has_many_zeros & (self._has_term_mask.value < 1)), open_scratch_scope():
            fill_zeros(self._term_mask.view({"element": 1}), self._mask_shape)
            compute_term_mask(self._direct, self._buffers, self._task, self._term_mask)
            self._has_term_mask.value = 1

    def _find_smallest_taps(self, filters: Ref) -> Ref:
        """Returns, per output channel, the minimum over the taps of its `vmap` member's largest finite gradient."""
        size, outputs = self._task.outer.size, select_axes(self._direct.block, [OUT])
        smallest_taps, maxima = allocate_zeros(outputs), allocate_scratch(outputs)
        if self._direct.nest.conv.has_input_members:  # the maxima would mix members, and zeros reject every filter
            return smallest_taps
        for tap in loop(count_elements(self._taps)):
            for output in loop(size[OUT], step=self._direct.microkernel.lane_count):
                largest = Variable(splat(0))
                for channel in loop(size[IN]):
                    value = filters.at({"tap": tap, IN: channel, OUT: output}).load()
                    # Adding `value * 0` turns an infinity into a NaN, which `maximum` skips.
                    largest.value = maximum(values.multiply_add(value, 0, abs(value)), largest.value)
                maxima.at({OUT: output}).store(largest.value)
            for origin, member_size in self._loop_members():
                largest = Variable(splat(0))
                for (ref,), count in loop_vectors(member_size, maxima.at(origin)):
                    largest.value = maximum(ref.load(count), largest.value)
                tap_largest = reduce_lanes(largest.value, maximum)
                for (ref,), count in loop_vectors(member_size, smallest_taps.at(origin)):
                    ref.store(where(tap > 0, minimum(tap_largest, ref.load(count)), tap_largest), count)
        return smallest_taps

    def _loop_members(self) -> Iterator[BlockSlice]:
        """Yields the task's output channels of each `vmap` member."""
        conv, (origin, size) = self._direct.nest.conv, self._task.outer
        member_outputs = math.gcd(conv.member_outputs or 0, conv.group_outputs)  # a shard may hold part of a member
        for member_start in loop(size[OUT], start=0 - origin[OUT] % member_outputs, step=member_outputs):
            start = maximum(member_start, 0)
            yield BlockSlice({OUT: start}, {OUT: minimum(member_start + member_outputs, size[OUT]) - start})

    def _check_filters(self, filters: Ref, channels: Position, norm_limit: Vector, is_valid: Condition) -> Vector:
        """Checks a vector of `filters`. Returns each one's sum, which is not finite if a gradient is left rejected."""
        norm = functools.reduce(operator.mul, [norms.load_norms(channels) for norms in self._norms])
        smallest, largest, checksum = (Variable(splat(value)) for value in (math.inf, 0, 0))
        for tap in loop(count_elements(self._taps)):
            value = filters.at(tap=tap).load()
            smallest.value, largest.value = minimum(abs(value), smallest.value), maximum(abs(value), largest.value)
            checksum.value += value
        is_accurate = (norm_limit >= norm) & is_finite(norm + checksum.value)
        error_bound = maximum(norm * _NORM_ERROR, largest.value * _FILTER_ERROR)
        with when((is_valid & (~is_accurate | (smallest.value < error_bound))).any()):
            for tap in loop(count_elements(self._taps)):
                gradients, term_mask = filters.at(tap=tap), self._term_mask.at(channels, tap=tap).load()
                has_terms = where(self._has_term_mask.value > 0, term_mask, splat(1))
                value = where(is_accurate, where(has_set_bit(has_terms), gradients.load(), splat(0)), splat(math.nan))
                gradients.store(value)
                for lane in loop_true_lanes((abs(value) < error_bound) & has_set_bit(has_terms) & is_valid):
                    self._recompute_gradient(gradients.offset_by(lane), {**channels, OUT: channels[OUT] + lane}, tap)
                checksum.value += gradients.load()
        return where(is_valid, checksum.value, splat(0))

    def _recompute_gradient(self, gradient: Ref, channels: Position, tap: Int) -> None:
        """Stores a NaN instead once the budget is spent, which leaves the gradient to `_recompute_panel`."""
        gradient.store(splat(math.nan), 1)
        with when(self._scalar_budget.value > 0):
            gradient.store(total := self._sum_terms(channels, unravel_index(tap, self._taps)), 1)
            self._scalar_budget.value -= 1
            self._zero_count.value += where(total.equals(0).any(), 1, 0)

    def _sum_terms(self, channels: Position, tap: Position) -> Vector:
        """Sums one gradient in the order of `_recompute_panel`, so that its bits do not depend on the budget."""
        nest, buffers, total = self._direct.nest, self._buffers, Variable(splat(0))
        x, dy = (array.at(self._task.outer.origin).at(channels) for array in (buffers.source, buffers.result))
        for (start, size), _ in self._task.loop_blocks():
            ranges, origin = {axis: (start[axis], size[axis]) for axis in PIXELS}, x
            for (axis, window), tap_axis in zip(nest.windows.items(), TAPS, strict=True):
                shift = tap[tap_axis] * window.dilation - window.low_padding
                # Skips the pixels whose tap reads padding.
                first, stop = (ceil_div(maximum(edge - shift, 0), window.stride) for edge in (0, window.source_size))
                first, stop = maximum(first, start[axis]), minimum(stop, start[axis] + size[axis])
                ranges[axis], origin = (first, stop - first), origin.at({axis: shift})
            strided = {axis: x.strides[axis] * nest.windows[axis].stride for axis in SPATIAL}
            origin, block_sum = origin.view({**x.strides, **strided}), Variable(splat(0))
            for pixel in loop_positions(ranges):
                lhs, rhs = origin.at(pixel).load_splat(), dy.at(pixel).load_splat()
                block_sum.value = values.multiply_add(lhs, rhs, block_sum.value)
            total.value += block_sum.value
        return total.value

    def _recompute_panel(self, dw: Ref, panel: BlockSlice) -> None:
        _, microkernel, block, _ = self._direct
        direct = self._direct._replace(block={**block, OUT: min(block[OUT], microkernel.panel_width)})
        layout = direct.compute_layout()
        gradients = layout.view_memory(allocate_zeros({"element": layout.size}), has_bias=False)
        direct.accumulate_gradients(gradients, self._task._replace(outer=panel), self._buffers)
        replace_non_finite(dw, gradients.dw, panel.size)
