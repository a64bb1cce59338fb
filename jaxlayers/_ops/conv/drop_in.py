"""`lax.conv_general_dilated`, on this library's implementations."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxlayers._core import arguments
from jaxlayers._core.dtypes import FLOAT_DTYPES
from jaxlayers._core.precision import PrecisionLike
from jaxlayers._core.sharding import apply_sharding, get_explicit_sharding
from jaxlayers._ops.conv.from_lax import bind_as_forward


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: jax.NamedSharding | jax.sharding.PartitionSpec | None = None,
) -> Array:
    """A faster `jax.lax.conv_general_dilated`, with the same arguments, results and errors.

        out[n, o, p] = sum over k and i of dilated_lhs[n, i, p * stride + k * rhs_dilation - low] * rhs[o, i, k]

    It works under forward mode, and a model that `jax.vmap` maps over single examples runs at batched speed.
    With `lhs_dilation`, on one CPU device, it does no work on the inserted zeros. Integers, complex numbers,
    `batch_group_count` and more than 3 spatial axes go to lax.

    One keyword speeds up a Flax model: `nn.Conv(..., conv_general_dilated=jl.conv_general_dilated)`.
    It traces to a primitive of its own, which `checkify`, `jet` and checkpoint policies do not treat as a conv.
    For those, keep lax's function and call `jaxlayers.accelerate`.

    Example:
        >>> x, w = jnp.array([[[1.0, 2.0]]]), jnp.ones((1, 1, 2))
        >>> jl.conv_general_dilated(x, w, (1,), [(1, 1)], lhs_dilation=(2,)).ravel()
        Array([1., 1., 2., 2.], dtype=float32)
    """
    arguments.check_arrays("conv_general_dilated", lhs=lhs, rhs=rhs)
    options = {
        "window_strides": window_strides,
        "padding": padding,
        "lhs_dilation": lhs_dilation,
        "rhs_dilation": rhs_dilation,
        "dimension_numbers": dimension_numbers,
        "feature_group_count": feature_group_count,
        "batch_group_count": batch_group_count,
        "precision": precision,
        "preferred_element_type": preferred_element_type,
        "out_sharding": out_sharding,
    }
    return _apply_lax_conv(lhs, rhs, tuple([(name, _make_hashable(name, value)) for name, value in options.items()]))


def _make_hashable(name: str, value: Any) -> Any:
    if type(value) in (list, tuple):
        return tuple([item if type(item) is int else _make_hashable(name, item) for item in value])
    if value is None or type(value) in (int, str) or not isinstance(value, np.ndarray | jax.Array):
        return value
    if isinstance(value, jax.core.Tracer):
        raise arguments.make_type_error("conv_general_dilated", name, value, "a value")
    return _make_hashable(name, value.tolist())


@jax.jit(static_argnums=2)
def _apply_lax_conv(lhs: Array, rhs: Array, options: tuple[tuple[str, Any], ...]) -> Array:
    call_lax: Any = functools.partial(lax.conv_general_dilated, **dict(options))
    # Tracing lax's own call checks the arguments, canonicalises them and gives the result's type.
    traced = jax.make_jaxpr(call_lax)(lhs, rhs)
    (params,) = (eqn.params for eqn in traced.eqns if eqn.primitive is lax.conv_general_dilated_p)
    (result,) = traced.out_avals
    if not _is_supported(lhs, rhs, result, params):
        return call_lax(lhs, rhs)
    y = bind_as_forward(params, lhs, rhs, api_name="conv_general_dilated", dtype=result.dtype)
    return apply_sharding(y, get_explicit_sharding(result))


def _is_supported(lhs: Array, rhs: Array, result: jax.core.ShapedArray, params: dict[str, Any]) -> bool:
    is_float = lhs.dtype in FLOAT_DTYPES and result.dtype in FLOAT_DTYPES
    is_empty = any(array.size == 0 for array in (lhs, rhs, result))
    has_strides = all(step >= 1 for step in params["window_strides"])  # lax rejects other strides only when it lowers
    return is_float and not is_empty and has_strides and params["batch_group_count"] == 1 and 3 <= lhs.ndim <= 5
