"""Chooses the M x N tile of dw that one program of the GEMM kernel accumulates."""

import itertools
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

from pallas_kernels.gpu.common import WARPGROUP_SIZE
from pallas_kernels.tiling import balance_tile_size, ceil_div, round_up

WGMMA_M = 64
"""The M extent of a wgmma instruction. Only its N extent is configurable."""

SMEM_TILE_ROWS = 8
"""Shared memory stores a matrix in tiles of this many rows, and a TMA copy must start on a tile boundary."""

K_TILE_BYTES = 128
"""The bytes per channel in one K tile, which is the widest swizzle."""

MAX_TILE_SIZES: Mapping[str, int] = {"large": 192 * 256, "medium": 128 * 256, "small": 128 * 128}
"""The maximum M x N of a tile. A larger tile loads less, but writes more split-K partial sums."""

_SMEM_BYTES = 224 * 1024
_MAX_STAGES = 8
_MAX_BOXES = 6
_WGMMA_N_SIZES = (256, 192, 128, 96, 64)
# By consumer count: the accumulators that fit in a thread's registers, before and after `setmaxnreg`.
_MAX_ACCUMULATORS = {1: (192, 192), 2: (128, 128), 3: (96, 128)}
# Estimates, relative to accumulating one element of dw: loading one channel (by swizzle width), and issuing one copy.
_CHANNEL_LOAD_COSTS = {64: 64, 32: 72, 16: 80}
_COPY_ISSUE_COST = 256


class Operand(NamedTuple):
    """One group of x or dy, as `segment_count` segments of `segment_length` consecutive channels.

    Dense x has one segment per tap, and dy has one segment. The minor axis in memory is the batch if `batch_last`, and
    otherwise the channels. `has_ones_channel` appends a channel of ones, whose product with dy is db.
    """

    segment_count: int
    segment_length: int
    batch_last: bool
    has_ones_channel: bool = False


class OperandTiling(NamedTuple):
    """An operand partitioned into TMA boxes of `box_size` channels. Each box takes one copy."""

    operand: Operand
    box_size: int
    boxes_per_tile: int

    @property
    def boxes_per_segment(self) -> int:
        return ceil_div(self.operand.segment_length, self.box_size)

    @property
    def box_count(self) -> int:
        """The number of data boxes, which is also the index of the box that holds the ones channel."""
        return self.operand.segment_count * self.boxes_per_segment

    @property
    def tile_count(self) -> int:
        return ceil_div(self.box_count + self.operand.has_ones_channel, self.boxes_per_tile)

    @property
    def tile_channels(self) -> int:
        return self.boxes_per_tile * self.box_size


class TileConfig(NamedTuple):
    """A program's tile. Each consumer warpgroup multiplies `m_tiles_per_consumer` wgmma M tiles by every rhs box.

    x is the lhs unless its channels would fill the M tiles poorly. `swizzle_width` is in elements.
    """

    lhs: OperandTiling
    rhs: OperandTiling
    x_is_lhs: bool
    consumer_count: int
    m_tiles_per_consumer: int
    swizzle_width: int
    component_count: int  # see plan.MmaFormat

    @property
    def m(self) -> int:
        return self.consumer_count * self.m_tiles_per_consumer * WGMMA_M

    @property
    def n(self) -> int:
        return self.rhs.tile_channels

    @property
    def stage_count(self) -> int:
        return min(_SMEM_BYTES // ((self.m + self.n) * K_TILE_BYTES * self.component_count), _MAX_STAGES)

    @property
    def accumulators_per_thread(self) -> int:
        """The accumulator registers per thread. With several components, each also needs one for its running total."""
        return self.m_tiles_per_consumer * WGMMA_M * self.n // WARPGROUP_SIZE * min(self.component_count, 2)

    @property
    def needs_register_reallocation(self) -> bool:
        return self.accumulators_per_thread > _MAX_ACCUMULATORS[self.consumer_count][0]


def round_up_for_tma(size: int, swizzle_width: int) -> int:
    """Returns the padded size that TMA requires of an axis of length `size` that is tiled by `swizzle_width`."""
    return round_up(size, SMEM_TILE_ROWS if size <= swizzle_width else swizzle_width)


def _enumerate_lhs_tilings(operand: Operand, tile_m: int) -> Iterator[OperandTiling]:
    # With the batch last, boxes are row ranges of one matrix, and need not be aligned to the wgmma M tiles.
    segment_box_size = round_up(operand.segment_length, SMEM_TILE_ROWS) if operand.batch_last else WGMMA_M
    for box_size in sorted({WGMMA_M, segment_box_size}):
        if box_size <= tile_m:
            tiling = OperandTiling(operand, box_size, boxes_per_tile=1)
            yield tiling._replace(boxes_per_tile=min(tile_m // box_size, tiling.tile_count, 2 * _MAX_BOXES))


def _enumerate_rhs_tilings(operand: Operand, swizzle_width: int) -> Iterator[OperandTiling]:
    multiple = SMEM_TILE_ROWS if operand.batch_last else swizzle_width
    for box_size in sorted({balance_tile_size(operand.segment_length, n, multiple) for n in _WGMMA_N_SIZES}):
        tiling = OperandTiling(operand, box_size, boxes_per_tile=1)
        yield from (tiling._replace(boxes_per_tile=count) for count in range(1, min(tiling.tile_count, _MAX_BOXES) + 1))


def _enumerate_tiles(x: Operand, dy: Operand, swizzle_width: int, component_count: int) -> Iterator[TileConfig]:
    shapes = itertools.product((True, False), reversed(_MAX_ACCUMULATORS), range(1, _MAX_BOXES + 1))
    for x_is_lhs, consumer_count, m_tile_count in shapes:
        lhs_tilings = _enumerate_lhs_tilings(x if x_is_lhs else dy, consumer_count * m_tile_count * WGMMA_M)
        for lhs, rhs in itertools.product(lhs_tilings, _enumerate_rhs_tilings(dy if x_is_lhs else x, swizzle_width)):
            yield TileConfig(lhs, rhs, x_is_lhs, consumer_count, m_tile_count, swizzle_width, component_count)


def _fits_on_sm(tile: TileConfig) -> bool:
    initial_limit, reallocated_limit = _MAX_ACCUMULATORS[tile.consumer_count]
    # ptxas requires each single wgmma to fit in a thread's initial register allocation.
    wgmma_fits = WGMMA_M * tile.rhs.box_size <= initial_limit * WARPGROUP_SIZE
    # One stage is multiplied while the others load. Several components make a stage last longer, so two suffice.
    min_stages = 3 if tile.component_count == 1 else 2
    return tile.accumulators_per_thread <= reallocated_limit and wgmma_fits and tile.stage_count >= min_stages


def _estimate_cost(tile: TileConfig) -> int:
    # A wgmma with N < M is bound by shared-memory bandwidth.
    mma_cost = tile.m * tile.rhs.boxes_per_tile * max(tile.rhs.box_size, (WGMMA_M + tile.rhs.box_size) // 2)
    load_cost = sum(
        tiling.tile_channels * _CHANNEL_LOAD_COSTS[tile.swizzle_width] + tiling.boxes_per_tile * _COPY_ISSUE_COST
        for tiling in (tile.lhs, tile.rhs)
    )
    return tile.lhs.tile_count * tile.rhs.tile_count * (mma_cost + load_cost)


@cache
def choose_tile(x: Operand, dy: Operand, *, itemsize: int, component_count: int, max_tile_size: int) -> TileConfig:
    def count_padded_operands(swizzle_width: int) -> int:
        lengths = (operand.segment_length for operand in (x, dy) if not operand.batch_last)
        return sum(round_up_for_tma(length, swizzle_width) > length for length in lengths)

    widths = [width for width in _CHANNEL_LOAD_COSTS if width * itemsize <= K_TILE_BYTES]
    min_padded_count = min(map(count_padded_operands, widths))
    widths = [width for width in widths if count_padded_operands(width) == min_padded_count]
    tiles = (tile for width in widths for tile in _enumerate_tiles(x, dy, width, component_count))
    return min((tile for tile in tiles if tile.m * tile.n <= max_tile_size and _fits_on_sm(tile)), key=_estimate_cost)
