"""The conv layers that the benchmarks time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

import jaxlayers as jl


class ConvLayer(NamedTuple):
    batch_size: int
    input_spatial: tuple[int, ...]
    in_channels: int
    out_channels: int
    kernel_size: int
    padding: int = 0
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    layout: str = "channels_last"
    transposed: bool = False  # if True, stride and padding are defined as in PyTorch's ConvTranspose

    @property
    def conv_kwargs(self) -> dict[str, Any]:
        """The keyword arguments for `jaxlayers.conv`."""
        return {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups", "layout")}

    @property
    def dilated_kernel_size(self) -> int:
        return (self.kernel_size - 1) * self.dilation + 1

    @property
    def output_spatial(self) -> tuple[int, ...]:
        extent = self.dilated_kernel_size
        if self.transposed:
            return tuple((size - 1) * self.stride + extent - 2 * self.padding for size in self.input_spatial)
        return tuple((size + 2 * self.padding - extent) // self.stride + 1 for size in self.input_spatial)

    @property
    def weight_count(self) -> int:
        return self.kernel_size ** len(self.input_spatial) * self.in_channels // self.groups * self.out_channels

    @property
    def gflop_per_pass(self) -> float:
        position_count = math.prod(self.input_spatial if self.transposed else self.output_spatial)
        return 2e-9 * self.batch_size * position_count * self.weight_count

    @property
    def workspace_bound_mb(self) -> float:
        """The workspace bound, which is 64 MB plus twice the size of the float32 weights."""
        return 64 + 2 * 4e-6 * self.weight_count

    @property
    def operand_shapes(self) -> list[tuple[int, ...]]:
        """The shapes of dy, x, w and b."""
        n, ic, oc, ic_per_group = self.batch_size, self.in_channels, self.out_channels, self.in_channels // self.groups
        x_spatial, y_spatial = self.input_spatial, self.output_spatial
        kernel_shape = (self.kernel_size,) * len(x_spatial)
        if self.layout == "channels_last":
            return [(n, *y_spatial, oc), (n, *x_spatial, ic), (*kernel_shape, ic_per_group, oc), (oc,)]
        return [(n, oc, *y_spatial), (n, ic, *x_spatial), (oc, ic_per_group, *kernel_shape), (oc,)]

    def apply_general_conv(self, conv: Callable[..., Array], x: Array, w: Array, b: Array) -> Array:
        """Applies the layer with `conv`, which has the signature of `lax.conv_general_dilated`."""
        rank, is_channels_last = len(self.input_spatial), self.layout == "channels_last"
        axes = "DHW"[-rank:]
        x_spec, w_spec = (f"N{axes}C", f"{axes}IO") if is_channels_last else (f"NC{axes}", f"OI{axes}")
        stride, lhs_dilation = (1, self.stride) if self.transposed else (self.stride, 1)
        padding = self.dilated_kernel_size - 1 - self.padding if self.transposed else self.padding
        window_args = ([value] * rank for value in (stride, (padding, padding), lhs_dilation, self.dilation))
        y = conv(x, w, *window_args, (x_spec, w_spec, x_spec), self.groups)
        return y + (b if is_channels_last else b.reshape(-1, *[1] * rank))

    def apply_jaxlayers(self, x: Array, w: Array, b: Array) -> Array:
        if self.transposed:
            return self.apply_general_conv(jl.conv_general_dilated, x, w, b)
        return jl.conv(x, w, b, **self.conv_kwargs)


LAYERS = {
    "mnist1": ConvLayer(128, (28, 28), 1, 8, 5, 2),
    "mnist2": ConvLayer(128, (14, 14), 8, 16, 5, 2),
    "cifar1": ConvLayer(128, (32, 32), 3, 64, 5, 2),
    "cifar2": ConvLayer(64, (16, 16), 64, 64, 5, 2),
    "go": ConvLayer(32, (19, 19), 128, 128, 3, 1),
    "alex1": ConvLayer(16, (227, 227), 3, 96, 11, stride=4),
    "alex2": ConvLayer(16, (27, 27), 96, 256, 5, 2, groups=2),
    "alex3": ConvLayer(16, (13, 13), 256, 384, 3, 1),
    "res56": ConvLayer(16, (56, 56), 64, 64, 3, 1),
    "res14": ConvLayer(32, (14, 14), 256, 256, 3, 1),
    "pointwise": ConvLayer(16, (28, 28), 256, 128, 1),
    "depthwise": ConvLayer(16, (56, 56), 128, 128, 3, 1, groups=128),
    "wide9": ConvLayer(16, (32, 32), 128, 128, 9),
    "audio": ConvLayer(16, (2048,), 64, 64, 7, 3),
    "wavenet": ConvLayer(8, (1024,), 128, 128, 3, 8, dilation=8, layout="channels_first"),
    "volume": ConvLayer(2, (16, 24, 24), 32, 32, 3, 1),
    "atrous": ConvLayer(8, (33, 33), 128, 128, 3, 4, dilation=4),
    "downsample": ConvLayer(16, (56, 56), 64, 128, 3, 1, stride=2),
    "stem": ConvLayer(8, (224, 224), 3, 64, 7, 3, stride=2),
    "resnext": ConvLayer(8, (28, 28), 256, 256, 3, 1, groups=32),
    "mobile": ConvLayer(16, (28, 28), 192, 192, 3, 1, stride=2, groups=192),
    "odd": ConvLayer(13, (23, 37), 29, 53, 3, 1),
    "single": ConvLayer(1, (128, 128), 64, 64, 3, 1),
    "many": ConvLayer(512, (8, 8), 32, 32, 3, 1),
    "res28_first": ConvLayer(16, (28, 28), 128, 128, 3, 1, layout="channels_first"),
    "lenet_first": ConvLayer(64, (12, 12), 20, 50, 5, layout="channels_first"),
    "filter65": ConvLayer(1, (48000,), 1, 1, 65, 32),
    "filter513": ConvLayer(1, (48000,), 1, 1, 513, 256),
    "filter4097": ConvLayer(1, (48000,), 1, 1, 4097, 2048),
    "depthwise31": ConvLayer(4, (32, 32), 128, 128, 31, 15, groups=128),
    "depthwise_first": ConvLayer(8, (56, 56), 128, 128, 3, 1, groups=128, layout="channels_first"),
    "groups_of4": ConvLayer(2, (56, 56), 128, 128, 3, 1, groups=32),
    "groups_of16": ConvLayer(8, (14, 14), 512, 512, 3, 1, groups=32),
    "wav2vec2": ConvLayer(1, (249,), 768, 768, 128, 64, groups=16, layout="channels_first"),
    "one_stem": ConvLayer(1, (224, 224), 3, 64, 7, 3, stride=2, layout="channels_first"),
    "one_res56": ConvLayer(1, (56, 56), 64, 64, 3, 1, layout="channels_first"),
    "one_res14": ConvLayer(1, (14, 14), 256, 256, 3, 1),
    "one_res7": ConvLayer(1, (7, 7), 512, 512, 3, 1, layout="channels_first"),
    "one_pointwise": ConvLayer(1, (14, 14), 96, 576, 1),
    "one_depthwise": ConvLayer(1, (56, 56), 144, 144, 3, 1, groups=144),
}

TRANSPOSED_LAYERS = {
    "dcgan": ConvLayer(16, (8, 8), 256, 128, 4, 1, stride=2, transposed=True),
    "to_rgb": ConvLayer(16, (32, 32), 64, 3, 4, 1, stride=2, transposed=True),
    "unet": ConvLayer(4, (32, 32), 128, 64, 2, stride=2, transposed=True),
    "decoder": ConvLayer(16, (14, 14), 64, 32, 3, 1, stride=2, transposed=True),
    "vocoder": ConvLayer(4, (128,), 128, 64, 16, 4, stride=8, transposed=True),
    "voxels": ConvLayer(2, (8, 8, 8), 32, 16, 4, 1, stride=2, transposed=True),
}
