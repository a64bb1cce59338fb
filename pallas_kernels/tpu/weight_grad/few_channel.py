"""The weight gradient of a convolution with few input channels on TPU. The lanes hold the batch, not the channels.

x is copied to the layout of `few_channel_layout`, and dy is read without a copy.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import few_channel_layout
from pallas_kernels.conv_descriptor import ConvDescriptor, Gradients, Pair
from pallas_kernels.few_channel_layout import get_patch_row_length, get_patch_stride
from pallas_kernels.tiling import ceil_div, round_up
from pallas_kernels.tpu.common import LANES, SUBLANES, VMEM_BUDGET_BYTES, get_dtype_unsupported_reason
from pallas_kernels.tpu.weight_grad.reduction import BlockedOperand, GridStep, multiply_matrices, reduce_over_pixels

BLOCKS: Mapping[str, Pair] = {"tall": (2, 8), "wide": (1, 16), "small": (1, 8)}
"""The (rows, columns) of a block of output pixels. A block that does not fit in VMEM falls back to "small"."""


def _get_window_shape(conv: ConvDescriptor, pixel_block: Pair) -> Pair:
    """Returns the (rows of x, vregs per row) that a block of `pixel_block` output pixels reads."""
    matrix_rows = (pixel_block[1] - 1) * get_patch_stride(conv) + get_patch_row_length(conv)
    return conv.get_input_extent(0, pixel_block[0], conv.kernel_size[0]), matrix_rows // SUBLANES


def _fits_in_vmem(conv: ConvDescriptor, pixel_block: Pair) -> bool:
    patch_size = conv.kernel_size[0] * get_patch_row_length(conv)
    height, vreg_count = _get_window_shape(conv, pixel_block)
    # dy has two buffers, a scratch copy and a temporary, and x has two buffers.
    matrix_rows = 4 * pixel_block[0] * pixel_block[1] * LANES + 2 * height * vreg_count * SUBLANES
    # One output row's patches exist before and after conversion, and the accumulator has two buffers and a temporary.
    matrix_rows += (2 * pixel_block[1] + 3) * patch_size
    return matrix_rows * LANES * 4 <= VMEM_BUDGET_BYTES


def get_unsupported_reason(conv: ConvDescriptor) -> str | None:
    if reason := get_dtype_unsupported_reason(conv.dtype) or few_channel_layout.get_unsupported_reason(conv):
        return reason
    if _fits_in_vmem(conv, BLOCKS["small"]):
        return None
    return f"cannot fit in VMEM the input rows that kernel_size={conv.kernel_size} reads at dilation={conv.dilation}"


def compute_weight_grad(
    x: jax.Array, dy: jax.Array, conv: ConvDescriptor, *, bias: bool, blocks: str = "tall"
) -> Gradients:
    pixel_block = BLOCKS[blocks] if _fits_in_vmem(conv, BLOCKS[blocks]) else BLOCKS["small"]
    block_height, block_width = pixel_block
    padded_output_size = round_up(conv.output_size[0], block_height), round_up(conv.output_size[1], block_width)
    patch_row_length, vreg_stride = get_patch_row_length(conv), get_patch_stride(conv) // SUBLANES
    patch_size = conv.kernel_size[0] * patch_row_length

    def get_x_index(_: Sequence[jax.Array], block_index: Sequence[jax.Array]) -> tuple[Any, ...]:
        batch, row, column = block_index
        return batch, row * (block_height * conv.stride[0]), column * (block_width * vreg_stride), 0, 0

    def accumulate_block(step: GridStep) -> None:
        step.scratch_ref[...] = step.dy.reshape(-1, LANES)
        remaining_rows, remaining_columns = (
            conv.output_size[axis] - step.block_index[1 + axis] * pixel_block[axis] for axis in (0, 1)
        )

        def slice_patch(x_rows: jax.Array, column: int) -> jax.Array:
            start = column * vreg_stride
            values = x_rows[:, start : start + patch_row_length // SUBLANES].reshape(patch_size, LANES)
            # The patches of out-of-bounds outputs are zeroed, since they may contain NaN.
            return jnp.where(column < remaining_columns, values, 0) if conv.output_size[1] % block_width else values

        def load_dy_pixel(row: jax.Array, column: int) -> jax.Array:
            return step.scratch_ref[pl.ds(row * block_width + column, LANES, stride=block_height * block_width), :]

        def accumulate_row(row: jax.Array, _: None) -> None:
            tap_rows = range(conv.kernel_size[0])
            x_rows = jnp.stack([step.x_ref[row * conv.stride[0] + i * conv.dilation[0]] for i in tap_rows])
            lhs = jnp.concatenate([slice_patch(x_rows, column) for column in range(block_width)], axis=1)
            rhs = jnp.concatenate([load_dy_pixel(row, column) for column in range(block_width)])
            step.accumulator_ref[...] += multiply_matrices(lhs, rhs, conv)

        lax.fori_loop(0, jnp.minimum(remaining_rows, block_height), accumulate_row, None)

    # A float32 vreg has 8 rows, so every patch row starts on a vreg boundary.
    x = few_channel_layout.pack_input(x.astype(jnp.float32), conv, padded_output_size, LANES)
    x = x.reshape(*x.shape[:2], -1, SUBLANES, LANES)
    x_block_shape = (None, *map(pl.Element, (*_get_window_shape(conv, pixel_block), SUBLANES, LANES)))
    packed_dw, dy_sums = reduce_over_pixels(
        accumulate_block,
        BlockedOperand(x, x_block_shape, get_x_index),
        BlockedOperand(dy[None], (None, LANES, *pixel_block, LANES), lambda tile, block: (0, *block, *tile)),
        tile_counts=(ceil_div(conv.out_channels, LANES),),
        accumulator_shape=(patch_size, LANES),
        scratch_shape=(LANES * block_height * block_width, LANES),
        name="few_channel_weight_grad_kernel",
    )
    packed_dw = packed_dw.swapaxes(0, 1).reshape(conv.kernel_size[0], patch_row_length, -1)[..., : conv.out_channels]
    dw = few_channel_layout.unpack_weight_grad(packed_dw, conv)
    return dw, dy_sums.reshape(-1)[: conv.out_channels] if bias else None
