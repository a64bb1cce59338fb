"""The layout of x that turns a few-channel convolution's weight gradient into a matmul, on both GPU and TPU.

The batch axis is moved last, and the column and channel axes are merged. One row of an im2col patch (the inputs that
one kernel row reads for one output pixel) is then a contiguous range of matrix rows. Its product with that pixel of dy,
of shape (batch, out_channels), accumulates into one row of dw. Only x is copied, and with few channels x is small.
"""

import math

import jax

from pallas_kernels.conv_descriptor import ConvDescriptor, Pair, get_ungrouped_unsupported_reason
from pallas_kernels.tiling import ceil_div, pad_to_shape, round_up

ROW_ALIGNMENT = 8
"""GPU and TPU both store matrices in tiles of 8 rows, and a patch row must start on a tile boundary."""

_MAX_IN_CHANNELS = 15
_MAX_PATCH_ROW_LENGTH = 128


def get_padded_channels(conv: ConvDescriptor) -> int:
    return round_up(conv.in_channels, ROW_ALIGNMENT // math.gcd(ROW_ALIGNMENT, conv.stride[1]))


def get_patch_stride(conv: ConvDescriptor) -> int:
    """Returns the offset, in matrix rows, between the patch rows of adjacent output columns of `conv`."""
    return conv.stride[1] * get_padded_channels(conv)


def get_patch_row_length(conv: ConvDescriptor) -> int:
    return round_up(conv.get_input_extent(1, 1, conv.kernel_size[1]) * get_padded_channels(conv), ROW_ALIGNMENT)


def get_unsupported_reason(conv: ConvDescriptor) -> str | None:
    if conv.in_channels > _MAX_IN_CHANNELS or get_patch_row_length(conv) > _MAX_PATCH_ROW_LENGTH:
        return (
            f"supports at most {_MAX_IN_CHANNELS} input channels and {_MAX_PATCH_ROW_LENGTH} elements per patch row, "
            f"not {conv.in_channels} and {get_patch_row_length(conv)}"
        )
    return get_ungrouped_unsupported_reason(conv)


def pack_input(x: jax.Array, conv: ConvDescriptor, output_size: Pair, batch_block: int) -> jax.Array:
    """Pads `x` for `output_size` and transposes it to (batch blocks, rows, columns * channels, `batch_block`)."""
    channels, block_count = get_padded_channels(conv), ceil_div(conv.batch_size, batch_block)
    height = conv.get_input_extent(0, output_size[0], conv.kernel_size[0])
    matrix_rows = (output_size[1] - 1) * get_patch_stride(conv) + get_patch_row_length(conv)
    width = round_up(ceil_div(matrix_rows, channels), ROW_ALIGNMENT)
    x = pad_to_shape(x, (block_count * batch_block, height, width, channels), (0, *conv.padding, 0))
    return x.reshape(block_count, batch_block, height, width * channels).transpose(0, 2, 3, 1)


def unpack_weight_grad(packed: jax.Array, conv: ConvDescriptor) -> jax.Array:
    """Extracts dw from `packed` (kernel rows, patch row, out_channels), dropping padding and dilation holes."""
    width, channels = conv.get_input_extent(1, 1, conv.kernel_size[1]), get_padded_channels(conv)
    padded = packed[:, : width * channels].reshape(conv.kernel_size[0], width, channels, conv.out_channels)
    return padded[:, :: conv.dilation[1], : conv.in_channels]
