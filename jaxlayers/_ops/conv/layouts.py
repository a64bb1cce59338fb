"""Transposes of a conv's weights, and of lax's dimension numbers."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxlayers._core.windows import Layout


def weights_to_channels_last(w: Array, layout: Layout) -> Array:
    return w if layout == "channels_last" else jnp.moveaxis(w, (0, 1), (-1, -2))


def weights_from_channels_last(w: Array, layout: Layout) -> Array:
    return w if layout == "channels_last" else jnp.moveaxis(w, (-1, -2), (0, 1))


def move_groups_to_inputs(w: Array, group_count: int) -> Array:
    """Rearranges `w` from (*kernel, in / groups, out) to (*kernel, in, out / groups)."""
    *kernel_shape, group_inputs, output_channels = w.shape
    grouped = w.reshape(*kernel_shape, group_inputs, group_count, output_channels // group_count)
    return grouped.swapaxes(-3, -2).reshape(*kernel_shape, group_count * group_inputs, output_channels // group_count)


def swap_batch_and_features(spec: Sequence[int]) -> tuple[int, ...]:
    """Exchanges the first two entries of one array's `spec` in `lax.ConvDimensionNumbers`."""
    return (spec[1], spec[0], *spec[2:])
