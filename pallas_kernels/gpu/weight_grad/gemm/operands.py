"""The global-memory layout of the GEMM operands, and the slices of them that TMA loads."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu.weight_grad.gemm.plan import GemmPlan, MmaFormat
from pallas_kernels.gpu.weight_grad.gemm.tile_config import SMEM_TILE_ROWS, round_up_for_tma
from pallas_kernels.tiling import pad_to_shape, round_up

_TF32_MANTISSA_BITS = 10
# Mosaic drops an axis of size 1 from a copy, and with it the bounds check that `slice_box` relies on.
_MIN_PIXEL_AXIS_SIZE = 2


class BlockCoordinates(NamedTuple):
    """The coordinates of one batch block at one output pixel. The last K tile may end with out-of-bounds blocks."""

    group: jax.Array
    batch_block_index: jax.Array
    row: jax.Array
    column: jax.Array
    in_bounds: jax.Array


def convert_to_components(array: jax.Array, mma: MmaFormat) -> list[jax.Array]:
    if mma.is_tf32:
        # Round to nearest: the tensor cores would truncate, which biases every product toward zero.
        return [lax.reduce_precision(array, exponent_bits=8, mantissa_bits=_TF32_MANTISSA_BITS)]
    if mma.component_count == 1:
        return [array]
    components = []
    for _ in range(mma.component_count):
        # XLA may elide a cast to bfloat16 and back, but not reduce_precision.
        component = lax.reduce_precision(array, exponent_bits=8, mantissa_bits=7)
        components.append(component.astype(mma.dtype))
        array = array - component
    return components


def pack_operand(array: jax.Array, plan: GemmPlan) -> jax.Array:
    """Reshapes the channels-last `array` to (batch, pixels * groups, group channels), padded to the tiles of `plan`.

    Aligned sizes need no copy. tf32 operands are always copied, to (pixels * groups, group channels, batch).
    """
    array = array.reshape(len(array), -1, array.shape[-1] // plan.conv.groups)
    batch_size, pixel_axis_size, channels = array.shape
    pixel_axis_size = max(pixel_axis_size, _MIN_PIXEL_AXIS_SIZE)
    if plan.mma_format.is_tf32:
        shape = round_up(batch_size, plan.batch_block), pixel_axis_size, round_up(channels, SMEM_TILE_ROWS)
        return pad_to_shape(array, shape).transpose(1, 2, 0)
    shape = round_up(batch_size, SMEM_TILE_ROWS), pixel_axis_size, round_up_for_tma(channels, plan.tile.swizzle_width)
    return pad_to_shape(array, shape)


def slice_box(ref: Any, plan: GemmPlan, block: BlockCoordinates, pixel: jax.Array, channels: Any) -> Any:
    """Returns the TMA box of the packed `ref` at `pixel` and `channels`. TMA zero-fills an out-of-bounds `block`."""
    batch = pl.ds(block.batch_block_index * plan.batch_block, plan.batch_block)
    out_of_bounds_index = np.int32(ref.shape[0 if plan.mma_format.is_tf32 else 1])
    index = jnp.where(block.in_bounds, pixel * plan.conv.groups + block.group, out_of_bounds_index)
    return ref.at[index, channels, batch] if plan.mma_format.is_tf32 else ref.at[batch, index, channels]
