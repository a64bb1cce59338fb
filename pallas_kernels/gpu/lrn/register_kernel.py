"""Channels-first LRN that computes its window sums in registers.

Each thread holds a block of consecutive channels for one or two pixels, plus a halo at each end, so threads exchange no
data. The compiler eliminates the halo computations that no result depends on.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.common import WARP_SIZE, WARPGROUP_SIZE, store_unoptimized
from pallas_kernels.gpu.lrn import grid
from pallas_kernels.gpu.lrn.grid import LrnDescriptor
from pallas_kernels.tiling import balance_tile_size, round_up
from pallas_kernels.window_sums import MAX_UNROLLED_RADIUS, Formula, sum_shifted_slices

_WARP_COUNT = WARPGROUP_SIZE // WARP_SIZE
_LOAD_BYTES = 4  # wider loads leave registers for only a few channels, most of them halo
_MAX_OVERLAP_RATIO = 1.1  # pixels processed / pixels in the image, since the last block overlaps the previous one


def _choose_vector_size(lrn: LrnDescriptor) -> int:
    """Returns the number of adjacent pixels per thread."""
    return math.gcd(lrn.inner_size, max(1, _LOAD_BYTES // lrn.itemsize))


def _choose_pixel_block(lrn: LrnDescriptor) -> int:
    """Returns a block's pixels per image. Its warps share one image, and so cache sectors, unless images are small."""
    vector_size = _choose_vector_size(lrn)
    fits_one_image = round_up(lrn.inner_size, WARPGROUP_SIZE * vector_size) <= _MAX_OVERLAP_RATIO * lrn.inner_size
    return vector_size * (WARPGROUP_SIZE if fits_one_image or lrn.outer_size < _WARP_COUNT else WARP_SIZE)


def is_supported(lrn: LrnDescriptor) -> bool:
    return lrn.inner_size >= _choose_pixel_block(lrn) and 0 < lrn.radius <= MAX_UNROLLED_RADIUS


def compute_lrn(formula: Formula, arrays: Sequence[jax.Array], lrn: LrnDescriptor, max_channel_block: int) -> jax.Array:
    channel_count, halo, radius = lrn.channel_count, lrn.halo, lrn.radius
    channel_block = balance_tile_size(channel_count, max_channel_block)
    vector_size, pixel_block = _choose_vector_size(lrn), _choose_pixel_block(lrn)
    batch_block = WARPGROUP_SIZE * vector_size // pixel_block
    layout = grid.make_row_major_layout((batch_block, 1, pixel_block), vector_size)

    def compute_block(refs: Sequence[Any], batch_start: jax.Array, start: jax.Array, pixel_start: jax.Array) -> None:
        """Computes the block whose first channel is `start`."""
        *input_refs, output_ref = refs

        def slice_channels(ref: Any, channel: jax.Array, count: int) -> Any:
            return ref.at[pl.ds(batch_start, batch_block), pl.ds(channel, count), pl.ds(pixel_start, pixel_block)]

        def load_with_halo(ref: Any) -> jax.Array:
            lower = [slice_channels(ref, jnp.maximum(start + offset, 0), 1) for offset in range(-halo, 0)]
            upper = [
                slice_channels(ref, jnp.minimum(start + channel_block + offset, channel_count - 1), 1)
                for offset in range(halo)
            ]
            views = [*lower, slice_channels(ref, start, channel_block), *upper]
            return jnp.concatenate([plgpu.load(view, layout=layout, optimized=False) for view in views], axis=1)

        def sum_windows(values: jax.Array, below: int, above: int) -> jax.Array:
            offset = plgpu.broadcasted_iota(jnp.int32, (batch_block, halo, pixel_block), 1, layout=layout)
            lower = jnp.where(offset >= halo - start, values[:, :halo], 0.0)
            upper = jnp.where(offset < channel_count - channel_block - start, values[:, -halo:], 0.0)
            # The margins only preserve the shape: no stored result depends on them.
            padded = jnp.concatenate(
                [lower[:, :radius], lower, values[:, halo:-halo], upper, upper[:, :radius]], axis=1
            )
            return sum_shifted_slices(padded, below, above, margin=radius)

        result = formula(sum_windows, *(load_with_halo(ref).astype(jnp.float32) for ref in input_refs))
        output_block = slice_channels(output_ref, start, channel_block)
        store_unoptimized(output_block, result[:, halo:-halo].astype(output_ref.dtype))

    return grid.launch_over_blocks(compute_block, arrays, (batch_block, channel_block, pixel_block))
