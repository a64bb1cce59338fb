"""Separable max pooling in lax. It reduces one axis at a time, so its cost is linear in the window's side."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlayers._core.dtypes import cast_to_accumulator
from jaxlayers._ops.pool.descriptor import PoolDescriptor

# LLVM still vectorizes a loop body with this many taps, and compiles it quickly.
_MAX_UNROLL = 16


class _Axis(NamedTuple):
    dimension: int
    input_size: int
    output_size: int
    window: int
    stride: int
    dilation: int
    padding: tuple[int, int]

    def pad_array(self, array: Array, padding: tuple[int, int], value: np.ndarray | float) -> Array:
        config = [(*padding, 0) if axis == self.dimension else (0, 0, 0) for axis in range(array.ndim)]
        return lax.pad(array, np.array(value, array.dtype), config)

    def slice_array(self, array: Array, start: Array | int, count: int, step: int = 1) -> Array:
        extent = (count - 1) * step + 1
        contiguous = lax.dynamic_slice_in_dim(array, start, extent, self.dimension, allow_negative_indices=False)
        return lax.slice_in_dim(contiguous, 0, None, step, self.dimension)

    def make_tap_reader(self, array: Array, padding_value: np.ndarray | float) -> Callable[[Array | int], Array]:
        """Returns a function from a tap index to the element of `array` at that tap of every window."""
        padded = self.pad_array(array, self.padding, padding_value)
        return lambda tap: self.slice_array(padded, tap * self.dilation, self.output_size, self.stride)


def _make_axes(pool: PoolDescriptor) -> list[_Axis]:
    settings = zip(pool.image, pool.output, pool.window, pool.stride, pool.dilation, pool.padding, strict=True)
    return [_Axis(dimension, *fields) for dimension, fields in enumerate(settings, start=len(pool.batch))]


def _loop_unrolled[State](start: int, stop: int, body: Callable[[Array | int, State], State], state: State) -> State:
    if stop - start > _MAX_UNROLL:
        return lax.fori_loop(np.int32(start), np.int32(stop), body, state, unroll=_MAX_UNROLL)
    for index in range(start, stop):
        state = body(index, state)
    return state


def get_max_identity(dtype: np.dtype) -> np.ndarray:
    return np.array(jnp.iinfo(dtype).min if jnp.issubdtype(dtype, jnp.integer) else -np.inf, dtype)


def compute_max(pool: PoolDescriptor, x: Array) -> Array:
    def reduce_axis(axis: _Axis, x: Array) -> Array:
        read_tap = axis.make_tap_reader(x, get_max_identity(x.dtype))
        return _loop_unrolled(1, axis.window, lambda tap, result: jnp.maximum(result, read_tap(tap)), read_tap(0))

    for axis in reversed(_make_axes(pool)):
        x = lax.optimization_barrier(reduce_axis(axis, x))  # or XLA recomputes this axis for each tap of the next
    return x


class _Argmax(NamedTuple):
    """The element that lax's gradient selects in each window. A NaN discards all earlier ones, in earlier rows too."""

    value: Array
    offset: Array  # within the window
    has_nan: Array


def _compute_argmax(axis: _Axis, values: Array, has_nan: Array) -> _Argmax:
    read_value = axis.make_tap_reader(values, get_max_identity(values.dtype))
    read_nan = axis.make_tap_reader(has_nan, False)

    def update_argmax(tap: Array | int, state: _Argmax) -> _Argmax:
        is_kept = (state.value >= read_value(tap)) & ~read_nan(tap)
        offset = jnp.where(is_kept, state.offset, tap * axis.dilation)
        return _Argmax(jnp.where(is_kept, state.value, read_value(tap)), offset, state.has_nan | read_nan(tap))

    initial = _Argmax(read_value(0), jnp.zeros_like(read_value(0), np.int32), read_nan(0))
    return lax.optimization_barrier(_loop_unrolled(1, axis.window, update_argmax, initial))


def _compute_argmax_per_axis(pool: PoolDescriptor, x: Array) -> list[_Argmax]:
    results, has_nan = [], jnp.isnan(x)
    for axis in reversed(_make_axes(pool)):
        results.append(_compute_argmax(axis, x, has_nan))
        x, _, has_nan = results[-1]
    return results[::-1]


def select_argmax_values(pool: PoolDescriptor, x: Array) -> Array:
    """Returns the element of `x` that receives each window's gradient."""
    return _compute_argmax_per_axis(pool, x)[0].value


def compute_gradient(pool: PoolDescriptor, x: Array, dy: Array) -> Array:
    grads = cast_to_accumulator(dy)
    for axis, argmax in zip(_make_axes(pool), _compute_argmax_per_axis(pool, x), strict=True):
        grads = lax.optimization_barrier(_unpool_axis(axis, argmax.offset, grads))
    return grads.astype(pool.dtype)


def _unpool_axis(axis: _Axis, offsets: Array, grads: Array) -> Array:
    """Routes `grads` to the argmax `offsets` with a gather, because a scatter is slow.

    The padded axis is split into cells of one stride. Cell i is covered by windows i - lag, for lag in 0..max_lag.
    """
    max_lag = (axis.window - 1) * axis.dilation // axis.stride
    cell_count, dim, low = axis.output_size + max_lag, axis.dimension, axis.padding[0]
    offsets, grads = (jnp.expand_dims(axis.pad_array(a, (max_lag, max_lag), 0), dim + 1) for a in (offsets, grads))
    phases = lax.broadcasted_iota(np.int32, (axis.stride, *[1] * (grads.ndim - dim - 2)), 0)

    def select_gradient(lag: Array | int) -> Array:
        argmax = axis.slice_array(offsets, max_lag - lag, cell_count)
        is_argmax = argmax == lax.expand_dims(phases + lag * axis.stride, range(dim + 1))
        return jnp.where(is_argmax, axis.slice_array(grads, max_lag - lag, cell_count), 0)

    cells = _loop_unrolled(1, max_lag + 1, lambda lag, total: total + select_gradient(lag), select_gradient(0))
    padded = cells.reshape(*cells.shape[:dim], cell_count * axis.stride, *cells.shape[dim + 2 :])
    padded = axis.pad_array(padded, (0, max(axis.input_size + low - padded.shape[dim], 0)), 0)
    return lax.slice_in_dim(padded, low, low + axis.input_size, axis=dim)
