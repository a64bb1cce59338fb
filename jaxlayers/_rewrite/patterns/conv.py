"""Decides which pass a lax conv is. lax also expresses both of a conv's gradients as convs."""

import functools
from typing import Any

from jax import lax
from jax.core import ShapedArray
from jax.interpreters import mlir

from jaxlayers._dispatch.fallback import Rewrite, UnsupportedOpError, require_unsharded
from jaxlayers._dispatch.primitive import strip_manual_axes
from jaxlayers._ops.conv.from_lax import LaxParams, bind_as_forward, bind_as_weight_grad, get_steps
from jaxlayers._ops.conv.primitive import CONV_REGISTRY

# The size of AlexNet's first kernel. A larger result that also exceeds rhs is more likely an image than weights.
_MAX_USUAL_KERNEL_SIZE = 11
# XLA takes as long over a grouped conv as over a dense one. From this many groups, our XLA decompositions are faster.
_MIN_PROFITABLE_GROUPS = 16


def rewrite_conv(ctx: mlir.LoweringRuleContext, *operands: mlir.ir.Value, **params: Any) -> Rewrite:
    arrays, specs = strip_manual_axes([*ctx.avals_in, *ctx.avals_out]), params["dimension_numbers"]
    _require_support(params, arrays)
    _, window, output = (tuple(a.shape[axis] for axis in spec[2:]) for a, spec in zip(arrays, specs, strict=True))
    if params["batch_group_count"] > 1 or _has_weight_grad_axes(specs, window, output):
        bind, stride_name = functools.partial(bind_as_weight_grad, kernel_shape=output), "rhs_dilation"
    else:
        bind, stride_name = functools.partial(bind_as_forward), "window_strides"
    if max(params["lhs_dilation"]) > 1 and max(params[stride_name]) > 1:
        raise UnsupportedOpError(
            f"lhs_dilation={params['lhs_dilation']} together with {stride_name}={params[stride_name]} is not supported"
        )
    function = functools.partial(bind, params, api_name="accelerate", dtype=arrays[-1].dtype)
    has_many_groups = params["feature_group_count"] * params["batch_group_count"] >= _MIN_PROFITABLE_GROUPS
    return Rewrite(CONV_REGISTRY, function, operands, arrays[:2], is_xla_profitable=has_many_groups)


def _require_support(params: LaxParams, arrays: list[ShapedArray]) -> None:
    stride, lhs_dilation, rhs_dilation = get_steps(params)
    if not 1 <= len(stride) <= 3:
        raise UnsupportedOpError(f"the conv has {len(stride)} spatial axes, but the kernels support 1 to 3")
    if min(*stride, *lhs_dilation, *rhs_dilation) < 1:  # JAX's rule raises the error
        raise UnsupportedOpError(f"window_strides={stride}, {lhs_dilation=} or {rhs_dilation=} is below 1")
    for array, spec in zip(arrays, params["dimension_numbers"], strict=True):
        require_unsharded(array, spec[2:])
    has_feature_groups = params["feature_group_count"] > 1
    if has_feature_groups or params["batch_group_count"] > 1:
        # Regrouping reshapes the axes that hold channels.
        (lhs, rhs, _), (lhs_spec, rhs_spec, _) = arrays, params["dimension_numbers"]
        require_unsharded(lhs, [lhs_spec[1] if has_feature_groups else lhs_spec[0]])
        require_unsharded(rhs, rhs_spec[:2] if has_feature_groups else rhs_spec[:1])


def _has_weight_grad_axes(specs: lax.ConvDimensionNumbers, window: tuple[int, ...], output: tuple[int, ...]) -> bool:
    """In a weight gradient both operands are images of one layout, and their first axis is contracted."""
    is_small = all(size <= max(side, _MAX_USUAL_KERNEL_SIZE) for size, side in zip(output, window, strict=True))
    return specs.lhs_spec[1] == 0 and tuple(specs.lhs_spec) == tuple(specs.rhs_spec) and is_small
