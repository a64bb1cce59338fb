"""Single-pass LRN on TPU. A window sum rolls the block along its lanes or its sublanes.

Blocks consist of whole vector registers, so they may extend past the array; out-of-bounds elements are masked or
discarded. If the channels do not fit in one block, each block is loaded with a halo of channels on both sides.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.tiling import balance_tile_size, ceil_div, round_up
from pallas_kernels.tpu.common import (
    LANES,
    VMEM_BUDGET_BYTES,
    get_dtype_unsupported_reason,
    get_vreg_rows,
    launch_kernel,
)
from pallas_kernels.window_sums import Formula, get_halo_size, sum_masked_neighbors

# Each element occupies three double-buffered arrays and about six float32 temporaries.
_MAX_BLOCK_SIZE = VMEM_BUDGET_BYTES // (12 * 4)

BLOCKS: Mapping[str, int] = {"medium": _MAX_BLOCK_SIZE // 2, "large": _MAX_BLOCK_SIZE, "small": _MAX_BLOCK_SIZE // 8}
"""The elements per block, unless the channels require more. Smaller blocks fill and drain the pipeline sooner."""


class _Tiling(NamedTuple):
    """The blocking of an array that is reshaped to `shape`. `halo` is in channels, and is 0 if a block has them all."""

    shape: tuple[int, int, int]
    channel_axis: int
    block_shape: tuple[int, ...]
    halo: int


def _choose_tiling(shape: Sequence[int], dtype: np.dtype, min_halo: int, target_size: int) -> _Tiling | None:
    outer_size, channel_count, inner_size = shape
    view_shape, channel_axis, pixel_axis = (
        ((1, outer_size, channel_count), 2, 1) if inner_size == 1 else ((outer_size, channel_count, inner_size), 1, 2)
    )
    vreg_shape = (1, get_vreg_rows(dtype), LANES)
    block_shape, halo, vreg_pixels = list(vreg_shape), 0, vreg_shape[pixel_axis]
    block_shape[channel_axis] = round_up(channel_count, vreg_shape[channel_axis])
    if math.prod(block_shape) > _MAX_BLOCK_SIZE:
        halo = round_up(max(min_halo, 1), vreg_shape[channel_axis])
        block_shape[channel_axis] = max(1, target_size // vreg_pixels // halo - 2) * halo
    loaded_channels = block_shape[channel_axis] + 2 * halo
    if loaded_channels * vreg_pixels > _MAX_BLOCK_SIZE:
        return None
    max_pixels = max(1, target_size // loaded_channels // vreg_pixels) * vreg_pixels
    block_shape[pixel_axis] = balance_tile_size(view_shape[pixel_axis], max_pixels, vreg_pixels)
    block_shape[0] = balance_tile_size(view_shape[0], max(1, target_size // loaded_channels // block_shape[pixel_axis]))
    return _Tiling(view_shape, channel_axis, tuple(block_shape), halo)


def get_unsupported_reason(formula: Formula, operand_count: int, shape: Sequence[int], dtype: np.dtype) -> str | None:
    if reason := get_dtype_unsupported_reason(dtype):
        return reason
    halo = get_halo_size(formula, operand_count, shape[1])
    if _choose_tiling(shape, dtype, halo, _MAX_BLOCK_SIZE) is None:
        return f"cannot fit in VMEM a halo of {halo} channels on each side"
    return None


def _make_block_specs(tiling: _Tiling) -> list[pl.BlockSpec]:
    """Returns the specs of (lower halo, block, upper halo), or of only the block if `tiling` has no halo."""
    block_spec = pl.BlockSpec(tiling.block_shape, lambda *index: index)
    if not tiling.halo:
        return [block_spec]
    axis, halos_per_block = tiling.channel_axis, tiling.block_shape[tiling.channel_axis] // tiling.halo
    last_index = ceil_div(tiling.shape[axis], tiling.halo) - 1

    def replace_channel_entry(entries: Sequence[Any], value: Any) -> tuple[Any, ...]:
        return (*entries[:axis], value, *entries[axis + 1 :])

    def make_halo_spec(offset: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            replace_channel_entry(tiling.block_shape, tiling.halo),
            lambda *index: replace_channel_entry(
                index, jnp.clip(index[axis] * halos_per_block + offset, 0, last_index)
            ),
        )

    return [make_halo_spec(-1), block_spec, make_halo_spec(halos_per_block)]


def compute_lrn(formula: Formula, *arrays: jax.Array, blocks: str = "medium") -> jax.Array:
    """Evaluates `formula(window_sum, *arrays)` in float32, for non-empty `arrays` of shape (outer, channels, inner)."""
    x = arrays[0]
    channel_count = x.shape[1]
    tiling = _choose_tiling(x.shape, x.dtype, get_halo_size(formula, len(arrays), channel_count), BLOCKS[blocks])
    assert tiling is not None, f"get_unsupported_reason() rejects this window for shape {x.shape}"
    axis, stored_channels, specs = (
        tiling.channel_axis,
        tiling.block_shape[tiling.channel_axis],
        _make_block_specs(tiling),
    )
    loaded_channels = stored_channels + 2 * tiling.halo

    def lrn_kernel(input_refs: Sequence[Sequence[Any]], output_ref: Any) -> None:
        inputs = [jnp.concatenate([ref[...].astype(jnp.float32) for ref in refs], axis) for refs in input_refs]
        channel_start = pl.program_id(axis) * stored_channels - tiling.halo
        channel_index = channel_start + lax.broadcasted_iota(jnp.int32, inputs[0].shape, axis)

        def sum_windows(values: jax.Array, below: int, above: int) -> jax.Array:
            return sum_masked_neighbors(
                values,
                below,
                above,
                get_neighbor=lambda offset: pltpu.roll(values, -offset % loaded_channels, axis),
                channel_index=channel_index,
                channel_count=channel_count,
            )

        result = lax.slice_in_dim(formula(sum_windows, *inputs), tiling.halo, tiling.halo + stored_channels, axis=axis)
        output_ref[...] = result.astype(output_ref.dtype)

    (result,) = launch_kernel(
        lrn_kernel,
        [[[array.reshape(tiling.shape)] * len(specs) for array in arrays]],
        [(tiling.shape, x.dtype)],
        grid=tuple(map(ceil_div, tiling.shape, tiling.block_shape)),
        in_specs=[[specs] * len(arrays)],
        out_specs=[specs[len(specs) // 2]],
        dimension_semantics=("parallel",) * 3,
    )
    return result.reshape(x.shape)
