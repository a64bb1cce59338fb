"""The "xla" implementation of pooling."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlayers._core.dtypes import cast_to_accumulator, get_accumulator_dtype
from jaxlayers._dispatch.implementation import Implementation
from jaxlayers._dispatch.target import Target
from jaxlayers._ops.pool import separable
from jaxlayers._ops.pool.descriptor import PoolDescriptor


def _reduce_window(pool: PoolDescriptor, x: Array) -> Array:
    """Calls `lax.reduce_window` on `x` in the caller's layout, so that XLA cancels the transposes."""
    channel_axis = len(pool.batch) if pool.channels_first else x.ndim - 1

    def expand_to_rank[T](spatial: tuple[T, ...], fill: T) -> list[T]:
        values = [*[fill] * len(pool.batch), *spatial]
        return [*values[:channel_axis], fill, *values[channel_axis:]]

    is_max = pool.reduction == "max"
    identity, reducer = (separable.get_max_identity(x.dtype), lax.max) if is_max else (np.zeros((), x.dtype), lax.add)
    window, stride, dilation = (expand_to_rank(sizes, 1) for sizes in (pool.window, pool.stride, pool.dilation))
    x, padding = jnp.moveaxis(x, -1, channel_axis), expand_to_rank(pool.padding, (0, 0))
    y = lax.reduce_window(x, identity, reducer, window, stride, padding, None, dilation)
    return jnp.moveaxis(y, channel_axis, -1)


def _compute_sum_or_mean(pool: PoolDescriptor, x: Array) -> Array:
    y = _reduce_window(pool, x)
    for axis, (lower, upper) in enumerate(pool.divisor_bounds or ()):
        outputs = lax.broadcasted_iota(np.int32, y.shape, len(pool.batch) + axis)
        starts = outputs * pool.stride[axis] - pool.padding[axis][0]
        counts = jnp.minimum(starts + pool.window[axis], upper) - jnp.maximum(starts, lower)
        y = y / jnp.maximum(counts, 1).astype(y.dtype)
    return y


def _run_lax_pool(pool: PoolDescriptor, *operands: Array) -> Array:
    if pool.reduction == "sum":
        forward = functools.partial(_compute_sum_or_mean, pool)
        if not pool.is_gradient:
            return forward(*map(cast_to_accumulator, operands))
        x_type = jax.ShapeDtypeStruct(pool.x.shape, get_accumulator_dtype(pool.dtype))
        return jax.linear_transpose(forward, x_type)(*map(cast_to_accumulator, operands))[0]
    if not pool.is_gradient:
        return _reduce_window(pool, *operands)
    x, dy = map(cast_to_accumulator, operands)
    return jax.vjp(functools.partial(_reduce_window, pool), x)[1](dy)[0]  # XLA removes the unused forward pass


def run_differentiable(pool: PoolDescriptor, *operands: Array) -> list[Array]:
    """Runs either pass of `pool` with operations that JAX can differentiate."""
    if pool.reduction == "max" and pool.is_dilated:  # lax has no gradient for a dilated window
        return [(separable.compute_gradient if pool.is_gradient else separable.select_argmax_values)(pool, *operands)]
    return [_run_lax_pool(pool, *operands).astype(pool.dtype)]


def _run_pool(pool: PoolDescriptor, target: Target, *operands: Array) -> list[Array]:
    if pool.reduction == "max" and target.is_local_cpu:
        return [(separable.compute_gradient if pool.is_gradient else separable.compute_max)(pool, *operands)]
    if pool.reduction == "sum" or pool.is_gradient:
        return run_differentiable(pool, *operands)
    (x,) = operands
    if target.platform == "cpu" and jnp.issubdtype(pool.dtype, jnp.floating):
        # On CPU, some releases of XLA drop a NaN from a large window's maximum.
        has_nan = _reduce_window(pool, jnp.isnan(x).astype(np.uint8))
        return [jnp.where(has_nan, np.array(np.nan, x.dtype), _reduce_window(pool, x))]
    return [_reduce_window(pool, x)]


XLA: Implementation[PoolDescriptor] = Implementation(name="xla", run=_run_pool)
