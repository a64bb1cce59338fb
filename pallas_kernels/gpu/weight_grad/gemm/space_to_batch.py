"""Space-to-batch: splits each image into strips that become batch elements, so that a small batch fills a K tile.

dy is only reshaped. x is copied, because the strips overlap, so this is meant for operands that need a copy anyway.
"""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.conv_descriptor import ConvDescriptor, Pair
from pallas_kernels.tiling import list_divisors, pad_to_shape, round_up

_ACCEPTABLE_PADDING_RATIO = 1.1
_MAX_INPUT_GROWTH = 5  # bounds the copy of x when a large kernel makes the strips overlap heavily


def _split_descriptor(conv: ConvDescriptor, strip_counts: Pair) -> ConvDescriptor:
    def get_strip_geometry(axis: int) -> tuple[int, int, int]:
        """Returns a strip's input size, output size and padding along `axis`. A split axis is padded explicitly."""
        if strip_counts[axis] == 1:
            return conv.input_size[axis], conv.output_size[axis], conv.padding[axis]
        output_size = conv.output_size[axis] // strip_counts[axis]
        return conv.get_input_extent(axis, output_size, conv.kernel_size[axis]), output_size, 0

    input_size, output_size, padding = zip(get_strip_geometry(0), get_strip_geometry(1), strict=True)
    batch_size = conv.batch_size * math.prod(strip_counts)
    return dataclasses.replace(
        conv, batch_size=batch_size, input_size=input_size, output_size=output_size, padding=padding
    )


def choose_split(conv: ConvDescriptor, batch_multiple: int) -> ConvDescriptor:
    """Returns `conv` split into the fewest strips that bring its batch size close to a multiple of `batch_multiple`."""

    def get_padding_ratio(candidate: ConvDescriptor) -> float:
        return max(round_up(candidate.batch_size, batch_multiple) / candidate.batch_size, _ACCEPTABLE_PADDING_RATIO)

    def count_input_pixels(candidate: ConvDescriptor) -> int:
        return round_up(candidate.batch_size, batch_multiple) * math.prod(candidate.input_size)

    height, width = conv.output_size
    # Columns are split only in strips of one row, which preserves the element order of dy.
    splits = itertools.chain(
        ((count, 1) for count in list_divisors(height)), ((height, count) for count in list_divisors(width))
    )
    candidates = (_split_descriptor(conv, strip_counts) for strip_counts in splits)
    max_pixels = _MAX_INPUT_GROWTH * count_input_pixels(conv)
    return min((split for split in candidates if count_input_pixels(split) <= max_pixels), key=get_padding_ratio)


def _split_axis(x: jax.Array, conv: ConvDescriptor, split_conv: ConvDescriptor, axis: int) -> jax.Array:
    shape, low_padding = list(x.shape), [0] * x.ndim
    shape[1 + axis] = conv.get_input_extent(axis, conv.output_size[axis], conv.kernel_size[axis])
    low_padding[1 + axis] = conv.padding[axis]
    starts = np.arange(0, conv.output_size[axis], split_conv.output_size[axis]) * conv.stride[axis]
    indices = np.add.outer(starts, np.arange(split_conv.input_size[axis]))
    strips = pad_to_shape(x, shape, low_padding).take(indices, 1 + axis, mode="clip")
    return lax.collapse(jnp.moveaxis(strips, 1 + axis, 1), 0, 2)


def split_operands(
    x: jax.Array, dy: jax.Array, conv: ConvDescriptor, split_conv: ConvDescriptor
) -> tuple[jax.Array, jax.Array]:
    """Converts `x` and `dy` of `conv` into the operands of `split_conv`, a result of `choose_split`."""
    for axis in (0, 1):
        if split_conv.output_size[axis] < conv.output_size[axis]:
            x = _split_axis(x, conv, split_conv, axis)
    return x, dy.reshape(split_conv.batch_size, *split_conv.output_size, -1)
