"""Size and index arithmetic that all kernels share."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def ceil_div[Size: Any](size: Size, divisor: int) -> Size:
    """Divides `size`, an int or a traced index, by `divisor` and rounds up."""
    return (size + (divisor - 1)) // divisor


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def round_down_to_power_of_two(size: int) -> int:
    return 1 << (size.bit_length() - 1)


def list_divisors(size: int) -> list[int]:
    """Returns the divisors of `size` in ascending order."""
    small_divisors = [divisor for divisor in range(1, math.isqrt(size) + 1) if size % divisor == 0]
    return sorted({*small_divisors, *(size // divisor for divisor in small_divisors)})


def balance_tile_size(size: int, max_tile_size: int, multiple: int = 1) -> int:
    """Returns the smallest multiple of `multiple` that covers `size` in as few tiles as `max_tile_size` does."""
    return round_up(ceil_div(size, ceil_div(size, max_tile_size)), multiple)


def unravel(index: jax.Array, shape: Sequence[int]) -> list[jax.Array]:
    """Returns the row-major coordinates of `index` >= 0 in `shape`, without the sign corrections of `//` and `%`."""
    coordinates = []
    for size in reversed(shape[1:]):
        coordinates.append(lax.rem(index, np.int32(size)))
        index = lax.div(index, np.int32(size))
    return [index, *reversed(coordinates)]


def pad_to_shape(array: jax.Array, shape: Sequence[int], low_padding: Sequence[int] | None = None) -> jax.Array:
    """Prepends `low_padding` zeros to each axis of `array`, then zero-pads or crops the high end to give `shape`."""
    low_padding = low_padding or [0] * array.ndim
    padding = [(low, new - old - low, 0) for low, new, old in zip(low_padding, shape, array.shape, strict=True)]
    if not any(low or high for low, high, _ in padding):
        return array
    return lax.pad(array, jnp.zeros((), array.dtype), padding)
