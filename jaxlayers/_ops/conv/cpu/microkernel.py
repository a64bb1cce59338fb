"""The GEMM microkernel, in which every pass does its multiplications."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxlayers._codegen.control_flow import Variable, loop, when
from jaxlayers._codegen.cpu_info import CpuInfo
from jaxlayers._codegen.memory import Ref
from jaxlayers._codegen.offset_tables import OffsetTable
from jaxlayers._codegen.prefetch import Prefetcher, advance_prefetchers
from jaxlayers._codegen.shapes import Shape, select_axes
from jaxlayers._codegen.tiling import BlockSlice
from jaxlayers._codegen.values import Bool, Int, Position, Vector, maximum, minimum, multiply_add, splat
from jaxlayers._core.integers import ceil_div, round_up
from jaxlayers._ops.conv.descriptor import GROUP, OUT

# The largest MR for each NR. Each row takes one of x86's 15 address registers, and with more rows LLVM hoists their
# loads until it runs out of vector registers.
_MAX_MR_BY_NR = {1: 7, 2: 8, 3: 7, 4: 6}
# A core issues two multiply-adds and two loads in a cycle, and a multiply-add has a latency of four or five.
_ISSUE_WIDTH, _FMA_LATENCY = 2, 5
# Loading a tile's row offsets, leaving its loop and storing its accumulators cost as much as this many iterations.
_OVERHEAD_ITERATIONS = 5
# Longer reductions are split, since the rounding error of a sum can grow linearly with its length.
MAX_REDUCTION_SIZE = 576


class Microkernel(NamedTuple):
    """Computes a tile of `output[row, column] = sum over k of lhs[row, k] * rhs[k, column]` in `mr * nr` registers.

    The lanes of a vector run along `lanes_axis`. An operand that lacks that axis is broadcast.
    """

    lanes_axis: str
    column_axis: str
    lane_count: int
    mr: int
    nr: int  # in vectors

    @property
    def panel_shape(self) -> Shape:
        """The groups, and the outputs of each group, that one tile covers."""
        shape = {GROUP: 1, OUT: 1, self.lanes_axis: self.lane_count}
        shape[self.column_axis] *= self.nr
        return select_axes(shape, (GROUP, OUT))

    @property
    def panel_width(self) -> int:
        return self.panel_shape[OUT]

    def pad_channels(self, block: Shape) -> Shape:
        """Rounds the groups and outputs of `block` up to whole panels, with the lanes innermost."""
        axes = (OUT, GROUP) if self.lanes_axis == GROUP else (GROUP, OUT)
        return {axis: round_up(block[axis], self.panel_shape[axis]) for axis in axes}

    def count_panels(self, block: Shape) -> int:
        return math.prod(ceil_div(block[axis], size) for axis, size in self.panel_shape.items())

    def count_tiles(self, row_count: int, block: Shape) -> int:
        """Returns the number of tiles that cover `row_count` rows of the channels of `block`."""
        return ceil_div(row_count, self.mr) * self.count_panels(block)

    def loop_panels(self, size: Position) -> Iterator[Position]:
        """Yields the origin of each panel in a block of `size`."""
        for group in loop(size[GROUP], step=self.panel_shape[GROUP]):
            for output in loop(size[OUT], step=self.panel_width):
                yield {GROUP: group, OUT: output}

    def slice_panel(self, block: BlockSlice, panel_origin: Position, sizes: Shape) -> BlockSlice:
        """Returns the panel of `block` at `panel_origin`. It is partial only at the end of the arrays' `sizes`."""
        origin, size = dict(block.origin), dict(block.size)
        for axis, full_size in self.panel_shape.items():
            origin[axis] += panel_origin[axis]
            size[axis] = minimum(size[axis] - panel_origin[axis], full_size) if sizes[axis] % full_size else full_size
        return BlockSlice(origin, size)

    def estimate_cycles(self, row_count: int, reduction_size: float) -> float:
        """Estimates the cycles for `row_count` rows and a reduction of `reduction_size`, in one panel."""
        tile_count = ceil_div(row_count, self.mr)
        mean_rows = row_count / tile_count
        load_count = mean_rows * (self.nr if self.column_axis == GROUP else 1) + self.nr + 1
        iteration_cycles = max(mean_rows * self.nr / _ISSUE_WIDTH, load_count / _ISSUE_WIDTH, _FMA_LATENCY)
        return tile_count * (reduction_size + _OVERHEAD_ITERATIONS) * iteration_cycles

    def multiply_panel(
        self,
        output: Ref,
        lhs: Ref,
        rhs: Ref,
        rows: OffsetTable,
        reduction: OffsetTable,
        *,
        accumulate: Bool,
        bias: Ref | None = None,
        prefetchers: Sequence[Prefetcher] = (),
    ) -> None:
        """Runs `multiply_tile` over all `rows`, and advances `prefetchers` before each tile."""
        for tile_rows in self.loop_row_tiles(rows):
            advance_prefetchers(prefetchers)
            self.multiply_tile(output, lhs, rhs, tile_rows, reduction, accumulate=accumulate, bias=bias)

    def multiply_tile(
        self,
        output: Ref,
        lhs: Ref,
        rhs: Ref,
        rows: Sequence[Sequence[Int]],
        reduction: OffsetTable,
        *,
        accumulate: Bool,
        bias: Ref | None,
    ) -> None:
        """Adds the product to `output` if `accumulate`, and otherwise stores the product plus `bias` there.

        Each of `rows` has an offset in `lhs`, one in `output` and optionally one in `bias`. Each row of `reduction`
        has an offset in `lhs` and one in `rhs`.
        """
        products = self._reduce_products([lhs.offset_by(row[0]) for row in rows], rhs, reduction)
        refs = [ref for row in rows for ref in self._list_columns(output.offset_by(row[1]))]
        if accumulate is not False:
            with when(accumulate):
                # A row may repeat, so all are loaded before any is stored.
                _store_vectors(refs, list(map(self.add_partial_sums, products, map(Ref.load, refs))))
        if accumulate is not True:
            with when(accumulate is False or ~accumulate):
                if bias is not None:
                    biases = [ref for row in rows for ref in self._list_columns(bias.offset_by(sum(row[2:])))]
                    products = list(map(self.add_bias, products, biases))
                _store_vectors(refs, products)

    def multiply_accumulate(self, lhs: Vector, rhs: Vector, accumulator: Vector) -> Vector:
        return multiply_add(lhs, rhs, accumulator)

    def add_partial_sums(self, lhs: Vector, rhs: Vector) -> Vector:
        return lhs + rhs

    def add_bias(self, accumulator: Vector, bias: Ref | None) -> Vector:
        """Adds the bias from `pack_bias`. Every kernel does so just before it first stores an accumulator."""
        return accumulator if bias is None else accumulator + bias.load_along(self.lanes_axis)

    def loop_row_tiles(self, rows: OffsetTable) -> Iterator[list[list[Int]]]:
        """Yields each tile's rows. Two tile heights cover most row counts exactly; otherwise the last row repeats."""
        height = ceil_div(rows.max_length, ceil_div(rows.max_length, self.mr))
        tile_count = ceil_div(rows.length, height)
        rows_in_full_tiles = maximum(rows.length - tile_count * (height - 1), 0) * height
        for start in loop(rows_in_full_tiles, step=height):
            yield [rows.get_row(start + row) for row in range(height)]
        if height > 1:
            for start in loop(rows.length, start=rows_in_full_tiles, step=height - 1):
                indices = [start + row for row in range(height - 1)]
                is_exact = isinstance(rows.length, int) and rows.length == rows.max_length
                yield [rows.get_row(index if is_exact else minimum(index, rows.length - 1)) for index in indices]

    def _list_columns(self, row: Ref) -> list[Ref]:
        step = self.lane_count if self.column_axis == self.lanes_axis else 1
        return [row.at({self.column_axis: column * step}) for column in range(self.nr)]

    def _load_columns(self, row: Ref) -> list[Vector]:
        if self.column_axis not in row.strides:
            return [row.load_along(self.lanes_axis)] * self.nr
        return [column.load_along(self.lanes_axis) for column in self._list_columns(row)]

    def _reduce_products(self, lhs_rows: Sequence[Ref], rhs: Ref, reduction: OffsetTable) -> list[Vector]:
        accumulators = [[Variable(splat(0)) for _ in range(self.nr)] for _ in lhs_rows]
        for lhs_offset, rhs_offset in reduction.loop_rows(hot=True):
            rhs_values = self._load_columns(rhs.offset_by(rhs_offset))
            for row, lhs_row in zip(accumulators, lhs_rows, strict=True):
                lhs_values = self._load_columns(lhs_row.offset_by(lhs_offset))
                for accumulator, lhs_value, rhs_value in zip(row, lhs_values, rhs_values, strict=True):
                    accumulator.value = self.multiply_accumulate(lhs_value, rhs_value, accumulator.value)
        return [accumulator.value for row in accumulators for accumulator in row]


def _store_vectors(refs: Sequence[Ref], values: Sequence[Vector]) -> None:
    for ref, value in zip(refs, values, strict=True):
        ref.store(value)


def rank_microkernels(lanes_axis: str, sizes: Shape, cpu: CpuInfo) -> list[Microkernel]:
    """Returns the microkernels that fit in the registers, starting with the fastest for the channels in `sizes`."""
    column_axis = GROUP if lanes_axis == GROUP and sizes[OUT] == 1 else OUT
    # Besides the accumulators, the registers hold a row of rhs and a value of lhs. LLVM may spill unless one is free.
    microkernels = [
        Microkernel(lanes_axis, column_axis, cpu.lane_count, min((cpu.register_count - 2) // nr - 1, max_mr), nr)
        for nr, max_mr in _MAX_MR_BY_NR.items()
    ]

    def estimate_row_cost(microkernel: Microkernel) -> tuple[float, int]:
        row_cycles = microkernel.estimate_cycles(microkernel.mr, 1) / microkernel.mr
        return microkernel.count_panels(sizes) * row_cycles, -microkernel.mr * microkernel.nr

    return sorted(microkernels, key=estimate_row_cost)
