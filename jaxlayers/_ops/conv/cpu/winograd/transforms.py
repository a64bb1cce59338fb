"""What the passes of Winograd's algorithm share: the block limits, the loops over sub-filters, and the transforms."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from jaxlayers._codegen.control_flow import ConstantTable, loop, switch_cases
from jaxlayers._codegen.copies import loop_vectors
from jaxlayers._codegen.cost_model import L2_BUDGET_BYTES, MAX_SCRATCH_BYTES
from jaxlayers._codegen.cpu_info import CpuInfo
from jaxlayers._codegen.memory import Ref, allocate_scratch
from jaxlayers._codegen.offset_tables import OffsetTable, OffsetTableSet, compute_offsets
from jaxlayers._codegen.shapes import FLOAT_BYTES, FLOATS_PER_LINE, Shape, count_bytes, select_axes
from jaxlayers._codegen.tiling import BlockSlice, Grid
from jaxlayers._codegen.values import Int, Position, Vector, is_finite, multiply_add, splat, where
from jaxlayers._core.integers import ceil_div, round_up
from jaxlayers._ops.conv.cpu.loop_nest import PIXELS, LoopNest
from jaxlayers._ops.conv.cpu.microkernel import rank_microkernels
from jaxlayers._ops.conv.cpu.packing import InputPacker
from jaxlayers._ops.conv.cpu.plan import ConvPlan
from jaxlayers._ops.conv.cpu.winograd.tiling import SubFilter, Tiling, get_tiling
from jaxlayers._ops.conv.descriptor import GROUP, IN, MEMBER, OUT, SPATIAL, TAPS

POINT, PANEL, TILE = "point", "panel", "tile"
# Only one point's arrays are in use at a time, so a block can stream the others from the last-level cache.
STREAMED_BYTES = 12 * L2_BUDGET_BYTES
# The rest of a thread's scratch is kept for recomputing values directly.
_SCRATCH_FRACTION = 0.75


class WinogradPlan(ConvPlan):
    @classmethod
    def find_fastest(cls, nest: LoopNest, cpu: CpuInfo) -> Self:
        """A block has one group and all the taps."""
        microkernel, tiling = rank_microkernels(OUT, nest.sizes, cpu)[0], get_tiling(tuple(nest.windows.values()))
        multiples = {name: axis.period for name, axis in tiling.axes.items()}
        multiples |= {OUT: microkernel.panel_width, IN: FLOATS_PER_LINE, **select_axes(nest.sizes, TAPS)}
        return cls.search_block(nest, microkernel, cpu.thread_count, {**nest.sizes, MEMBER: 1, GROUP: 1}, multiples)

    @property
    def tiling(self) -> Tiling:
        return get_tiling(tuple(self.nest.windows.values()))

    @property
    def padded_outputs(self) -> int:
        return round_up(self.block[OUT], self.microkernel.panel_width)

    def make_packer(self) -> InputPacker:
        return InputPacker(self.nest, self.block, self.tiling.pad_to_tiles(self.block))

    def count_scratch_bytes(self) -> int:
        """Counts a block's packed input and result, and both in the Winograd domain."""
        tiling, block, outputs = self.tiling, self.block, self.padded_outputs
        tile_size = tiling.max_filter_points * block[IN] + tiling.accumulator_count * outputs
        result_shape = {**self.nest.get_result_shape(tiling.pad_to_tiles(block)), OUT: outputs}
        return count_bytes(self.make_packer().shape, result_shape) + tiling.count_tiles(block) * tile_size * FLOAT_BYTES

    def compute_usage_ratio(self) -> float:
        thread_bytes = _SCRATCH_FRACTION * MAX_SCRATCH_BYTES / self.thread_count
        return self.count_scratch_bytes() / max(min(STREAMED_BYTES, thread_bytes), 2 * L2_BUDGET_BYTES)

    def bound_workspace_bytes(self) -> tuple[int, int]:
        """Returns bounds on the shared memory, and on a thread's scratch, which recomputing may double."""
        return 0, 2 * self.count_scratch_bytes()

    def make_panel_shape(self, point_count: int, rows: Shape, output_count: int) -> Shape:
        """Returns the shape of a Winograd-domain array in which each panel of outputs is contiguous."""
        width = self.microkernel.panel_width
        return {POINT: point_count, PANEL: ceil_div(output_count, width), **rows, OUT: width}

    def loop_output_vectors(self, output_count: Int) -> Iterator[tuple[Int, Position]]:
        """Yields the first output channel of each vector, and its position in an array of `make_panel_shape`."""
        width = self.microkernel.panel_width
        for output in loop(output_count, step=self.microkernel.lane_count):
            yield output, {PANEL: output // width, OUT: output % width}


def estimate_transform_cycles(working_set_bytes: int) -> float:
    """Estimates the cycles to transform one vector to or from one point."""
    return 2.5 if working_set_bytes < 3 * L2_BUDGET_BYTES else 3.5


class SubFilterIndex(NamedTuple):
    """A sub-filter at run time."""

    shape_index: Int  # in `Tiling.filter_shapes`
    first_point: Int  # among the points of all sub-filters
    offset: Int  # of its first tap, or of the input that this tap reads


def _loop_sub_filters(tiling: Tiling, phase: Int, get_offset: Callable[[SubFilter], int]) -> Iterator[SubFilterIndex]:
    tables, first_point = [], 0
    for sub_filters in tiling.phases:
        rows = []
        for sub_filter in sub_filters:
            rows.append((tiling.filter_shapes.index(sub_filter.shape), first_point, get_offset(sub_filter)))
            first_point += len(tiling.accumulators[sub_filter.shape])
        tables.append(np.array(rows, np.int64).reshape(-1, len(SubFilterIndex._fields)))
    for row in OffsetTableSet(tables).select_table(phase).loop_rows():
        yield SubFilterIndex(*row)


def loop_points(tiling: Tiling, sub_filter: SubFilterIndex) -> Iterator[list[Int]]:
    """Yields the index of each point of `sub_filter`, and the index of its accumulator."""
    tables = [np.array(list(enumerate(tiling.accumulators[shape]))) for shape in tiling.filter_shapes]
    return OffsetTableSet(tables).select_table(sub_filter.shape_index).loop_rows()


def loop_filter_weights(tiling: Tiling, weights: Ref) -> Iterator[tuple[list[np.ndarray], Int, Ref]]:
    """Yields each sub-filter's filter matrices, its first point, and its weights as a view of `weights`."""
    axes = zip(TAPS, tiling.axes.values(), strict=True)
    tap_strides = {name: weights.strides[name] * axis.tap_step for name, axis in axes}

    def get_offset(sub_filter: SubFilter) -> int:
        return sum(tap * weights.strides[axis] for axis, tap in zip(TAPS, sub_filter.first_taps, strict=True))

    for phase in loop(len(tiling.phases)):
        for shape_index, first_point, offset in _loop_sub_filters(tiling, phase, get_offset):
            for shape in switch_cases(shape_index, tiling.filter_shapes):
                matrices = [each.filter_matrix for each in tiling.get_transforms(shape)]
                yield matrices, first_point, weights.offset_by(offset).view({**weights.strides, **tap_strides})


class BlockTiles:
    """A block's tiles. At the end of an odd height or width a tile is partial, and needs fewer accumulators.

    Tiles that are partial in width come first, and those partial in height last, so an accumulator's tiles are a range.
    """

    def __init__(self, tiling: Tiling, grid: Grid, block: BlockSlice, *cell_strides: Shape) -> None:
        tables, ranges, self.has_partial_tiles = [], [], False
        for shape in grid.list_block_shapes():
            is_partial = tiling.find_partial_tiles(shape)
            order = np.argsort(np.where(is_partial[:, 0], 2 + is_partial[:, 1], 1 - is_partial[:, 1]), kind="stable")
            tables.append(compute_offsets(tiling.list_origins(shape), *cell_strides)[order])
            self.has_partial_tiles |= bool(is_partial.any())
            for is_second_only in tiling.find_second_output_accumulators():
                (users,) = np.nonzero(~(is_partial[order] & is_second_only).any(axis=1))
                ranges.append((users[0], users[-1] + 1) if users.size else (0, 0))
        shape_index = grid.get_shape_index(block)
        self.offsets = OffsetTableSet(tables).select_table(shape_index)  # of each tile, under each of `cell_strides`
        self._starts, self._stops = (ConstantTable(column) for column in zip(*ranges, strict=True))
        self._first_range = shape_index * tiling.accumulator_count

    def select_tiles(self, accumulator: Int, *strides: int) -> OffsetTable:
        """Returns the tiles that use `accumulator`, as their indices times each of `strides`."""
        table = OffsetTable.from_strides(self.offsets.length, self.offsets.max_length, *strides)
        if not self.has_partial_tiles:
            return table
        start, stop = self._starts[self._first_range + accumulator], self._stops[self._first_range + accumulator]
        return table._replace(start=start, length=stop - start, never_empty=False)


class InputBlock:
    """A packed block of the source, and its input transform for one sub-filter at a time."""

    def __init__(self, plan: WinogradPlan) -> None:
        self._tiling, self._lane_count, self.packer = plan.tiling, plan.microkernel.lane_count, plan.make_packer()
        channels = {IN: round_up(plan.block[IN], self._lane_count)}
        self.packed = allocate_scratch(select_axes(self.packer.shape, (*PIXELS, GROUP)) | channels, SPATIAL[-1])
        shape = {POINT: self._tiling.max_filter_points, TILE: self._tiling.count_tiles(plan.block), **channels}
        self.transformed = allocate_scratch(shape, POINT, TILE)

    def make_tiles(self, grid: Grid, block: BlockSlice, result_cell_strides: Shape) -> BlockTiles:
        return BlockTiles(self._tiling, grid, block, self.packer.get_cell_strides(self.packed), result_cell_strides)

    def loop_sub_filters(self, phase: Int, tiles: BlockTiles, channel_count: Int) -> Iterator[SubFilterIndex]:
        """Yields each sub-filter of `phase`, after writing its input transform to `transformed`."""

        def get_offset(sub_filter: SubFilter) -> int:
            taps = zip(SPATIAL, sub_filter.first_taps, strict=True)
            return sum(self.packer.get_packed_index(axis, tap) * self.packed.strides[axis] for axis, tap in taps)

        tile_strides = self._tiling.get_tile_strides(self.packer.get_cell_strides(self.packed))
        for sub_filter in _loop_sub_filters(self._tiling, phase, get_offset):
            for shape in switch_cases(sub_filter.shape_index, self._tiling.filter_shapes):
                matrices = [each.input_matrix for each in self._tiling.get_transforms(shape)]
                for tile in loop(tiles.offsets.length):
                    origin = self.packed.offset_by(sub_filter.offset + tiles.offsets.get_row(tile)[0])
                    for channel in loop(channel_count, step=self._lane_count):
                        inputs = origin.at({IN: channel}).view(tile_strides)
                        transform_to_points(self.transformed.at({TILE: tile, IN: channel}), matrices, inputs, SPATIAL)
            yield sub_filter


def transform_to_points(target: Ref, matrices: Sequence[np.ndarray], source: Ref, axes: Sequence[str]) -> None:
    """Applies `matrices` along `axes` of `source`, and stores a vector at each point of `target`."""
    values = _apply_matrices(matrices, lambda index: source.at(dict(zip(axes, index, strict=True))).load())
    for point, value in enumerate(values):
        target.at({POINT: point}).store(value)


def transform_from_points(
    matrices: Sequence[np.ndarray], source: Ref, axes: Sequence[str]
) -> Iterator[tuple[Position, Vector]]:
    """Applies `matrices` to the points of `source`, and yields each position on `axes` with its value."""
    result_shape, point_shape = zip(*(matrix.shape for matrix in matrices), strict=True)
    points = {index: point for point, index in enumerate(np.ndindex(point_shape))}
    values = _apply_matrices(matrices, lambda index: source.at({POINT: points[index]}).load())
    for index, value in zip(np.ndindex(result_shape), values, strict=True):
        yield dict(zip(axes, index, strict=True)), value


def _apply_matrices(
    matrices: Sequence[np.ndarray], load: Callable[[tuple[int, ...]], Vector], prefix: tuple[int, ...] = ()
) -> Iterator[Vector]:
    """Applies one matrix along each axis of the array that `load` indexes. Yields results in row-major order."""
    if not matrices:
        yield load(prefix)
        return
    matrix, *inner = matrices
    slices = [list(_apply_matrices(inner, load, (*prefix, column))) for column in range(matrix.shape[1])]
    for row in matrix:
        for values in zip(*slices, strict=True):
            yield _combine_linearly(row.tolist(), values)


def _combine_linearly(factors: Sequence[float], values: Sequence[Vector]) -> Vector:
    """Skips zero factors, so that an output does not depend on an input outside its window."""
    terms = [(factor, value) for factor, value in zip(factors, values, strict=True) if factor]
    if not terms:
        return splat(0)
    (factor, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, value in others:
        total = total + value if factor == 1 else total - value if factor == -1 else multiply_add(value, factor, total)
    return total


def replace_non_finite(target: Ref, recomputed: Ref, sizes: Position) -> None:
    """The finite elements of `target` keep their bits, so that one example's NaN changes nothing in another."""
    for (target_ref, recomputed_ref), count in loop_vectors(sizes, target, recomputed):
        value = target_ref.load(count)
        target_ref.store(where(is_finite(value), value, recomputed_ref.load(count)), count)
