"""Sliding-window sums over channels, and the analysis of the formula that the LRN kernels evaluate."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

WindowSum = Callable[[jax.Array, int, int], jax.Array]
"""`window_sum(values, below, above)` returns, at channel c, the sum of `values` from c - below to c + above."""

Formula = Callable[..., jax.Array]
"""`formula(window_sum, *blocks)` maps float32 blocks to one block. It is elementwise except for its window sums."""

MAX_UNROLLED_RADIUS = 5


def _trace_windows(formula: Formula, operand_count: int) -> list[tuple[int, int]]:
    windows = []

    def record_window(values: jax.Array, below: int, above: int) -> jax.Array:
        windows.append((below, above))
        return values

    jax.eval_shape(partial(formula, record_window), *[jax.ShapeDtypeStruct((), jnp.float32)] * operand_count)
    return windows


def get_halo_size(formula: Formula, operand_count: int, channel_count: int) -> int:
    """Returns the maximum channel distance between a result of `formula` and an input that it depends on."""
    return min(max(map(sum, zip(*_trace_windows(formula, operand_count), strict=True))), channel_count - 1)


def get_window_radius(formula: Formula, operand_count: int) -> int:
    """Returns the maximum `below` or `above` of any single window sum in `formula`."""
    return max(map(max, _trace_windows(formula, operand_count)))


def sum_shifted_slices(padded: jax.Array, below: int, above: int, *, margin: int) -> jax.Array:
    """Returns the window sums along axis 1 of `padded`, excluding `margin` channels at each end."""

    def get_slice(offset: int) -> jax.Array:
        return padded[:, margin + offset : padded.shape[1] - margin + offset]

    return sum(map(get_slice, range(1 - below, above + 1)), start=get_slice(-below))


def sum_masked_neighbors(
    values: jax.Array,
    below: int,
    above: int,
    *,
    get_neighbor: Callable[[int | jax.Array], jax.Array],
    channel_index: jax.Array,
    channel_count: int,
) -> jax.Array:
    """Returns the window sums of `values`, where `get_neighbor(offset)` reads channel `channel_index + offset`.

    Outside [0, `channel_count`), `get_neighbor` may return any value, including NaN: a select discards it.
    """

    def add_lower_neighbor(distance: int | jax.Array, total: jax.Array) -> jax.Array:
        # Mosaic GPU cannot negate a loop index.
        return jnp.where(channel_index >= distance, total + get_neighbor(0 - distance), total)

    def add_upper_neighbor(distance: int | jax.Array, total: jax.Array) -> jax.Array:
        return jnp.where(channel_index < channel_count - distance, total + get_neighbor(distance), total)

    total = values
    for add_neighbor, radius in ((add_lower_neighbor, below), (add_upper_neighbor, above)):
        if radius > MAX_UNROLLED_RADIUS:
            total = lax.fori_loop(np.int32(1), np.int32(radius + 1), add_neighbor, total)
        else:
            for distance in range(1, radius + 1):
                total = add_neighbor(distance, total)
    return total
