"""Groups a block's pixels by their *tap set*: the taps that read the source, and not padding or an inserted zero.

Pixels with the same tap set can share a microkernel tile, so the source needs no padded copy.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxlayers._codegen.offset_tables import OffsetTable, OffsetTableSet, compute_offsets
from jaxlayers._codegen.shapes import Shape
from jaxlayers._codegen.values import Int, Position, maximum, minimum
from jaxlayers._core.integers import ceil_div
from jaxlayers._ops.conv.cpu.loop_nest import AxisWindow, LoopNest
from jaxlayers._ops.conv.descriptor import BATCH, IN, SPATIAL, TAPS

Indices = tuple[int, ...]


class _AxisClasses(NamedTuple):
    """The classes of block along one axis. Each block near an edge has its own, and all interior blocks share one."""

    block_size: int  # in cells
    block_count: int
    interior_class: int
    classes: list[list[tuple[Indices, Indices]]]  # for each class, its tap sets, each with its result indices

    def get_class_index(self, cell: Int) -> Int:
        index, merged_count = cell // self.block_size, self.block_count - len(self.classes)
        if not merged_count:
            return index
        return minimum(index, self.interior_class) + maximum(index - (self.interior_class + merged_count), 0)

    def list_set_sizes(self) -> list[tuple[int, int, int]]:
        """Returns each tap set's number of occurrences, of result indices and of taps."""
        merged_count = self.block_count - len(self.classes)
        return [
            (1 + (class_index == self.interior_class) * merged_count, len(indices), len(taps))
            for class_index, tap_sets in enumerate(self.classes)
            for taps, indices in tap_sets
        ]


@functools.lru_cache(maxsize=1024)
def _classify_blocks(window: AxisWindow, block_size: int) -> _AxisClasses:
    block_count, phase_count = ceil_div(window.cell_count, block_size), window.lhs_dilation
    shifts = [window.get_source_index(tap) for tap in range(window.tap_count)]
    # The range of cells that read no padding.
    start_cell = ceil_div(max(-min(shifts), 0), window.stride)
    stop_cell = ceil_div(max(window.source_size - max(shifts), 0), window.stride)
    stop_cell = min(stop_cell, window.result_size // phase_count)
    interior = min(ceil_div(start_cell, block_size), block_count - 1)

    def list_tap_sets(block_index: int) -> list[tuple[Indices, Indices]]:
        indices_by_taps, start = defaultdict(list), block_index * block_size * phase_count
        for index in range(min(block_size * phase_count, window.result_size - start)):
            cell, phase = divmod(start + index, phase_count)
            taps = (tap for tap, shift in enumerate(shifts) if 0 <= cell * window.stride + shift < window.source_size)
            indices_by_taps[tuple(tap for tap in taps if window.get_phase(tap) == phase)].append(index)
        return [(taps, tuple(indices)) for taps, indices in indices_by_taps.items()]

    representatives = (*range(interior + 1), *range(max(stop_cell // block_size, interior + 1), block_count))
    return _AxisClasses(block_size, block_count, interior, list(map(list_tap_sets, representatives)))


class TapSets:
    def __init__(self, nest: LoopNest, block: Shape) -> None:
        self._nest, self._block = nest, block
        self._windows = {BATCH: AxisWindow(nest.sizes[BATCH], nest.sizes[BATCH]), **nest.windows}
        self._axes = {axis: _classify_blocks(window, block[axis]) for axis, window in self._windows.items()}

    def count_sets(self) -> int:
        """Returns the number of tap sets in all classes of block."""
        return math.prod(sum(map(len, axis.classes)) for axis in self._axes.values())

    def list_set_sizes(self) -> list[tuple[int, ...]]:
        """Returns each tap set's number of occurrences in all blocks, of pixels and of taps."""
        combinations = itertools.product(*(axis.list_set_sizes() for axis in self._axes.values()))
        return [tuple(map(math.prod, zip(*sizes, strict=True))) for sizes in combinations]

    def loop_sets(self, origin: Position, weight_strides: Shape) -> Iterator[tuple[OffsetTable, OffsetTable]]:
        """Yields the pixel table and the reduction table of each tap set in the block at `origin`.

        A pixel has its offsets from the block's origin in the source and in the result. A tap and input has its
        offsets from a pixel in the source, and in weights with `weight_strides`.
        """
        pixel_tables: dict[tuple[Indices, ...], int] = {}
        tap_tables: dict[tuple[Indices, ...], int] = {}
        classes = []
        for axis_classes in itertools.product(*(axis.classes for axis in self._axes.values())):
            rows = []
            for tap_set in itertools.product(*axis_classes):
                (_, *taps), indices = zip(*tap_set, strict=True)  # the batch axis has no taps
                pixel_index = pixel_tables.setdefault(indices, len(pixel_tables))
                rows.append((pixel_index, tap_tables.setdefault(tuple(taps), len(tap_tables))))
            classes.append(np.array(rows))
        class_index: Int = 0
        for name, axis in self._axes.items():
            class_index = class_index * len(axis.classes) + axis.get_class_index(origin[name])
        pixels = OffsetTableSet([self._compute_pixel_offsets(indices) for indices in pixel_tables])
        reductions = OffsetTableSet([self._compute_tap_offsets(taps, weight_strides) for taps in tap_tables])
        for pixel_table, tap_table in OffsetTableSet(classes).select_table(class_index).loop_rows():
            yield pixels.select_table(pixel_table), reductions.select_table(tap_table)

    def _compute_pixel_offsets(self, indices: tuple[Indices, ...]) -> np.ndarray:
        result_indices = dict(zip(self._windows, indices, strict=True))
        source_indices = {
            axis: [index // window.lhs_dilation * window.stride for index in result_indices[axis]]
            for axis, window in self._windows.items()
        }
        source_offsets = compute_offsets(source_indices, self._nest.source_strides)
        return np.hstack([source_offsets, compute_offsets(result_indices, self._nest.result_strides)])

    def _compute_tap_offsets(self, taps: tuple[Indices, ...], weight_strides: Shape) -> np.ndarray:
        inputs = {IN: range(self._block[IN])}
        axes = zip(SPATIAL, taps, strict=True)
        shifts = {axis: list(map(self._windows[axis].get_source_index, axis_taps)) for axis, axis_taps in axes}
        source_offsets = compute_offsets({**shifts, **inputs}, self._nest.source_strides)
        weight_offsets = compute_offsets({**dict(zip(TAPS, taps, strict=True)), **inputs}, weight_strides)
        return np.hstack([source_offsets, weight_offsets])
