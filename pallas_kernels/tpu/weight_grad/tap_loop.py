"""The loop over taps of the dense and depthwise weight gradients on TPU. It needs no copy of x or dy in HBM.

Each grid step copies its block of x to a float32 scratch buffer that is 128 channels wide, because Mosaic supports
strided and sublane-unaligned loads only from such a buffer. Each tap is then one load.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.conv_descriptor import ConvDescriptor, Pair
from pallas_kernels.tiling import balance_tile_size, round_up, unravel
from pallas_kernels.tpu.common import LANES, SUBLANES, VMEM_BUDGET_BYTES, get_vreg_rows
from pallas_kernels.tpu.weight_grad.axis_tiling import AxisTiling
from pallas_kernels.tpu.weight_grad.reduction import BlockedOperand, GridStep, reduce_over_pixels

_STEP_OVERHEAD_PIXELS = 512  # the fixed cost of a grid step, in pixels processed
_TEMPORARY_COUNT = 3  # one tap's x, dy, and their product or a converted copy

MakeContraction = Callable[[jax.Array], Callable[[jax.Array], jax.Array]]
"""`make_contraction(dy)(x)` contracts two float32 (pixels, channels) arrays. All taps share the outer call."""


class ChannelTiling(NamedTuple):
    """The tiling of the channels. `index_map(*tile_index)` returns the (plane, block) indices of x and of dy."""

    x_block: int
    dy_block: int
    accumulator_shape: Pair  # for one tap
    tile_counts: tuple[int, ...]
    index_map: Callable[..., tuple[tuple[Any, Any], tuple[Any, Any]]]


def _list_block_sizes(size: int, multiple: int = 1) -> list[int]:
    return sorted({balance_tile_size(size, 2**power, multiple) for power in range(size.bit_length() + 1)})


def _list_axis_tilings(conv: ConvDescriptor) -> list[list[AxisTiling]]:
    """Returns the candidate tilings of the batch, row and column axes of `conv`, each with the smallest block first."""

    def list_spatial_tilings(axis: int, multiple: int, load_alignment: int) -> list[AxisTiling]:
        output_size, kernel_size = conv.output_size[axis], conv.kernel_size[axis]
        return [
            AxisTiling(
                input_size=conv.input_size[axis],
                output_size=output_size,
                output_block=output_block,
                kernel_size=kernel_size,
                tap_block=tap_block,
                stride=conv.stride[axis] if output_size > 1 else 1,
                dilation=conv.dilation[axis],
                padding=conv.padding[axis],
                load_alignment=load_alignment,
            )
            for output_block in _list_block_sizes(output_size, multiple)
            for tap_block in _list_block_sizes(kernel_size)
        ]

    batch_tilings = [
        AxisTiling(input_size=conv.batch_size, output_size=conv.batch_size, output_block=batch_block)
        for batch_block in _list_block_sizes(conv.batch_size)
    ]
    return [batch_tilings, list_spatial_tilings(0, 1, 1), list_spatial_tilings(1, SUBLANES, get_vreg_rows(conv.dtype))]


def _fits_in_vmem(axes: Sequence[AxisTiling], conv: ConvDescriptor, channels: ChannelTiling) -> bool:
    def count_bytes(shape: Sequence[int], lane_count: int, dtype: np.dtype) -> int:
        return math.prod(shape[:-1]) * round_up(shape[-1], get_vreg_rows(dtype)) * lane_count * dtype.itemsize

    dy_shape, x_shape = [axis.output_block for axis in axes], [axis.load_size for axis in axes]
    float32 = np.dtype(np.float32)
    block_bytes = count_bytes(x_shape, channels.x_block, conv.dtype) + count_bytes(
        dy_shape, channels.dy_block, conv.dtype
    )
    tap_count = math.prod(axis.tap_block for axis in axes)
    accumulator_bytes = tap_count * math.prod(channels.accumulator_shape) * float32.itemsize
    scratch_bytes = count_bytes([axis.scratch_size for axis in axes], channels.x_block, float32)
    channel_block = max(channels.x_block, channels.dy_block)
    temporary_bytes = max(count_bytes(dy_shape, channel_block, float32), count_bytes(x_shape, LANES, float32))
    return (
        2 * (block_bytes + accumulator_bytes) + scratch_bytes + _TEMPORARY_COUNT * temporary_bytes <= VMEM_BUDGET_BYTES
    )


def _count_block_pixels(axes: Sequence[AxisTiling]) -> int:
    return math.prod(axis.output_block for axis in axes)


def _estimate_cost(axes: Sequence[AxisTiling]) -> int:
    step_count = math.prod(axis.block_count * axis.tap_tile_count for axis in axes)
    compute_cost = _count_block_pixels(axes) * (math.prod(axis.tap_block for axis in axes) + 1)
    return step_count * (compute_cost + math.prod(axis.load_size for axis in axes) + _STEP_OVERHEAD_PIXELS)


def _choose_axis_tilings(conv: ConvDescriptor, channels: ChannelTiling, max_pixels: int) -> Sequence[AxisTiling]:
    """Returns the cheapest tiling of `conv` that fits in VMEM and has at most `max_pixels` output pixels per block."""
    candidates = (
        axes for axes in itertools.product(*_list_axis_tilings(conv)) if _count_block_pixels(axes) <= max_pixels
    )
    return next(axes for axes in sorted(candidates, key=_estimate_cost) if _fits_in_vmem(axes, conv, channels))


def get_unsupported_reason(conv: ConvDescriptor, channels: ChannelTiling) -> str | None:
    if _fits_in_vmem([tilings[0] for tilings in _list_axis_tilings(conv)], conv, channels):
        return None
    return f"cannot fit in VMEM the input columns that {SUBLANES} outputs read at a stride of {conv.stride[1]}"


def reduce_per_tap(
    make_contraction: MakeContraction,
    x: jax.Array,
    dy: jax.Array,
    conv: ConvDescriptor,
    channels: ChannelTiling,
    *,
    max_pixels: int,
    name: str,
) -> tuple[jax.Array, jax.Array]:
    """Contracts `x` with `dy` over all pixels, for each tap. Both have axes (planes, batch, rows, columns, channels).

    Returns the accumulators as (*conv.kernel_size, *channels.tile_counts, *channels.accumulator_shape), and the sums of
    dy as (*channels.tile_counts, channels.dy_block).
    """
    axes = _choose_axis_tilings(conv, channels, max_pixels)
    tap_block, tap_tile_counts = [axis.tap_block for axis in axes[1:]], [axis.tap_tile_count for axis in axes[1:]]
    x_width = min(channels.x_block, x.shape[-1])

    def get_window_starts(tile_index: Sequence[jax.Array], block_index: Sequence[jax.Array]) -> list[jax.Array]:
        return list(map(AxisTiling.get_window_start, axes, (0, *tile_index[:2]), block_index))

    def get_x_index(tile_index: Sequence[jax.Array], block_index: Sequence[jax.Array]) -> tuple[Any, ...]:
        (plane, channel_block), _ = channels.index_map(*tile_index[2:])
        window_starts = get_window_starts(tile_index, block_index)
        return plane, *map(AxisTiling.get_load_start, axes, window_starts), channel_block * channels.x_block

    def get_dy_index(tile_index: Sequence[jax.Array], block_index: Sequence[jax.Array]) -> tuple[Any, ...]:
        _, (plane, channel_block) = channels.index_map(*tile_index[2:])
        return plane, *block_index, channel_block

    def accumulate_block(step: GridStep) -> None:
        lane_tiles = range(channels.x_block // LANES)
        interior = [pl.ds(axis.low_margin, axis.load_size) for axis in axes]
        for lane_tile in lane_tiles:
            lane_count = min(LANES, x_width - lane_tile * LANES)
            x_block = step.x_ref[..., pl.ds(lane_tile * LANES, lane_count)]
            step.scratch_ref[lane_tile, *interior, :lane_count] = x_block.astype(jnp.float32)
        window_starts = get_window_starts(step.tile_index, step.block_index)
        contract_with_dy = make_contraction(step.dy.reshape(-1, channels.dy_block))

        def accumulate_tap(tap_index: jax.Array, _: None) -> None:
            tap: list[Any] = [0, *unravel(tap_index, tap_block)]
            slices = list(map(AxisTiling.get_scratch_slice, axes, window_starts, tap))
            values = jnp.concatenate([step.scratch_ref[lane_tile, *slices, :] for lane_tile in lane_tiles], axis=-1)
            for i, axis in enumerate(axes):
                values = axis.mask_out_of_bounds(values, i, window_starts[i], tap[i], step.block_index[i])
            step.accumulator_ref[tap_index] += contract_with_dy(values.reshape(-1, channels.x_block))

        lax.fori_loop(0, math.prod(tap_block), accumulate_tap, None)

    x_channel_dim = pl.Element(x_width, (0, -x.shape[-1] % x_width))
    dw, dy_sums = reduce_over_pixels(
        accumulate_block,
        BlockedOperand(x, (None, *(axis.input_block_dim for axis in axes), x_channel_dim), get_x_index),
        BlockedOperand(dy, (None, *(axis.output_block for axis in axes), channels.dy_block), get_dy_index),
        tile_counts=(*tap_tile_counts, *channels.tile_counts),
        accumulator_shape=(math.prod(tap_block), *channels.accumulator_shape),
        scratch_shape=(channels.x_block // LANES, *(axis.scratch_size for axis in axes), LANES),
        name=name,
    )
    dw = dw.reshape(*tap_tile_counts, -1, *tap_block, *channels.accumulator_shape).transpose(0, 3, 1, 4, 2, 5, 6)
    dw = dw.reshape(*map(round_up, conv.kernel_size, tap_block), *channels.tile_counts, *channels.accumulator_shape)
    return dw[: conv.kernel_size[0], : conv.kernel_size[1]], dy_sums[0, 0]
