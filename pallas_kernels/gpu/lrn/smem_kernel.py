"""LRN whose threads exchange neighboring channels through shared memory.

The array is viewed as a matrix whose rows index (outer, channels), and a window sum reloads the tile at small row
offsets. With channels last, each row is instead a segment of about 16 bytes of consecutive channels. One thread holds a
segment, and needs only the edges of the two adjacent segments.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.common import WARPGROUP_SIZE, store_unoptimized
from pallas_kernels.gpu.lrn import grid
from pallas_kernels.gpu.lrn.grid import LrnDescriptor
from pallas_kernels.tiling import ceil_div, pad_to_shape, round_down_to_power_of_two, round_up
from pallas_kernels.window_sums import MAX_UNROLLED_RADIUS, Formula, sum_masked_neighbors, sum_shifted_slices

_MAX_TILE_SIZE = 32 * WARPGROUP_SIZE  # a larger tile would spill registers
_SECTOR_BYTES = 32  # the granularity of cache transfers


class _MatrixView(NamedTuple):
    """The array viewed as (outer_size * `channel_rows`, `width`). A thread loads `vector_size` adjacent columns."""

    channel_rows: int
    width: int
    halo_rows: int
    vector_size: int
    is_segmented: bool = False


class _Tile(NamedTuple):
    """A program loads `loaded_rows` rows, and stores the `stored_rows` of them that are not halo."""

    loaded_rows: int
    stored_rows: int
    width: int


def _enumerate_views(lrn: LrnDescriptor) -> Iterator[_MatrixView]:
    """Yields the valid matrix views for `lrn`, in descending order of vector size."""
    vector_size = lrn.max_vector_size
    while vector_size > 1:
        if lrn.inner_size % vector_size == 0:
            yield _MatrixView(lrn.channel_count, lrn.inner_size, lrn.halo, vector_size)
        length = round_up(lrn.radius, vector_size)
        if lrn.inner_size == 1 and 0 < lrn.radius <= MAX_UNROLLED_RADIUS and lrn.channel_count % length == 0:
            halo_rows = ceil_div(lrn.halo, length)
            yield _MatrixView(lrn.channel_count // length, length, halo_rows, vector_size, is_segmented=True)
        vector_size //= 2
    yield _MatrixView(lrn.channel_count, lrn.inner_size, lrn.halo, vector_size=1)


def _enumerate_tiles(view: _MatrixView, outer_size: int, target_size: int) -> Iterator[_Tile]:
    """Yields the best tile of each width for `view`, aiming for `target_size` elements."""
    width = view.width if view.is_segmented else round_down_to_power_of_two(min(view.width, WARPGROUP_SIZE))
    while width >= (view.width if view.is_segmented else view.vector_size):
        row_multiple = WARPGROUP_SIZE if view.is_segmented else WARPGROUP_SIZE * view.vector_size // width
        max_rows = _MAX_TILE_SIZE // width // row_multiple * row_multiple
        # A tile that is aligned to both ends of the channel axis needs no halo.
        period = math.lcm(view.channel_rows, row_multiple)
        total_rows = round_up(outer_size * view.channel_rows, row_multiple)
        aligned_rows = min(period * max(1, target_size // width // period), total_rows)
        halo_rows = round_up(2 * view.halo_rows, row_multiple)
        if aligned_rows <= max_rows:
            yield _Tile(aligned_rows, aligned_rows, width)
        elif 2 * halo_rows <= max_rows:
            row_count = min(max(target_size // width // row_multiple * row_multiple, 4 * halo_rows), max_rows)
            yield _Tile(row_count, row_count - halo_rows, width)
        width //= 2


def _choose_tiling(lrn: LrnDescriptor, target_size: int) -> tuple[_MatrixView, _Tile] | None:
    def estimate_cost(tile: _Tile) -> float:
        # Each tile's part of a row may straddle one extra sector.
        row_bytes = ceil_div(lrn.inner_size, tile.width) * (tile.width * lrn.itemsize + _SECTOR_BYTES)
        # A halo adds loads, arithmetic and a shared-memory round trip, and a large tile lowers occupancy.
        halo_penalty = (tile.loaded_rows / tile.stored_rows) ** 3
        return row_bytes * halo_penalty * max(1, tile.loaded_rows * tile.width / target_size)

    for view in _enumerate_views(lrn):
        if tiles := list(_enumerate_tiles(view, lrn.outer_size, target_size)):
            return view, min(tiles, key=estimate_cost)
    return None


def get_unsupported_reason(lrn: LrnDescriptor) -> str | None:
    if _choose_tiling(lrn, _MAX_TILE_SIZE) is None:
        return f"supports a halo of at most {_MAX_TILE_SIZE // 4} channels on each side, not {lrn.halo}"
    return None


def _make_layout(view: _MatrixView, shape: Sequence[int], *, vectorized: bool = False) -> Any:
    if view.is_segmented:
        # Despite its name, this layout just assigns one row per thread. Columns can be sliced only at vector size 1.
        return plgpu.Layout.TCGEN05_TMEM_NATIVE(view.vector_size if vectorized else 1)
    return grid.make_row_major_layout((WARPGROUP_SIZE * view.vector_size // shape[1], shape[1]), view.vector_size)


def _load_tile(view: _MatrixView, ref: Any, *, vectorized: bool = False) -> jax.Array:
    return plgpu.load(ref, layout=_make_layout(view, ref.shape, vectorized=vectorized), optimized=False)


def _sum_row_windows(
    view: _MatrixView, smem_ref: Any, get_channel_row: Any, values: jax.Array, below: int, above: int
) -> jax.Array:
    def load_neighbor(offset: int | jax.Array) -> jax.Array:
        return _load_tile(view, smem_ref.at[pl.ds(view.halo_rows + offset, len(values))])

    smem_ref[pl.ds(view.halo_rows, len(values))] = values
    channel_index = get_channel_row(values.shape)
    return sum_masked_neighbors(
        values, below, above, get_neighbor=load_neighbor, channel_index=channel_index, channel_count=view.channel_rows
    )


def _sum_segment_windows(
    view: _MatrixView, edges_ref: Any, get_channel_row: Any, values: jax.Array, below: int, above: int
) -> jax.Array:
    row_count, radius = len(values), edges_ref.shape[1] // 2

    def load_edges(start_row: int) -> jax.Array:
        return _load_tile(view, edges_ref.at[pl.ds(start_row, row_count)])

    edges = jnp.concatenate([values[:, :radius], values[:, -radius:]], axis=1)
    store_unoptimized(edges_ref.at[pl.ds(1, row_count)], edges)
    segment_index = get_channel_row((row_count, radius))
    lower = jnp.where(segment_index > 0, load_edges(0)[:, radius:], 0.0)
    upper = jnp.where(segment_index < view.channel_rows - 1, load_edges(2)[:, :radius], 0.0)
    return sum_shifted_slices(jnp.concatenate([lower, values, upper], axis=1), below, above, margin=radius)


def compute_lrn(
    formula: Formula, arrays: Sequence[jax.Array], lrn: LrnDescriptor, elements_per_thread: int
) -> jax.Array:
    tiling = _choose_tiling(lrn, elements_per_thread * WARPGROUP_SIZE)
    assert tiling is not None, f"get_unsupported_reason() rejects {lrn}"
    view, tile = tiling
    row_count = max(lrn.outer_size * view.channel_rows, tile.loaded_rows)
    has_halo = tile.stored_rows < tile.loaded_rows
    tile_shape = tile.loaded_rows, tile.width

    def compute_tile(refs: Sequence[Any], store_start: jax.Array, column_start: jax.Array) -> None:
        *input_refs, output_ref, exchange_ref, result_ref = refs
        load_start = (
            jnp.clip(store_start - view.halo_rows, 0, row_count - tile.loaded_rows) if has_halo else store_start
        )
        columns = pl.ds(column_start, tile.width)

        def get_channel_row(shape: tuple[int, ...]) -> jax.Array:
            """Returns each row's index modulo `view.channel_rows`. Without a halo it is the same in every tile."""
            row = plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=_make_layout(view, shape))
            return lax.rem(row + load_start if has_halo else row, np.int32(view.channel_rows))

        def load_input(ref: Any) -> jax.Array:
            values = _load_tile(view, ref.at[pl.ds(load_start, tile.loaded_rows), columns], vectorized=True)
            return plgpu.layout_cast(values.astype(jnp.float32), _make_layout(view, tile_shape))

        sum_windows = _sum_segment_windows if view.is_segmented else _sum_row_windows
        result = formula(partial(sum_windows, view, exchange_ref, get_channel_row), *map(load_input, input_refs))
        result = plgpu.layout_cast(result, _make_layout(view, tile_shape, vectorized=True)).astype(output_ref.dtype)
        if has_halo:
            store_unoptimized(result_ref, result)
            result = _load_tile(view, result_ref.at[pl.ds(store_start - load_start, tile.stored_rows)], vectorized=True)
        store_unoptimized(output_ref.at[pl.ds(store_start, tile.stored_rows), columns], result)

    exchange_shape = tile.loaded_rows + 2 * view.halo_rows, tile.width
    if view.is_segmented:
        exchange_shape = tile.loaded_rows + 2, 2 * lrn.radius
    scratch = [plgpu.SMEM(exchange_shape, jnp.float32), plgpu.SMEM(tile_shape, arrays[0].dtype) if has_halo else None]
    matrices = [pad_to_shape(array.reshape(-1, view.width), (row_count, view.width)) for array in arrays]
    result = grid.launch_over_blocks(compute_tile, matrices, (tile.stored_rows, tile.width), scratch)
    return result[: lrn.outer_size * view.channel_rows].reshape(arrays[0].shape)
