"""The "xla" implementation of LRN."""

import functools

import numpy as np
from jax import Array, lax

from jaxlayers._core.dtypes import cast_to_accumulator
from jaxlayers._dispatch.implementation import Implementation
from jaxlayers._dispatch.target import Target
from jaxlayers._ops.lrn.descriptor import LrnDescriptor

# More slices would make the program long, and its fused loop too large to vectorize.
_MAX_SLICES = 32


def _sum_with_reduce_window(axis: int, values: Array, below: int, above: int) -> Array:
    window = [below + 1 + above if index == axis else 1 for index in range(values.ndim)]
    padding = [(below, above) if index == axis else (0, 0) for index in range(values.ndim)]
    return lax.reduce_window(values, np.zeros((), values.dtype), lax.add, window, [1] * values.ndim, padding)


def _sum_slices(axis: int, values: Array, below: int, above: int) -> Array:
    config = [(below, above, 0) if index == axis else (0, 0, 0) for index in range(values.ndim)]
    # The barrier keeps the pad out of the sum's fused loop, where its bounds checks would prevent vectorization.
    padded = lax.optimization_barrier(lax.pad(values, np.zeros((), values.dtype), config))
    channels, size = values.shape[axis], below + 1 + above
    return functools.reduce(lax.add, [lax.slice_in_dim(padded, i, i + channels, axis=axis) for i in range(size)])


def apply_formula(lrn: LrnDescriptor, *operands: Array, use_slices: bool = False) -> list[Array]:
    """Runs either pass of `lrn`. The default window sum fuses on accelerators, and JAX differentiates it well."""
    sum_window = functools.partial(_sum_slices if use_slices else _sum_with_reduce_window, lrn.axis)
    return [lrn.formula.apply(sum_window, *map(cast_to_accumulator, operands)).astype(lrn.dtype)]


def _run_lrn(lrn: LrnDescriptor, target: Target, *operands: Array) -> list[Array]:
    # On CPU, XLA vectorizes a sum of slices but not reduce_window.
    return apply_formula(lrn, *operands, use_slices=target.platform == "cpu" and lrn.formula.size <= _MAX_SLICES)


XLA: Implementation[LrnDescriptor] = Implementation(name="xla", run=_run_lrn)
