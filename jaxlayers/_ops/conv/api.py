"""`conv`, `conv_weight_grad` and `conv_transpose`."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxlayers._core import arguments
from jaxlayers._core.arguments import IntOrTuple
from jaxlayers._core.bias import add_bias, check_bias, compute_bias_grad
from jaxlayers._core.custom_vjp import call_with_vjp, is_custom_vjp_enabled
from jaxlayers._core.dtypes import get_accumulator_dtype, promote_to_float
from jaxlayers._core.precision import PrecisionLike
from jaxlayers._core.sharding import apply_sharding, get_explicit_sharding
from jaxlayers._core.windows import Layout, Padding, from_channels_last, to_channels_last
from jaxlayers._ops.conv import validation
from jaxlayers._ops.conv.descriptor import ArrayName
from jaxlayers._ops.conv.layouts import weights_from_channels_last, weights_to_channels_last
from jaxlayers._ops.conv.primitive import ConvImplementation, bind_conv, bind_gradient, require_weight_grad_support
from jaxlayers._ops.conv.validation import ConvOptions, check_options

_Arrays = dict[ArrayName, Array]


def conv(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: Padding = "VALID",
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    layout: Layout = "channels_last",
    precision: PrecisionLike = None,
    implementation: ConvImplementation = "auto",
) -> Array:
    """A convolution layer (a cross-correlation) with 1 to 3 spatial axes.

        y[n, p, o] = b[o] + sum over k and i of x[n, p * stride + k * dilation - low, i] * w[k, i, o]

    For forward mode, and for the gradient of a model that `jax.vmap` maps over single examples, use
    `jaxlayers.conv_general_dilated`: JAX maps this function's gradient rule example by example, which is slower.

    Args:
        x: Images of shape (batch, *spatial, in), or (batch, in, *spatial) with channels first.
        w: Weights of shape (*kernel, in / groups, out), or (out, in / groups, *kernel) with channels first.
        b: Bias of shape (out,), or None.
        stride: The step between outputs, as one int or one for each spatial axis.
        padding: "VALID", "SAME", an int, or an int or (low, high) pair for each spatial axis. Negative
            amounts crop.
        dilation: The step between the kernel's taps, as one int or one for each spatial axis.
        groups: The number of groups. Each group of outputs reads its own group of inputs.
        layout: "channels_last", as in Flax, or "channels_first", as in PyTorch.
        precision: As in `jax.lax`. With "highest", "auto" uses direct convolution in every pass.
        implementation: "auto", or the algorithm to force: "cpu", "cpu_winograd", "xla", "direct", "im2col",
            "depthwise", "winograd", "fft", "pallas_gpu" or "pallas_tpu". One that does not support the conv
            raises ValueError.

    Returns:
        The output, in the layout of `x` and the arguments' common dtype.

    Example:
        >>> x = jnp.arange(4.0).reshape(1, 4, 1)
        >>> jl.conv(x, jnp.ones((2, 1, 1))).ravel()
        Array([1., 3., 5.], dtype=float32)
    """
    arguments.check_arrays("conv", x=x, w=w, b=0 if b is None else b)
    options = check_options("conv", stride, padding, dilation, groups, layout, precision, implementation)
    return _apply_conv(x, w, b, options, is_custom_vjp_enabled())


def conv_weight_grad(
    x: ArrayLike,
    dy: ArrayLike,
    kernel_size: int | Sequence[int],
    *,
    stride: int | Sequence[int] = 1,
    padding: Padding = "VALID",
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    layout: Layout = "channels_last",
    precision: PrecisionLike = None,
    implementation: ConvImplementation = "auto",
) -> tuple[Array, Array]:
    """The gradients of `conv`'s weights and bias, summed over the batch.

        dw[k, i, o] = sum over n and p of x[n, p * stride + k * dilation - low, i] * dy[n, p, o]
        db[o] = sum over n and p of dy[n, p, o]

    Args:
        x: The input that `conv` was given.
        dy: The gradient of its output.
        kernel_size: The kernel's size, as one int or one for each spatial axis.
        stride: As in `conv`.
        padding: As in `conv`.
        dilation: As in `conv`.
        groups: As in `conv`.
        layout: As in `conv`. It also gives the layout of `dw`.
        precision: As in `conv`.
        implementation: As in `conv`.

    Returns:
        The pair `(dw, db)`.

    Example:
        >>> dw, db = jl.conv_weight_grad(jnp.arange(4.0).reshape(1, 4, 1), jnp.ones((1, 3, 1)), 2)
        >>> dw.ravel(), db
        (Array([3., 6.], dtype=float32), Array([3.], dtype=float32))
    """
    api_name = "conv_weight_grad"
    arguments.check_arrays(api_name, x=x, dy=dy)
    options = check_options(api_name, stride, padding, dilation, groups, layout, precision, implementation)
    kernel_size = arguments.check_integers(api_name, "kernel_size", kernel_size)
    return _apply_weight_grad(x, dy, kernel_size, options, is_custom_vjp_enabled())


def conv_transpose(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: Padding = "VALID",
    output_padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    layout: Layout = "channels_last",
    precision: PrecisionLike = None,
    implementation: ConvImplementation = "auto",
) -> Array:
    """A transposed convolution: the input gradient of `conv` with the same `w` and settings, plus a bias.

        y[n, p * stride + k * dilation - low, o] += sum over i of x[n, p, i] * w[k, o, i]

    An axis of size n becomes `(n - 1) * stride + (kernel - 1) * dilation + 1 - low - high + output_padding`. The
    weights are PyTorch's with channels first. With channels last they are Keras's, and Flax's with
    `transpose_kernel=True`. For forward mode, use `jaxlayers.reference.conv_transpose`.

    Args:
        x: Images of shape (batch, *spatial, in), or (batch, in, *spatial) with channels first.
        w: Weights of shape (*kernel, out / groups, in), or (in, out / groups, *kernel) with channels first.
        b: Bias of shape (out,), or None.
        stride: The output step between neighbouring inputs, as one int or one for each spatial axis.
        padding: The padding of the conv, which crops the output: "VALID", an int, or an int or (low, high) pair for
            each spatial axis. "SAME" multiplies each size by its stride.
        output_padding: Positions added at the end of each axis, fewer than its stride or its dilation. It selects
            among the sizes that a strided conv maps to the same size. With "SAME" it must be 0.
        dilation: As in `conv`.
        groups: As in `conv`.
        layout: As in `conv`.
        precision: As in `conv`.
        implementation: As in `conv`.

    Returns:
        The output, in the layout of `x` and the arguments' common dtype.

    Example:
        >>> x, w = jnp.array([1.0, 10.0]).reshape(1, 2, 1), jnp.array([1.0, 2.0, 3.0]).reshape(3, 1, 1)
        >>> jl.conv_transpose(x, w, stride=2).ravel()
        Array([ 1.,  2., 13., 20., 30.], dtype=float32)
    """
    api_name = "conv_transpose"
    arguments.check_arrays(api_name, x=x, w=w, b=0 if b is None else b)
    options = check_options(api_name, stride, padding, dilation, groups, layout, precision, implementation)
    output_padding = arguments.check_integers(api_name, "output_padding", output_padding, minimum=0)
    return _apply_conv_transpose(x, w, b, output_padding, options, is_custom_vjp_enabled())


@jax.jit(static_argnums=(3, 4))
def _apply_conv(x: Array, w: Array, b: Array | None, options: ConvOptions, use_custom_vjp: bool) -> Array:
    x, w, b = promote_to_float("conv", x=x, w=w, b=b)
    forward_pass, layout = validation.describe_conv(options, x, w).replace(has_bias=b is not None), options.layout
    check_bias("conv", b, w, forward_pass.output_channels)
    require_weight_grad_support(forward_pass)
    weight_grad = forward_pass.replace(result_role="w", is_gradient=True)

    def run_forward(arrays: _Arrays) -> tuple[Array, _Arrays]:
        return bind_conv(forward_pass, arrays)[0], arrays

    def run_backward(residuals: _Arrays, dy: Array) -> tuple[_Arrays]:
        arrays: _Arrays = {**residuals, "y": dy}
        grads: _Arrays = {"x": bind_gradient(forward_pass, "x", arrays["x"], arrays)}
        for name, grad in zip(weight_grad.result_names, bind_conv(weight_grad, arrays), strict=True):
            grads[name] = apply_sharding(grad, get_explicit_sharding(arrays[name]))
        return (grads,)

    arrays = {"x": to_channels_last(x, layout), "w": weights_to_channels_last(w, layout)}
    if b is not None:
        arrays["b"] = b
    y = call_with_vjp("conv", run_forward, run_backward, arrays, use_custom_vjp=use_custom_vjp)
    return from_channels_last(y, layout)


@jax.jit(static_argnums=(2, 3, 4))
def _apply_weight_grad(
    x: Array, dy: Array, kernel_size: IntOrTuple, options: ConvOptions, use_custom_vjp: bool
) -> tuple[Array, Array]:
    x, dy = promote_to_float(options.api_name, x=x, dy=dy)
    weight_grad, layout = validation.describe_weight_grad(options, x, dy, kernel_size), options.layout

    def run_forward(x: Array, dy: Array) -> tuple[list[Array], tuple[Array, Array]]:
        return bind_conv(weight_grad, {"x": x, "y": dy}), (x, dy)

    def run_backward(residuals: tuple[Array, Array], cotangents: list[Array]) -> tuple[Array, Array]:
        (x, dy), (w, b) = residuals, cotangents
        y = add_bias(bind_gradient(weight_grad, "y", dy, {"x": x, "w": w}), b)
        return bind_gradient(weight_grad, "x", x, {"y": dy, "w": w}), apply_sharding(y, get_explicit_sharding(dy))

    x, dy = to_channels_last(x, layout), to_channels_last(dy, layout)
    dw, db = call_with_vjp(options.api_name, run_forward, run_backward, x, dy, use_custom_vjp=use_custom_vjp)
    return weights_from_channels_last(dw, layout), db


@jax.jit(static_argnums=(3, 4, 5))
def _apply_conv_transpose(
    x: Array, w: Array, b: Array | None, output_padding: IntOrTuple, options: ConvOptions, use_custom_vjp: bool
) -> Array:
    """Runs the passes of the adjoint conv, whose "y" is `x` and whose "x" is the result."""
    x, w, b = promote_to_float(options.api_name, x=x, w=w, b=b)
    adjoint, layout = validation.describe_conv_transpose(options, x, w, output_padding), options.layout
    check_bias(options.api_name, b, w, adjoint.input_channels)
    require_weight_grad_support(adjoint)
    if b is not None:  # so that the result is rounded only once
        adjoint = adjoint.replace(dtype=get_accumulator_dtype(x.dtype))

    def run_forward(x: Array, w: Array, b: Array | None) -> tuple[Array, Any]:
        (y,) = bind_conv(adjoint, {"y": x, "w": w})
        return add_bias(y, b).astype(x.dtype), (x, w, b)

    def run_backward(residuals: Any, dy: Array) -> tuple[Array, Array, Array | None]:
        x, w, b = residuals
        db = None if b is None else apply_sharding(compute_bias_grad(dy), get_explicit_sharding(b))
        return bind_gradient(adjoint, "y", x, {"x": dy, "w": w}), bind_gradient(adjoint, "w", w, {"x": dy, "y": x}), db

    x, w = to_channels_last(x, layout), weights_to_channels_last(w, layout)
    y = call_with_vjp(options.api_name, run_forward, run_backward, x, w, b, use_custom_vjp=use_custom_vjp)
    return from_channels_last(y, layout)
