"""The weight gradient of a depthwise convolution on GPU, with ordinary loads and FMAs, for sm_80 and later.

Each thread owns one or two channels of one image, and keeps one accumulator per tap in registers. Each loop iteration
processes a block of adjacent output pixels, which share most of their loads of x. Iterations advance down the image, so
that the input rows shared by consecutive blocks are still in the L1 cache.
"""

import itertools
import math
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.conv_descriptor import ConvDescriptor, Gradients, Pair, get_depthwise_unsupported_reason
from pallas_kernels.gpu.common import SM_COUNT, WARPGROUP_SIZE, get_conv_unsupported_reason
from pallas_kernels.tiling import (
    balance_tile_size,
    ceil_div,
    pad_to_shape,
    round_down_to_power_of_two,
    round_up,
    unravel,
)

BLOCKS: Mapping[str, Pair] = {"small": (1, 7), "medium": (2, 7), "large": (4, 4)}
"""The maximum (rows, columns) of a block of output pixels. A larger block loads less, but uses more registers."""

_LOAD_BYTES = 4  # each additional channel would need its own accumulators
_PROGRAMS_PER_WAVE = 6 * SM_COUNT  # about the occupancy that the register usage of a 3x3 kernel allows
_MIN_PIXELS_PER_THREAD = 32  # so that a thread reads more than it writes
_MAX_TAPS, _MAX_TAP_COLUMNS = 16, 8


class _TileConfig(NamedTuple):
    batch_block: int
    group_block: int
    tap_block: Pair
    pixel_block: Pair


def get_unsupported_reason(conv: ConvDescriptor) -> str | None:
    return get_conv_unsupported_reason(conv, needs_wgmma=False) or get_depthwise_unsupported_reason(conv)


def _choose_tile(conv: ConvDescriptor, max_pixel_block: Pair) -> _TileConfig:
    # Two 16-bit channels take one load if they are contiguous and aligned.
    can_vectorize = conv.in_channels == conv.out_channels == conv.groups and conv.groups % 2 == 0
    size = WARPGROUP_SIZE * (_LOAD_BYTES // conv.dtype.itemsize if can_vectorize else 1)
    max_width = min(round_down_to_power_of_two(conv.groups), size)
    widths = [width for width in (max_width, max_width // 2, max_width // 4) if width >= min(max_width, 32)]
    group_block = min(widths, key=lambda width: round_up(conv.groups, width) * round_up(conv.batch_size, size // width))
    tap_columns = balance_tile_size(conv.kernel_size[1], _MAX_TAP_COLUMNS)
    tap_rows = balance_tile_size(conv.kernel_size[0], min(_MAX_TAPS // tap_columns, 4))
    pixel_rows, pixel_columns = map(balance_tile_size, conv.output_size, max_pixel_block)
    return _TileConfig(size // group_block, group_block, (tap_rows, tap_columns), (pixel_rows, pixel_columns))


def compute_weight_grad(
    x: jax.Array, dy: jax.Array, conv: ConvDescriptor, *, bias: bool, blocks: str = "small"
) -> Gradients:
    tile = _choose_tile(conv, BLOCKS[blocks])
    block_shape = (tile.batch_block, tile.group_block)
    batch_size = max(conv.batch_size, tile.batch_block)
    group_tile_count = ceil_div(conv.groups, tile.group_block)
    tap_tile_counts = map(ceil_div, conv.kernel_size, tile.tap_block)
    tile_counts = (group_tile_count, conv.group_in_channels, conv.group_out_channels, *tap_tile_counts)
    row_block_count, column_block_count = map(ceil_div, conv.output_size, tile.pixel_block)
    loop_shape = (ceil_div(batch_size, tile.batch_block), column_block_count, row_block_count)
    iteration_count = math.prod(loop_shape)
    min_split_length = ceil_div(_MIN_PIXELS_PER_THREAD, math.prod(tile.pixel_block))
    max_split_count = max(1, _PROGRAMS_PER_WAVE // math.prod(tile_counts))
    split_length = max(min_split_length, ceil_div(iteration_count, max_split_count))
    grid_shape = (ceil_div(iteration_count, split_length), *tile_counts)
    taps = list(itertools.product(*map(range, tile.tap_block)))
    last_pixel_block = [(size - 1) % block + 1 for size, block in zip(conv.output_size, tile.pixel_block, strict=True)]

    def depthwise_weight_grad_kernel(x_ref: Any, dy_ref: Any, partials_ref: Any) -> None:
        layout = plgpu.Layout.WG_STRIDED(block_shape, vec_size=math.prod(block_shape) // WARPGROUP_SIZE)
        zeros = plgpu.layout_cast(jnp.zeros(block_shape, jnp.float32), layout)
        program = lax.axis_index("program")
        split, group_tile, in_channel, out_channel, tap_row_tile, tap_column_tile = unravel(program, grid_shape)
        # The last block is shifted back to stay in bounds.
        groups = pl.ds(jnp.minimum(group_tile * tile.group_block, conv.groups - tile.group_block), tile.group_block)

        def select_block(condition: jax.Array, on_true: jax.Array, on_false: jax.Array) -> jax.Array:
            return jnp.where(jnp.broadcast_to(condition, block_shape), on_true, on_false)

        def accumulate_pixel_block(iteration: jax.Array, accumulators: list[jax.Array]) -> list[jax.Array]:
            batch_index, column_index, row_index = unravel(iteration, loop_shape)
            batch_start = jnp.minimum(batch_index * tile.batch_block, batch_size - tile.batch_block)
            row_start, column_start = row_index * tile.pixel_block[0], column_index * tile.pixel_block[1]
            x_row_start = conv.get_input_index(0, row_start, tap_row_tile * tile.tap_block[0])
            x_column_start = conv.get_input_index(1, column_start, tap_column_tile * tile.tap_block[1])

            def load_pixel(ref: Any, row: jax.Array, column: jax.Array, channel: jax.Array) -> jax.Array:
                row, column = jnp.clip(row, 0, ref.shape[1] - 1), jnp.clip(column, 0, ref.shape[2] - 1)
                view = ref.at[pl.ds(batch_start, tile.batch_block), row, column, groups, channel]
                return plgpu.load(view, layout=layout, optimized=False).astype(jnp.float32)

            @cache
            def load_x(row_offset: int, column_offset: int) -> jax.Array:
                row, column = x_row_start + row_offset, x_column_start + column_offset
                in_bounds = (row >= 0) & (row < conv.input_size[0]) & (column >= 0) & (column < conv.input_size[1])
                return select_block(in_bounds, load_pixel(x_ref, row, column, in_channel), zeros)

            def load_dy(row: jax.Array, column: jax.Array) -> jax.Array:
                values = load_pixel(dy_ref, row, column, out_channel)
                if batch_size % tile.batch_block:
                    image = batch_start + plgpu.broadcasted_iota(jnp.int32, block_shape, 0, layout=layout)
                    values = select_block(image >= batch_index * tile.batch_block, values, zeros)
                return values

            for row_offset, column_offset in itertools.product(*map(range, tile.pixel_block)):
                row, column = row_start + row_offset, column_start + column_offset
                gradient, origin = load_dy(row, column), (row_offset * conv.stride[0], column_offset * conv.stride[1])
                products = [
                    gradient * load_x(origin[0] + i * conv.dilation[0], origin[1] + j * conv.dilation[1])
                    for i, j in taps
                ]
                addends = products + [gradient] * bias
                updated = [total + addend for total, addend in zip(accumulators, addends, strict=True)]
                if row_offset >= last_pixel_block[0] or column_offset >= last_pixel_block[1]:
                    # Zeroing dy is not enough: a NaN in x must propagate only to the taps that read it.
                    in_bounds = (row < conv.output_size[0]) & (column < conv.output_size[1])
                    updated = [
                        select_block(in_bounds, new, old) for new, old in zip(updated, accumulators, strict=True)
                    ]
                accumulators = updated
            return accumulators

        stop = jnp.minimum((split + 1) * split_length, iteration_count)
        totals = lax.fori_loop(split * split_length, stop, accumulate_pixel_block, [zeros] * (len(taps) + bias))
        for index, total in enumerate(totals):
            partials_ref[program, index] = total

    def split_groups(array: jax.Array) -> jax.Array:
        padded = pad_to_shape(array, (batch_size, *array.shape[1:]))
        return padded.reshape(batch_size, *array.shape[1:3], conv.groups, -1)

    partials = plgpu.kernel(
        depthwise_weight_grad_kernel,
        out_type=jax.ShapeDtypeStruct((math.prod(grid_shape), len(taps) + bias, *block_shape), jnp.float32),
        grid=(math.prod(grid_shape),),
        grid_names=("program",),
    )(split_groups(x), split_groups(dy))
    return _unpack_gradients(partials.reshape(*grid_shape, -1, *block_shape).sum((0, -2)), conv, tile, bias)


def _unpack_gradients(totals: jax.Array, conv: ConvDescriptor, tile: _TileConfig, bias: bool) -> Gradients:
    """Extracts dw and db from `totals`.

    Its axes are (group tiles, group_in_channels, group_out_channels, *tap tiles, accumulators, group_block).
    """
    overlap = -conv.groups % tile.group_block
    totals = jnp.concatenate([*totals[:-1], totals[-1, ..., overlap:]], axis=-1)
    dw = totals[..., : math.prod(tile.tap_block), :].reshape(*totals.shape[:4], *tile.tap_block, conv.groups)
    dw = dw.transpose(2, 4, 3, 5, 0, 6, 1)
    dw = dw.reshape(dw.shape[0] * tile.tap_block[0], -1, conv.group_in_channels, conv.out_channels)
    db = totals[0, :, 0, 0, -1].T.reshape(conv.out_channels) if bias else None
    return dw[: conv.kernel_size[0], : conv.kernel_size[1]], db
