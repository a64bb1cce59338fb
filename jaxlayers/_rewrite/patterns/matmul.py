"""Selects the `dot_general`s that run as a conv of one tap."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.core import ShapedArray
from jax.interpreters import mlir

from jaxlayers._core.precision import is_dot_algorithm
from jaxlayers._dispatch.fallback import Rewrite, UnsupportedOpError, require_unsharded
from jaxlayers._dispatch.primitive import strip_manual_axes
from jaxlayers._ops.conv.primitive import CONV_REGISTRY
from jaxlayers._ops.matmul.descriptor import Matmul


def rewrite_matmul(ctx: mlir.LoweringRuleContext, *operands: mlir.ir.Value, **params: Any) -> Rewrite:
    left, right, result = arrays = strip_manual_axes([*ctx.avals_in, *ctx.avals_out])
    (left_summed, right_summed), (batched, _) = params["dimension_numbers"]
    if batched or is_dot_algorithm(params["precision"]) or any(array.dtype != np.float32 for array in arrays):
        raise UnsupportedOpError(
            f"the kernels need float32, no batch dimensions and no dot algorithm, but got result dtype {result.dtype}, "
            f"batch dimensions {batched} and precision={params['precision']}"
        )
    for array in arrays:
        require_unsharded(array, range(array.ndim))
    terms = math.prod(left.shape[axis] for axis in left_summed)
    transposed = _sums_first_axes(left, left_summed), not _sums_first_axes(right, right_summed)
    matmul = Matmul(left.size // terms, terms, right.size // terms, *transposed)
    # A small-M matmul is left alone, since a transpose of its weights is free in XLA and cannot be seen from here.
    if not matmul.is_tall_skinny:
        raise UnsupportedOpError(f"XLA is as fast at M={matmul.m}, K={matmul.k}, N={matmul.n}")
    return Rewrite(
        CONV_REGISTRY,
        lambda *arrays: matmul.run_as_conv("accelerate", *arrays).reshape(result.shape),
        operands,
        [left, right],
    )


def _sums_first_axes(array: ShapedArray, summed: Sequence[int]) -> bool:
    axes, count = list(range(array.ndim)), len(summed)
    if list(summed) not in (axes[:count], axes[array.ndim - count :]):
        raise UnsupportedOpError(f"contracting dimensions {summed} are not the leading or trailing axes of {array}")
    return list(summed) == axes[:count]
