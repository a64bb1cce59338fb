"""The convolution descriptor that the weight-gradient kernels take."""

from dataclasses import dataclass

import jax
import numpy as np

Pair = tuple[int, int]
Gradients = tuple[jax.Array, jax.Array | None]
"""dw with shape (*kernel_size, in_channels / groups, out_channels), and db if requested. Both are float32."""


@dataclass(frozen=True, kw_only=True)
class ConvDescriptor:
    """A 2-D convolution from x (batch_size, *input_size, in_channels) to y (batch_size, *output_size, out_channels).

    No axis is empty. `padding` is the low padding of each spatial axis, and may be negative; `output_size` implies the
    high padding. `highest_precision` requests that float32 operands be multiplied at full precision.
    """

    batch_size: int
    input_size: Pair
    output_size: Pair
    in_channels: int
    out_channels: int
    kernel_size: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int
    dtype: np.dtype
    highest_precision: bool

    @property
    def tap_count(self) -> int:
        return self.kernel_size[0] * self.kernel_size[1]

    @property
    def group_in_channels(self) -> int:
        return self.in_channels // self.groups

    @property
    def group_out_channels(self) -> int:
        return self.out_channels // self.groups

    def get_input_extent(self, axis: int, output_count: int, tap_count: int) -> int:
        """Returns the length of padded x that `output_count` adjacent outputs read with `tap_count` adjacent taps."""
        return (output_count - 1) * self.stride[axis] + (tap_count - 1) * self.dilation[axis] + 1

    def get_input_index(self, axis: int, output_index: jax.Array, tap: jax.Array) -> jax.Array:
        """Returns the index along `axis` of x that `output_index` reads with `tap`. Padding is out of bounds."""
        return output_index * self.stride[axis] + tap * self.dilation[axis] - self.padding[axis]


def get_ungrouped_unsupported_reason(conv: ConvDescriptor) -> str | None:
    return None if conv.groups == 1 else f"requires groups=1, not groups={conv.groups}"


def get_depthwise_unsupported_reason(conv: ConvDescriptor) -> str | None:
    max_pairs = 16  # the depthwise kernels make one pass over the data per (input, output) channel pair of a group
    pair_count = conv.group_in_channels * conv.group_out_channels
    if conv.groups == 1 or pair_count > max_pairs:
        return (
            f"requires groups > 1 and at most {max_pairs} (input, output) channel pairs per group, "
            f"not groups={conv.groups} with {pair_count} pairs"
        )
    return None
