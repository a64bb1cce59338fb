"""The PyTorch port of a conv layer's passes."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jax import Array

from benchmarks.harness import timing
from benchmarks.harness.conv_layers import ConvLayer
from benchmarks.harness.conv_passes import PASS_OUTPUTS
from benchmarks.harness.torch_formats import MEMORY_FORMATS, copy_to_tensor


def convert_to_torch_layout(layer: ConvLayer, name: str, array: Array) -> np.ndarray:
    """Returns `array` in PyTorch's axis order. `name` is "x", "w", "y" or "b", prefixed with "d" for a gradient."""
    values, operand = np.asarray(array), name.removeprefix("d")
    if operand == "b":
        return values
    if layer.layout == "channels_last":
        values = np.moveaxis(values, (-1, -2), (0, 1)) if operand == "w" else np.moveaxis(values, -1, 1)
    if operand == "w" and layer.transposed:
        grouped = values.reshape(layer.groups, -1, *values.shape[1:]).swapaxes(1, 2)
        values = np.flip(grouped.reshape(layer.in_channels, -1, *values.shape[2:]), tuple(range(2, values.ndim)))
    # PyTorch runs a 1-D conv as a 2-D conv of height 1, and has no channels-last format for 1-D tensors.
    return values[:, :, None] if len(layer.input_spatial) == 1 else values


def _build_aten_args(layer: ConvLayer) -> list[Any]:
    def expand_to_axes(value: int, unit_height_value: int) -> list[int]:
        return [unit_height_value, value] if len(layer.input_spatial) == 1 else [value] * len(layer.input_spatial)

    stride, dilation = expand_to_axes(layer.stride, 1), expand_to_axes(layer.dilation, 1)
    padding, output_padding = expand_to_axes(layer.padding, 0), expand_to_axes(0, 0)
    return [stride, padding, dilation, layer.transposed, output_padding, layer.groups]


def make_candidates(layer: ConvLayer, pass_name: str, arrays: Sequence[Array]) -> timing.Candidates:
    """Returns one candidate per memory format. Each calls the ATen operators directly, without autograd overhead."""
    aten_args, output_names = _build_aten_args(layer), PASS_OUTPUTS[pass_name]
    gradient_names = ("dx", "dw", "db")
    output_mask = [name in output_names for name in gradient_names]

    def run_pass(dy: Any, x: Any, w: Any, b: Any) -> dict[str, Any]:
        results = {}
        if "y" in output_names:
            results["y"] = torch.ops.aten.convolution(x, w, b, *aten_args)
        if any(output_mask):
            grads = torch.ops.aten.convolution_backward(dy, x, w, [layer.out_channels], *aten_args, output_mask)
            results.update(zip(gradient_names, grads, strict=True))
        return {name: results[name] for name in output_names}

    operands = [
        convert_to_torch_layout(layer, name, array) for name, array in zip(("dy", "x", "w", "b"), arrays, strict=True)
    ]
    return {
        f"PyTorch: {name}": functools.partial(run_pass, *(copy_to_tensor(operand, name) for operand in operands))
        for name in MEMORY_FORMATS
    }
