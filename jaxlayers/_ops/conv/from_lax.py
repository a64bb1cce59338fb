"""Maps the parameters of lax's conv primitive to a descriptor, with the memory order that avoids copying its arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlayers._core.precision import resolve_conv_precision
from jaxlayers._core.windows import PaddingPairs, dilate_shape
from jaxlayers._ops.conv.descriptor import ConvDescriptor
from jaxlayers._ops.conv.layouts import move_groups_to_inputs, swap_batch_and_features
from jaxlayers._ops.conv.primitive import bind_conv

LaxParams = Mapping[str, Any]
# The axes of an array's batch, features and spatial dimensions. For weights: out, in and the kernel.
Spec = Sequence[int]


def get_steps(params: LaxParams) -> list[tuple[int, ...]]:
    """Returns `window_strides`, `lhs_dilation` and `rhs_dilation` as Python ints."""
    return [tuple(map(int, params[name])) for name in ("window_strides", "lhs_dilation", "rhs_dilation")]


def _describe_forward_pass(
    params: LaxParams, x: Array, w_shape: tuple[int, ...], group_count: int, api_name: str, dtype: np.dtype
) -> ConvDescriptor:
    """Reads `params` as a forward pass with no `lhs_dilation`. `x` and `w_shape` have their channels last."""
    (lhs_spec, rhs_spec, _), (stride, _, dilation) = params["dimension_numbers"], get_steps(params)
    return ConvDescriptor(
        api_name=api_name,
        implementation="auto",
        result_role="y",
        batch_size=x.shape[0],
        group_count=group_count,
        group_inputs=x.shape[-1] // group_count,
        group_outputs=w_shape[-1] // group_count,
        image_shape=x.shape[1:-1],
        kernel_shape=w_shape[:-2],
        stride=stride,
        dilation=dilation,
        padding=_get_padding(params),
        dtype=dtype,
        precision=resolve_conv_precision(params["precision"]),
        is_gradient=_has_swapped_channels(rhs_spec),
        channels_first=_is_channels_first(lhs_spec),
        weights_first=_has_kernel_last(rhs_spec),
    )


def _get_padding(params: LaxParams) -> PaddingPairs:
    return tuple(tuple(np.array(pair).tolist()) for pair in params["padding"])


def bind_as_forward(params: LaxParams, lhs: Array, rhs: Array, *, api_name: str, dtype: np.dtype) -> Array:
    """Runs lax's conv as a forward pass or an input gradient, whose weights are `rhs`."""
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    (stride, lhs_dilation, _), group_count = get_steps(params), int(params["feature_group_count"])
    x, w = lhs.transpose(_get_image_order(lhs_spec)), rhs.transpose(_get_weight_order(rhs_spec))
    conv = _describe_forward_pass(params, x, w.shape, group_count, api_name, dtype)
    if lhs_dilation != conv.unit_steps or (conv.is_gradient and stride == conv.unit_steps):
        # XLA cancels this reversal against that of lax's gradient rule only if no transpose comes between them.
        reversed_w = lax.rev(rhs, rhs_spec[2:]).transpose(_get_weight_order(rhs_spec))
        y = _bind_as_input_grad(conv, lhs_dilation, x, _swap_group_channels(reversed_w, group_count))
    else:
        (y,) = bind_conv(conv, {"x": x, "w": w})
    return jnp.moveaxis(y, range(y.ndim), _get_image_order(out_spec))


def _bind_as_input_grad(conv: ConvDescriptor, lhs_dilation: tuple[int, ...], x: Array, w: Array) -> Array:
    """A transposed conv is the input gradient of the conv whose stride is `lhs_dilation` and whose weights are `w`."""
    dilated = conv.replace(image_shape=dilate_shape(conv.image_shape, lhs_dilation), stride=conv.unit_steps)
    axes = zip(conv.dilated_kernel_shape, conv.padding, strict=True)
    adjoint = conv.replace(
        result_role="x",
        group_inputs=conv.group_outputs,
        group_outputs=conv.group_inputs,
        image_shape=dilated.output_shape,
        stride=lhs_dilation,
        padding=tuple((span - 1 - low, span - 1 - high) for span, (low, high) in axes),
    )
    (y,) = bind_conv(adjoint, {"y": x, "w": w})
    return lax.slice(y, [0] * y.ndim, y.shape, (1, *conv.stride, 1))


def bind_as_weight_grad(
    params: LaxParams, lhs: Array, rhs: Array, *, kernel_shape: tuple[int, ...], api_name: str, dtype: np.dtype
) -> Array:
    """Runs lax's conv as a weight gradient: `lhs` is x, `rhs` is dy, and their feature axes are the batch.

    It must not have both an `lhs_dilation` and an `rhs_dilation`.
    """
    x_spec, dy_spec, dw_spec = map(swap_batch_and_features, params["dimension_numbers"])
    x, dy = lhs.transpose(_get_image_order(x_spec)), rhs.transpose(_get_image_order(dy_spec))
    # lax's batching rule stacks the vmap members along the batch of x, and along the channels of dy.
    member_count = int(params["feature_group_count"])
    if member_count > 1:
        by_member = x.reshape(member_count, dy.shape[0], *x.shape[1:])
        x = jnp.moveaxis(by_member, 0, -2).reshape(*by_member.shape[1:-1], -1)
    (dilation, lhs_dilation, stride), lows = get_steps(params), [low for low, _ in _get_padding(params)]
    is_transposed = max(lhs_dilation) > 1
    if is_transposed:  # its weight gradient is that of the adjoint conv, reversed
        x, dy, stride = dy, x, lhs_dilation
        lows = [span - 1 - low for span, low in zip(dilate_shape(kernel_shape, dilation), lows, strict=True)]
    group_count = member_count * int(params["batch_group_count"])
    dw_shape = (*kernel_shape, x.shape[-1] // group_count, dy.shape[-1])
    conv = _describe_forward_pass(params, x, dw_shape, group_count, api_name, dtype).replace(
        result_role="w",
        stride=stride,
        dilation=dilation,
        padding=tuple((low, 0) for low in lows),
        is_gradient=True,
        channels_first=_is_channels_first(x_spec),
        weights_first=_has_kernel_last(dw_spec),
        member_count=member_count,
    )
    padding = conv.compute_padding_to(conv.resize_to_output(dy.shape[1:-1]).image_shape)
    (dw,) = bind_conv(conv.replace(padding=padding), {"x": x, "y": dy})
    dw = _swap_group_channels(dw, conv.group_count) if is_transposed else dw
    dw = jnp.moveaxis(dw, range(dw.ndim), _get_weight_order(dw_spec))
    return lax.rev(dw, dw_spec[2:]) if is_transposed else dw


def _swap_group_channels(w: Array, group_count: int) -> Array:
    """Exchanges the inputs and outputs of each group."""
    return move_groups_to_inputs(w, group_count).swapaxes(-1, -2)


def _get_image_order(spec: Spec) -> tuple[int, ...]:
    return (spec[0], *spec[2:], spec[1])


def _get_weight_order(spec: Spec) -> tuple[int, ...]:
    return (*spec[2:], spec[1], spec[0])


def _is_channels_first(spec: Spec) -> bool:
    return tuple(spec) == tuple(range(len(spec)))


def _has_kernel_last(spec: Spec) -> bool:
    return {spec[0], spec[1]} == {0, 1}


def _has_swapped_channels(spec: Spec) -> bool:
    """Returns whether the weights are ordered as in lax's input gradient: (in, out, *kernel) or (*kernel, out, in)."""
    original = swap_batch_and_features(spec)
    return tuple(range(len(spec))) in (original, _get_weight_order(original))
