"""The weight gradient of a dense or grouped convolution on TPU: one matmul per tap, on blocks that all taps share.

With groups, a block of output channels is multiplied only by the blocks of input channels that its groups read.
Cross-group products are discarded afterwards, so no operand is split and no NaN propagates between groups.
"""

import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.conv_descriptor import ConvDescriptor, Gradients
from pallas_kernels.tiling import ceil_div
from pallas_kernels.tpu.common import LANES, get_dtype_unsupported_reason
from pallas_kernels.tpu.weight_grad import tap_loop
from pallas_kernels.tpu.weight_grad.reduction import multiply_matrices


class BlockLimits(NamedTuple):
    """The upper bounds on the block that one grid step processes."""

    max_channels: int
    max_pixels: int


BLOCKS: Mapping[str, BlockLimits] = {
    "wide": BlockLimits(256, 2048),
    "narrow": BlockLimits(128, 4096),
    "short": BlockLimits(256, 512),
}
"""256 channels fill the MXU of a v6e, and 128 fill that of earlier generations."""


def get_unsupported_reason(conv: ConvDescriptor) -> str | None:
    max_channels = max(limits.max_channels for limits in BLOCKS.values())
    reason = get_dtype_unsupported_reason(conv.dtype)
    return reason or tap_loop.get_unsupported_reason(conv, _tile_channels(conv, max_channels))


def _choose_channel_block(channel_count: int, max_channels: int) -> int:
    """Returns `max_channels`, or LANES if the larger block would add padding to `channel_count`."""
    return max_channels if ceil_div(channel_count, LANES) % (max_channels // LANES) == 0 else LANES


def _tile_channels(conv: ConvDescriptor, max_channels: int) -> tap_loop.ChannelTiling:
    x_block = _choose_channel_block(conv.group_in_channels, max_channels)
    dy_block = _choose_channel_block(conv.group_out_channels, max_channels)
    x_block_count, dy_block_count = ceil_div(conv.in_channels, x_block), ceil_div(conv.out_channels, dy_block)

    def get_first_x_block(dy_index: Any, divide: Callable[[Any, int], Any]) -> Any:
        """Returns the index of the first block of x that block `dy_index` of dy is multiplied by."""
        return divide(divide(dy_index * dy_block, conv.group_out_channels) * conv.group_in_channels, x_block)

    def count_x_blocks(dy_index: int) -> int:
        group_end = min(ceil_div((dy_index + 1) * dy_block, conv.group_out_channels), conv.groups)
        return ceil_div(group_end * conv.group_in_channels, x_block) - get_first_x_block(dy_index, operator.floordiv)

    slot_count = max(map(count_x_blocks, range(dy_block_count)))

    def get_block_indices(slot: jax.Array, dy_index: jax.Array) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
        # Block b of x always uses slot b % slot_count, so an input channel's index is the same for all outputs.
        last_x_index = get_first_x_block(dy_index, lax.div) + (slot_count - 1)
        x_index = last_x_index - lax.rem(last_x_index - slot, slot_count)
        return (0, jnp.minimum(x_index, x_block_count - 1)), (0, dy_index)

    return tap_loop.ChannelTiling(
        x_block, dy_block, (dy_block, x_block), (slot_count, dy_block_count), get_block_indices
    )


def _make_contraction(conv: ConvDescriptor, dy: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """Returns the function `dy.T @ x` of x. It gives dw transposed, but needs one transpose rather than one per tap."""
    return partial(multiply_matrices, dy.T.astype(conv.dtype), conv=conv)


def _extract_group_diagonal(products: jax.Array, conv: ConvDescriptor) -> jax.Array:
    """Extracts dw from `products`, of shape (*kernel_size, slot_count * x_block, out_channels)."""
    if conv.groups == 1:
        return products[:, :, : conv.in_channels]
    indices = np.arange(conv.in_channels).reshape(conv.groups, conv.group_in_channels).T % products.shape[2]
    by_group = products.reshape(*products.shape[:3], conv.groups, conv.group_out_channels)
    dw = by_group[:, :, indices, np.arange(conv.groups)]
    return dw.reshape(*conv.kernel_size, conv.group_in_channels, conv.out_channels)


def compute_weight_grad(
    x: jax.Array, dy: jax.Array, conv: ConvDescriptor, *, bias: bool, blocks: str = "wide"
) -> Gradients:
    channels = _tile_channels(conv, BLOCKS[blocks].max_channels)
    products, dy_sums = tap_loop.reduce_per_tap(
        partial(_make_contraction, conv),
        x[None],
        dy[None],
        conv,
        channels,
        max_pixels=BLOCKS[blocks].max_pixels,
        name="dense_weight_grad_kernel",
    )
    products = jnp.moveaxis(products, -1, 3).reshape(*conv.kernel_size, channels.tile_counts[0] * channels.x_block, -1)
    db = dy_sums[0].reshape(-1)[: conv.out_channels] if bias else None
    return _extract_group_diagonal(products[..., : conv.out_channels], conv), db
