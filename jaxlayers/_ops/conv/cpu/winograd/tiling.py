"""Splits a kernel into sub-filters and the result into tiles, and derives the transform matrices."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxlayers._codegen.offset_tables import compute_offsets
from jaxlayers._codegen.shapes import Shape
from jaxlayers._core.integers import ceil_div
from jaxlayers._ops.conv.cpu.loop_nest import AxisWindow
from jaxlayers._ops.conv.descriptor import BATCH, SPATIAL

# A sub-filter of r taps takes the first r interpolation points, and infinity. Their transforms divide only by 2, so
# small integers stay exact. More points would amplify the rounding error on inputs that have an offset.
_POINTS = (0, 1, -1)

FilterShape = tuple[int, ...]


class SubFilter(NamedTuple):
    first_taps: tuple[int, ...]
    shape: FilterShape


class AxisTransform(NamedTuple):
    """The transforms of a sub-filter on one axis. Each has a row for each point."""

    input_matrix: np.ndarray
    filter_matrix: np.ndarray
    accumulators: list[int]  # the accumulator of each point's product. All sub-filters share the accumulators


class AxisTiling(NamedTuple):
    output_count: int  # in a tile: 2, or 1 if no multiplication can be saved
    output_step: int  # the cells between those outputs
    tap_step: int  # between a sub-filter's taps, in the order of the source indices that they read
    points: tuple[float, ...]
    sub_filters: list[list[tuple[int, int]]]  # for each phase, each sub-filter's first tap and length

    @property
    def period(self) -> int:
        """The cells after which the pattern of tiles repeats."""
        return self.output_count * self.output_step

    def list_origins(self, cell_count: int) -> list[int]:
        return [cell for cell in range(cell_count) if cell % self.period < self.output_step]

    def count_tiles(self, cell_count: int) -> int:
        period_count, remainder = divmod(cell_count, self.period)
        return period_count * self.output_step + min(remainder, self.output_step)

    def compute_used_fraction(self, cell_count: int) -> float:
        """Returns the fraction of the accumulators in use. A tile with no second output needs one fewer."""
        tile_count = self.count_tiles(cell_count)
        return 1 - (tile_count * self.output_count - cell_count) / (tile_count * (len(self.points) + 1))

    def pad_to_tiles(self, cell_count: int) -> int:
        """Returns the cells that the tiles over `cell_count` cells span."""
        period_count, last_cell = divmod(cell_count - 1, self.period)
        last_origin = period_count * self.period + min(last_cell, self.output_step - 1)
        return last_origin + self.output_step * (self.output_count - 1) + 1

    def make_output_matrix(self) -> np.ndarray:
        """Returns the matrix that maps a tile's accumulators to its outputs."""
        if self.output_count == 1:
            return np.ones((1, 1))
        return np.array([[1] * len(self.points) + [0], [*self.points, 1]])

    def get_transform(self, tap_count: int) -> AxisTransform:
        if self.output_count == 1:
            return AxisTransform(np.ones((1, 1)), np.ones((1, 1)), [0])
        return _derive_transform(self.points, tap_count)


@functools.cache
def _derive_transform(all_points: tuple[float, ...], tap_count: int) -> AxisTransform:
    points = np.array(all_points[:tap_count], np.float64)
    input_matrix, filter_matrix = np.zeros((tap_count + 1, tap_count + 1)), np.zeros((tap_count + 1, tap_count))
    for row, point in enumerate(points):
        other_points = np.delete(points, row)
        input_matrix[row, :-1] = np.atleast_1d(np.poly(other_points))[::-1]
        filter_matrix[row] = point ** np.arange(tap_count) / np.prod(point - other_points)
    input_matrix[-1], filter_matrix[-1, -1] = np.poly(points)[::-1], 1  # the point at infinity
    return AxisTransform(input_matrix, filter_matrix, [*range(tap_count), len(all_points)])


def _tile_axis(window: AxisWindow) -> AxisTiling:
    # A phase's taps are `tap_period` apart, and read source indices that are `source_step` apart.
    tap_period = window.lhs_dilation // math.gcd(window.lhs_dilation, window.dilation)
    source_step = abs(window.dilation) * tap_period // window.lhs_dilation
    output_step, run_count = (step // math.gcd(source_step, window.stride) for step in (source_step, window.stride))
    taps = range(window.tap_count) if window.dilation > 0 else range(window.tap_count)[::-1]
    phases = window.group_taps_by_phase(taps)
    # In each run, consecutive taps read what the tile's consecutive outputs read.
    runs = [[phase[start::run_count] for start in range(min(run_count, len(phase)))] for phase in phases]
    if max(len(run) for phase in runs for run in phase) == 1 or output_step >= window.cell_count:
        return AxisTiling(1, 1, 0, (), [[(tap, 1) for tap in phase] for phase in phases])
    parts = [
        [part for run in phase for part in np.array_split(run, ceil_div(len(run), len(_POINTS)))] for phase in runs
    ]
    sub_filters = [[(int(part[0]), len(part)) for part in phase] for phase in parts]
    max_length = max(length for phase in sub_filters for _, length in phase)
    return AxisTiling(2, output_step, tap_period * run_count * taps.step, _POINTS[:max_length], sub_filters)


class Tiling:
    """The tiles and sub-filters of a conv on all its axes."""

    def __init__(self, windows: Sequence[AxisWindow]) -> None:
        self.axes = dict(zip(SPATIAL, map(_tile_axis, windows), strict=True))
        self.phases = [
            [SubFilter(*zip(*sub_filter, strict=True)) for sub_filter in itertools.product(*phase)]
            for phase in itertools.product(*(axis.sub_filters for axis in self.axes.values()))
        ]
        self.filter_shapes = sorted({sub_filter.shape for phase in self.phases for sub_filter in phase})
        self.output_matrices = [axis.make_output_matrix() for axis in self.axes.values()]
        self.accumulator_count = math.prod(matrix.shape[1] for matrix in self.output_matrices)
        self.accumulators = {shape: self._list_accumulators(shape) for shape in self.filter_shapes}  # for each point
        self.point_count = sum(len(self.accumulators[each.shape]) for phase in self.phases for each in phase)
        self.max_filter_points = max(map(len, self.accumulators.values()))
        cell_counts = [window.cell_count for window in windows]
        fractions = list(map(AxisTiling.compute_used_fraction, self.axes.values(), cell_counts))
        self.used_fraction = math.prod(fractions[1:])  # partial tiles in depth use all their accumulators

    def get_transforms(self, shape: FilterShape) -> list[AxisTransform]:
        return [axis.get_transform(tap_count) for axis, tap_count in zip(self.axes.values(), shape, strict=True)]

    def count_tiles(self, cells: Shape) -> int:
        return cells[BATCH] * math.prod(axis.count_tiles(cells[name]) for name, axis in self.axes.items())

    def list_origins(self, cells: Shape) -> dict[str, Sequence[int]]:
        origins = {name: axis.list_origins(cells[name]) for name, axis in self.axes.items()}
        return {BATCH: range(cells[BATCH]), **origins}

    def pad_to_tiles(self, cells: Shape) -> Shape:
        return {BATCH: cells[BATCH], **{name: axis.pad_to_tiles(cells[name]) for name, axis in self.axes.items()}}

    def get_tile_strides(self, cell_strides: Shape) -> Shape:
        """Returns the strides between a tile's neighbouring inputs, or outputs."""
        return {name: cell_strides[name] * axis.output_step for name, axis in self.axes.items()}

    def find_partial_tiles(self, cells: Shape) -> np.ndarray:
        """Returns, for each tile, whether its second output is outside `cells` in height, and in width."""
        origins, is_partial = self.list_origins(cells), []
        for name in SPATIAL[1:]:
            last_output = self.axes[name].period - self.axes[name].output_step
            is_partial.append(compute_offsets(origins, {name: 1})[:, 0] + last_output >= cells[name])
        return np.stack(is_partial, axis=1)

    def find_second_output_accumulators(self) -> list[tuple[bool, ...]]:
        """Returns, for each accumulator, whether only the second output uses it in height, and in width."""
        is_unused_by_first = [(matrix[0] == 0).tolist() for matrix in self.output_matrices]
        return [flags[1:] for flags in itertools.product(*is_unused_by_first)]

    def _list_accumulators(self, shape: FilterShape) -> list[int]:
        indices = np.arange(self.accumulator_count).reshape([matrix.shape[1] for matrix in self.output_matrices])
        return indices[np.ix_(*(each.accumulators for each in self.get_transforms(shape)))].ravel().tolist()


get_tiling = functools.lru_cache(maxsize=256)(Tiling)
