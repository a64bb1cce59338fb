"""Packs blocks of the arrays into scratch, and copies results back."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from jaxlayers._codegen.control_flow import loop
from jaxlayers._codegen.copies import copy_block, fill_zeros
from jaxlayers._codegen.cost_model import estimate_copy_cycles
from jaxlayers._codegen.memory import Ref, allocate_scratch
from jaxlayers._codegen.prefetch import Prefetcher
from jaxlayers._codegen.shapes import Shape
from jaxlayers._codegen.tiling import BlockSlice
from jaxlayers._codegen.values import Int, Position, is_equal, maximum, minimum, where
from jaxlayers._core.integers import ceil_div, round_up
from jaxlayers._ops.conv.cpu.loop_nest import PIXELS, AxisWindow, LoopNest
from jaxlayers._ops.conv.cpu.plan import Buffers
from jaxlayers._ops.conv.descriptor import BATCH, GROUP, IN, OUT, SPATIAL, TAPS

# Copying a contiguous run of which this few elements are read is as fast as gathering them.
_MAX_COPIED_STEP = 4


class _SourceRange(NamedTuple):
    """The source indices that a block's first cells read, on one axis."""

    start: int
    step: int
    length: int


def _find_source_range(window: AxisWindow, cell_count: int, tap_count: int, is_contiguous: bool) -> _SourceRange:
    """Skips the indices that a stride never reads, unless that would break up the source's contiguous runs."""
    start, last = sorted((window.get_source_index(0), window.get_source_index(tap_count - 1)))
    step = math.gcd(window.stride, window.dilation if tap_count > 1 else 0)
    step = 1 if is_contiguous and step <= _MAX_COPIED_STEP else step
    return _SourceRange(start, step, ((cell_count - 1) * window.stride + last - start) // step + 1)


class InputPacker:
    """Packs the part of the source that a block reads, with zeros for the padding.

    A block of taps must start at a multiple of `lhs_dilation`, so that its taps have the same phases in every block.
    """

    def __init__(self, nest: LoopNest, block: Shape, cells: Shape | None = None) -> None:
        """The packed block covers `cells`, which may exceed those of `block`."""
        self._nest, self._block, cells = nest, block, cells or block
        self._ranges = {
            axis: _find_source_range(nest.windows[axis], cells[axis], block[tap_axis], nest.source_strides[axis] == 1)
            for axis, tap_axis in zip(SPATIAL, TAPS, strict=True)
        }
        lengths = {axis: each.length for axis, each in self._ranges.items()}
        self.shape = {BATCH: block[BATCH], **lengths, GROUP: block[GROUP], IN: block[IN]}

    @property
    def source_strides(self) -> Shape:
        """The strides in the source between neighbouring packed elements."""
        strides = self._nest.source_strides
        return {**strides, **{axis: strides[axis] * each.step for axis, each in self._ranges.items()}}

    def estimate_cycles(self, innermost_axis: str | None = None) -> float:
        return estimate_copy_cycles(self.shape, self.source_strides, innermost_axis)

    def get_cell_strides(self, packed: Ref) -> Shape:
        steps = {axis: self._nest.windows[axis].stride // each.step for axis, each in self._ranges.items()}
        return {axis: packed.strides[axis] * steps.get(axis, 1) for axis in PIXELS}

    def get_tap_strides(self, packed: Ref) -> Shape:
        """Returns the strides in `packed` between neighbouring taps of a forward pass."""
        axes = zip(SPATIAL, TAPS, strict=True)
        return {tap_axis: packed.strides[axis] * self.get_packed_index(axis, 1) for axis, tap_axis in axes}

    def get_packed_index(self, axis: str, tap: int) -> int:
        """Returns the packed index along `axis` that the block's first cell reads through the block's `tap`."""
        start, step, _ = self._ranges[axis]
        return (self._nest.windows[axis].get_source_index(tap) - start) // step

    def pack_block(self, packed: Ref, source: Ref, block: BlockSlice) -> None:
        starts, origin = self._locate_block(source, block.origin)
        axes = zip(SPATIAL, TAPS, strict=True)
        valid = {axis: self._find_valid_range(axis, tap_axis, starts[axis]) for axis, tap_axis in axes}
        shape = {**self.shape, **{axis: block.size[axis] for axis in (BATCH, GROUP, IN)}}
        _copy_with_padding(packed, origin, shape, valid)

    def make_prefetchers(
        self, buffers: Buffers, source_block: BlockSlice, result_block: BlockSlice, call_count: int
    ) -> list[Prefetcher]:
        """Returns prefetchers for the inputs of `source_block`, and for `result_block` of the result."""
        nest, block = self._nest, self._block
        lengths = {axis: min(each.length, nest.windows[axis].source_size) for axis, each in self._ranges.items()}
        result = buffers.result.at(slice_result(nest, result_block).origin)
        return [
            Prefetcher(self._locate_block(buffers.source, source_block.origin)[1], self.shape | lengths, call_count),
            Prefetcher(result, {**nest.get_result_shape(block), GROUP: block[GROUP], OUT: block[OUT]}, call_count),
        ]

    def _locate_block(self, source: Ref, origin: Position) -> tuple[Position, Ref]:
        """Returns the source indices, and the address, of the first packed element of the block at `origin`."""
        axes = zip(SPATIAL, TAPS, strict=True)
        starts = {axis: self._compute_start(axis, origin[axis], origin.get(tap_axis, 0)) for axis, tap_axis in axes}
        return starts, source.at({**origin, **starts}).view(self.source_strides)

    def _compute_start(self, axis: str, cell: Int, tap: Int) -> Int:
        window = self._nest.windows[axis]
        return cell * window.stride + tap // window.lhs_dilation * window.dilation + self._ranges[axis].start

    def _find_valid_range(self, axis: str, tap_axis: str, start: Int) -> tuple[Int, Int]:
        """Returns the packed range that is not padding. A bound that is the same in every block is a Python int."""
        source_size, (_, step, length) = self._nest.windows[axis].source_size, self._ranges[axis]
        sizes, block = self._nest.sizes, self._block
        last_cell, last_tap = (round_up(sizes[name], block[name]) - block[name] for name in (axis, tap_axis))
        extreme_starts = [self._compute_start(axis, cell, tap) for cell in (0, last_cell) for tap in (0, last_tap)]

        def count_before(index: int, start: Int) -> Int:
            return minimum(ceil_div(maximum(index - start, 0), step), length)

        def find_bound(index: int) -> Int:
            counts = {count_before(index, extreme) for extreme in extreme_starts}
            return counts.pop() if len(counts) == 1 else count_before(index, start)

        return find_bound(0), find_bound(source_size)


def _copy_with_padding(target: Ref, source: Ref, shape: Position, valid: Mapping[str, tuple[Int, Int]]) -> None:
    """Copies the (start, stop) range of each axis in `valid`, and fills the rest of `shape` with zeros."""
    for axis, (start, stop) in valid.items():
        if is_equal(start, 0) is not True or is_equal(stop, shape[axis]) is not True:
            for side in loop(2):
                is_low = is_equal(side, 0)
                padding = {**shape, axis: where(is_low, start, shape[axis] - stop)}
                fill_zeros(target.at({axis: where(is_low, 0, stop)}), padding)
        target, source, shape = target.at({axis: start}), source.at({axis: start}), {**shape, axis: stop - start}
    copy_block(target, source, shape)


def slice_result(nest: LoopNest, block: BlockSlice) -> BlockSlice:
    """Converts `block` from cells to the result's elements."""
    origin, size = dict(block.origin), {axis: block.size[axis] for axis in (*PIXELS, GROUP, OUT)}
    for axis, window in nest.windows.items():
        origin[axis], size[axis] = origin[axis] * window.lhs_dilation, size[axis] * window.lhs_dilation
        if window.result_size % window.lhs_dilation:
            size[axis] = minimum(size[axis], window.result_size - origin[axis])
    return BlockSlice(origin, size)


def store_result(nest: LoopNest, result: Ref, accumulators: Ref, block: BlockSlice) -> None:
    origin, size = slice_result(nest, block)
    copy_block(result.at(origin), accumulators, size)


def pack_output_grad(nest: LoopNest, packed: Ref, dy: Ref, block: BlockSlice, padded_shape: Shape) -> None:
    """Packs `block` of `dy`, followed by zeros up to the sizes in `padded_shape`."""
    origin, size = slice_result(nest, block)
    valid = {axis: (0, size[axis]) for axis in padded_shape}
    _copy_with_padding(packed, dy.at(origin), {**size, **padded_shape}, valid)


def pack_bias(bias: Ref | None, channels: BlockSlice, shape: Shape) -> Ref | None:
    """Returns the bias of `channels` in new scratch of `shape`, or None if there is no bias."""
    if bias is None:
        return None
    packed = allocate_scratch(shape)
    copy_block(packed, bias.at(channels.origin), channels.size)
    return packed
