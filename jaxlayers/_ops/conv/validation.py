"""Validates the arguments of the conv layers, and builds their descriptors."""

import operator
from typing import NamedTuple

from jax import Array

from jaxlayers._core import arguments, windows
from jaxlayers._core.arguments import IntOrTuple
from jaxlayers._core.precision import PrecisionLike, check_precision, resolve_conv_precision
from jaxlayers._core.windows import LAYOUTS, Layout
from jaxlayers._ops.conv.descriptor import ConvDescriptor
from jaxlayers._ops.conv.primitive import CONV_REGISTRY


class ConvOptions(NamedTuple):
    """A layer's keyword arguments, as hashable values that do not yet depend on the arrays' rank."""

    api_name: str
    stride: IntOrTuple
    padding: windows.CheckedPadding
    dilation: IntOrTuple
    groups: int
    layout: Layout
    precision: PrecisionLike
    implementation: str


def check_options(
    api_name: str,
    stride: object,
    padding: object,
    dilation: object,
    groups: object,
    layout: object,
    precision: object,
    implementation: object,
) -> ConvOptions:
    return ConvOptions(
        api_name,
        arguments.check_integers(api_name, "stride", stride),
        windows.check_padding(api_name, padding),
        arguments.check_integers(api_name, "dilation", dilation),
        arguments.check_integer(api_name, "groups", groups, minimum=1),
        arguments.check_choice(api_name, "layout", layout, LAYOUTS),
        check_precision(api_name, precision),
        arguments.check_choice(api_name, "implementation", implementation, CONV_REGISTRY.names),
    )


def describe_conv(options: ConvOptions, x: Array, w: Array) -> ConvDescriptor:
    """Returns the descriptor of the forward pass of `conv`."""
    layout, groups = options.layout, options.groups
    _check_ranks(options, x, w, is_transposed=False)
    kernel_shape, group_inputs, output_channels = _split_weight_shape(w, layout)
    if _split_image_shape(x, layout)[1] != group_inputs * groups:
        raise ValueError(
            f"conv: {_format_channels(x, layout)}, but w of shape {w.shape} "
            f"{f'with groups={groups} ' if groups > 1 else ''}expects {group_inputs * groups}. "
            + _suggest_channel_fix(options, x, w)
        )
    if output_channels % groups:
        raise ValueError(f"conv: groups={groups} must divide the {output_channels} outputs of w, of shape {w.shape}.")
    _check_kernel_shape(options, w)
    return _describe_forward_pass(options, x, kernel_shape, output_channels)


def describe_weight_grad(options: ConvOptions, x: Array, dy: Array, kernel_size: IntOrTuple) -> ConvDescriptor:
    api_name, layout, groups = options.api_name, options.layout, options.groups
    windows.check_image(api_name, x, layout)
    windows.check_image(api_name, dy, layout, "dy")
    input_channels, output_channels = _split_image_shape(x, layout)[1], _split_image_shape(dy, layout)[1]
    if input_channels % groups or output_channels % groups:
        raise ValueError(
            f"{api_name}: groups={groups} must divide the {input_channels} channels of x, of shape {x.shape}, "
            f'and the {output_channels} of dy, of shape {dy.shape}. Check layout="{layout}" too.'
        )
    kernel_shape = windows.broadcast_to_rank(api_name, "kernel_size", kernel_size, x.ndim - 2)
    conv = _describe_forward_pass(options, x, kernel_shape, output_channels)
    expected = conv.get_shape("y") if layout == "channels_last" else (x.shape[0], output_channels, *conv.output_shape)
    if dy.shape != expected:
        raise ValueError(
            f"{api_name}: dy has shape {dy.shape}, but x of shape {x.shape} and kernel_size={kernel_shape} "
            f"give an output of shape {expected}. Pass the stride, padding, dilation and layout of the forward pass."
        )
    return conv.replace(result_role="w", is_gradient=True, has_bias=True)


def describe_conv_transpose(options: ConvOptions, x: Array, w: Array, output_padding: IntOrTuple) -> ConvDescriptor:
    """Returns the descriptor of `conv_transpose`: the "x" pass of the conv whose output has the shape of `x`."""
    api_name, layout, groups = options.api_name, options.layout, options.groups
    _check_ranks(options, x, w, is_transposed=True)
    spatial_shape, channels = _split_image_shape(x, layout)
    kernel_shape, group_channels, weight_channels = _split_weight_shape(w, layout)
    if channels != weight_channels:
        raise ValueError(
            f"{api_name}: {_format_channels(x, layout)}, but w of shape {w.shape} expects {weight_channels}. "
            + _suggest_transposed_channel_fix(layout, x, w)
        )
    if channels % groups:
        raise ValueError(f"{api_name}: groups={groups} must divide the {channels} channels of x, of shape {x.shape}.")
    _check_kernel_shape(options, w)
    conv = _make_unpadded_descriptor(options, x, kernel_shape, group_channels * groups, channels)
    output_padding = windows.broadcast_to_rank(api_name, "output_padding", output_padding, conv.rank)
    _check_output_padding(options, conv, output_padding)
    full_shape = conv.resize_to_output(spatial_shape).image_shape
    same_shape = tuple(map(operator.mul, spatial_shape, conv.stride))
    padding = windows.resolve_padding(api_name, options.padding, same_shape, conv.dilated_kernel_shape, conv.stride)
    cropped = (size - sum(pair) + extra for size, pair, extra in zip(full_shape, padding, output_padding, strict=True))
    image_shape = same_shape if options.padding == "SAME" else tuple(cropped)
    if any(isinstance(size, int) and size < 1 for size in image_shape):
        raise ValueError(
            f"{api_name}: padding={padding} crops the output of x, of shape {x.shape}, from spatial size {full_shape} "
            f"to {image_shape}. Use less padding: here it removes positions from the output."
        )
    conv = conv.replace(result_role="x", image_shape=image_shape, padding=padding)
    return conv.replace(padding=conv.compute_padding_to(full_shape))


def _make_unpadded_descriptor(
    options: ConvOptions, x: Array, kernel_shape: tuple[int, ...], input_channels: int, output_channels: int
) -> ConvDescriptor:
    rank = len(kernel_shape)
    return ConvDescriptor(
        api_name=options.api_name,
        implementation=options.implementation,
        result_role="y",
        batch_size=x.shape[0],
        group_count=options.groups,
        group_inputs=input_channels // options.groups,
        group_outputs=output_channels // options.groups,
        image_shape=_split_image_shape(x, options.layout)[0],
        kernel_shape=kernel_shape,
        stride=windows.broadcast_to_rank(options.api_name, "stride", options.stride, rank),
        dilation=windows.broadcast_to_rank(options.api_name, "dilation", options.dilation, rank),
        padding=((0, 0),) * rank,
        dtype=x.dtype,
        precision=resolve_conv_precision(options.precision),
        is_gradient=False,
        channels_first=options.layout == "channels_first",
        weights_first=options.layout == "channels_first",
    )


def _describe_forward_pass(
    options: ConvOptions, x: Array, kernel_shape: tuple[int, ...], output_channels: int
) -> ConvDescriptor:
    image_shape, input_channels = _split_image_shape(x, options.layout)
    conv = _make_unpadded_descriptor(options, x, kernel_shape, input_channels, output_channels)
    span = conv.dilated_kernel_shape
    padding = windows.resolve_padding(options.api_name, options.padding, image_shape, span, conv.stride)
    windows.check_window_fits(options.api_name, x, options.layout, image_shape, span, padding)
    return conv.replace(padding=padding)


def _split_image_shape(x: Array, layout: Layout) -> tuple[tuple[int, ...], int]:
    """Returns the spatial shape and the channel count of `x`."""
    return (x.shape[1:-1], x.shape[-1]) if layout == "channels_last" else (x.shape[2:], x.shape[1])


def _split_weight_shape(w: Array, layout: Layout) -> tuple[tuple[int, ...], int, int]:
    """Returns the kernel shape, one group's input channels and all output channels of `w`."""
    if layout == "channels_last":
        return w.shape[:-2], w.shape[-2], w.shape[-1]
    return w.shape[2:], w.shape[1], w.shape[0]


def _check_ranks(options: ConvOptions, x: Array, w: Array, *, is_transposed: bool) -> None:
    api_name, layout = options.api_name, options.layout
    if x.ndim != w.ndim and 3 <= w.ndim <= 5:
        hint = "Merge leading axes, or use jax.vmap."
        if x.ndim < w.ndim:
            with_channels = "x[..., None]" if layout == "channels_last" else "x[:, None]"
            hint = f"If x lacks its batch axis, pass x[None]; if it lacks its channel axis, pass {with_channels}."
        x_axes, w_axes = _format_axes(layout, w.ndim - 2, is_transposed=is_transposed)
        raise ValueError(
            f"{api_name}: x of shape {x.shape} has {x.ndim} axes, but w of shape {w.shape}, read as {w_axes}, "
            f"needs x as {x_axes}. {hint}"
        )
    windows.check_image(api_name, x, layout)
    if x.ndim != w.ndim:
        _, w_axes = _format_axes(layout, x.ndim - 2, is_transposed=is_transposed)
        raise ValueError(f"{api_name}: w has shape {w.shape}, but for x of shape {x.shape} it must be {w_axes}.")


def _check_kernel_shape(options: ConvOptions, w: Array) -> None:
    if 0 in _split_weight_shape(w, options.layout)[0]:
        raise ValueError(
            f"{options.api_name}: w of shape {w.shape} has an empty kernel. Each spatial size must be at least 1."
        )


def _check_output_padding(options: ConvOptions, conv: ConvDescriptor, output_padding: tuple[int, ...]) -> None:
    if options.padding == "SAME" and any(output_padding):
        raise ValueError(
            f'{options.api_name}: output_padding={output_padding} cannot be combined with padding="SAME", which '
            "multiplies each size by its stride. Omit it, or give the padding in numbers."
        )
    if any(extra >= max(steps) for extra, *steps in zip(output_padding, conv.stride, conv.dilation, strict=True)):
        raise ValueError(
            f"{options.api_name}: output_padding={output_padding} must be less than stride={conv.stride} or "
            f"dilation={conv.dilation} on each axis. For a larger output, use less padding."
        )


def _format_axes(layout: Layout, rank: int, *, is_transposed: bool = False) -> tuple[str, str]:
    """Returns the axis names of x and of w, for an error message."""
    spatial = windows.format_spatial_axes(rank)
    inputs, outputs = ("out", "in") if is_transposed else ("in", "out")
    if layout == "channels_last":
        return f"(batch, {spatial}, channels)", f"({spatial}, {inputs}, {outputs})"
    return f"(batch, channels, {spatial})", f"({outputs}, {inputs}, {spatial})"


def _format_channels(x: Array, layout: Layout) -> str:
    axis = "its last axis" if layout == "channels_last" else "axis 1"
    return f"x of shape {x.shape} has {_split_image_shape(x, layout)[1]} channels on {axis}"


def _suggest_channel_fix(options: ConvOptions, x: Array, w: Array) -> str:
    layout, groups, rank = options.layout, options.groups, x.ndim - 2
    (other,) = set(LAYOUTS) - {layout}
    channels, group_inputs = _split_image_shape(x, layout)[1], _split_weight_shape(w, layout)[1]
    if _split_image_shape(x, other)[1] in (groups * _split_weight_shape(w, each)[1] for each in LAYOUTS):
        x_axes, w_axes = _format_axes(other, rank)
        return f'If x is {x_axes}, pass layout="{other}" with w as {w_axes}.'
    hint = f"Transpose or resize w to {_format_axes(layout, rank)[1]}, where in is the channels of one group."
    if group_inputs and isinstance(channels, int) and channels % group_inputs == 0:
        hint += f" For a grouped conv, pass groups={channels // group_inputs}."
    return hint


def _suggest_transposed_channel_fix(layout: Layout, x: Array, w: Array) -> str:
    (other,) = set(LAYOUTS) - {layout}
    if _split_image_shape(x, other)[1] == _split_weight_shape(w, other)[2]:
        x_axes, w_axes = _format_axes(other, x.ndim - 2, is_transposed=True)
        return f'If x is {x_axes}, pass layout="{other}" with w as {w_axes}.'
    _, w_axes = _format_axes(layout, x.ndim - 2, is_transposed=True)
    return f"Transpose or resize w to {w_axes}, where out is the channels of one group: the opposite order to conv's."
