"""The weight gradient of a depthwise convolution on TPU: multiply-adds on the VPU, with one group per lane."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from pallas_kernels.conv_descriptor import ConvDescriptor, Gradients, get_depthwise_unsupported_reason
from pallas_kernels.tiling import ceil_div
from pallas_kernels.tpu.common import LANES, SUBLANES, get_dtype_unsupported_reason
from pallas_kernels.tpu.weight_grad import tap_loop
from pallas_kernels.tpu.weight_grad.reduction import sum_to_sublanes

BLOCKS: Mapping[str, int] = {"medium": 2048, "small": 512, "large": 4096}
"""The maximum pixels per block. Larger blocks reuse more loads of x, and smaller ones keep more of dy in registers."""


def get_unsupported_reason(conv: ConvDescriptor) -> str | None:
    reason = get_dtype_unsupported_reason(conv.dtype) or get_depthwise_unsupported_reason(conv)
    return reason or tap_loop.get_unsupported_reason(conv, _tile_channels(conv))


def _tile_channels(conv: ConvDescriptor) -> tap_loop.ChannelTiling:
    tile_counts = (conv.group_in_channels, conv.group_out_channels, ceil_div(conv.groups, LANES))
    return tap_loop.ChannelTiling(
        LANES,
        LANES,
        (SUBLANES, LANES),
        tile_counts,
        lambda x_plane, dy_plane, block: ((x_plane, block), (dy_plane, block)),
    )


def _make_contraction(dy: jax.Array) -> Callable[[jax.Array], jax.Array]:
    return lambda x: sum_to_sublanes(x * dy)


def _split_into_planes(array: jax.Array, groups: int) -> jax.Array:
    """Returns `array` as one plane per channel of a group. Several planes need a copy: Mosaic cannot stride lanes."""
    if array.shape[-1] == groups:
        return array[None]
    return jnp.moveaxis(array.reshape(*array.shape[:-1], groups, -1), -1, 0)


def compute_weight_grad(
    x: jax.Array, dy: jax.Array, conv: ConvDescriptor, *, bias: bool, blocks: str = "medium"
) -> Gradients:
    accumulators, dy_sums = tap_loop.reduce_per_tap(
        _make_contraction,
        _split_into_planes(x, conv.groups),
        _split_into_planes(dy, conv.groups),
        conv,
        _tile_channels(conv),
        max_pixels=BLOCKS[blocks],
        name="depthwise_weight_grad_kernel",
    )

    def merge_channel_axes(values: jax.Array) -> jax.Array:
        """Converts `values` from (..., group_out_channels, group blocks, LANES) to (..., out_channels)."""
        values = values.reshape(*values.shape[:-2], -1)[..., : conv.groups]
        return values.swapaxes(-1, -2).reshape(*values.shape[:-2], conv.out_channels)

    return merge_channel_axes(accumulators.sum(-2)), merge_channel_axes(dy_sums[0]) if bias else None
