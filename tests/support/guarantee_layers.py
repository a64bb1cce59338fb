"""Conv layers just large enough for the fast paths of "auto", and their three passes through the public API.

The guarantee tests lay out every array as (vmap, group, row, *spatial, channel). The rows of x and dy are examples, and
those of w are input channels. An array that `vmap` does not map has size 1 on the first axis.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import numpy as np
from hypothesis import assume
from hypothesis import strategies as st
from jax import lax

import jaxlayers as jl
from support.cpu_configs import CPU_CONFIGS, override_cpu_config

IMPLEMENTATIONS = ["auto", "cpu", "cpu_winograd"]  # those that must differ from direct convolution only by rounding

MIN_MULTIPLY_ADDS = 1_200_000  # ten times the size from which "auto" selects the generated kernels
MIN_OUTPUT_PIXELS = 128  # enough to amortise the Winograd weight transform
MAX_ELEMENTS = 600_000  # per array; enough for a 3x3 depthwise conv of stride 2

# Each kind of layer has its own code path. Values are choices of groups, and of input and output channels per group.
CHANNEL_CHOICES = {
    "wide": ([1, 1, 2], [32, 16, 33, 48, 64], [32, 16, 35, 48, 64]),
    "depthwise": ([32, 8, 19, 64], [1], [1, 1, 2]),
    "narrow groups": ([8, 2, 3, 17], [4, 2, 3, 8, 16], [4, 2, 6, 8, 16]),
    "few outputs": ([1], [16, 1, 3, 33, 64], [1, 2, 3, 4]),
    "few inputs": ([1], [3, 1, 2, 4], [32, 6, 16, 33]),
}
KERNEL_SIZES = {1: [3, 1, 2, 4, 5, 9, 16, 33], 2: [3, 3, 1, 2, 4, 5, 7], 3: [3, 1, 2]}  # by rank

# The arguments that a `vmap` of all three passes maps. With "single examples", the gradient is outside the `vmap`.
MAPPED_ARGUMENTS = {
    None: (),
    "single examples": (),
    "per-example gradients": ("x", "dy"),
    "ensemble": ("x", "w", "b", "dy"),
    "ensemble on one batch": ("w", "b", "dy"),
}


class Inputs(NamedTuple):
    x: np.ndarray
    w: np.ndarray
    b: np.ndarray  # zeros for a layer with no bias
    dy: np.ndarray


class Results(NamedTuple):
    y: np.ndarray
    dx: np.ndarray
    dw: np.ndarray


class Axis(NamedTuple):
    image: int
    kernel: int
    padding: tuple[int, int]
    stride: int = 1
    dilation: int = 1
    lhs_dilation: int = 1

    @property
    def output_size(self):
        padded = (self.image - 1) * self.lhs_dilation + 1 + sum(self.padding)
        return max(0, (padded - (self.kernel - 1) * self.dilation - 1) // self.stride + 1)

    def get_read_indices(self, tap):
        """Returns the output indices at which `tap` reads an input pixel, and the indices of those pixels."""
        outputs = np.arange(self.output_size)
        pixels, remainders = np.divmod(outputs * self.stride + tap * self.dilation - self.padding[0], self.lhs_dilation)
        is_input = (remainders == 0) & (pixels >= 0) & (pixels < self.image)
        return outputs[is_input], pixels[is_input]


@dataclasses.dataclass(frozen=True)
class Layer:
    axes: tuple[Axis, ...]
    batch: int
    in_channels: int  # per group, as is out_channels
    out_channels: int
    groups: int = 1
    bias: bool = False
    layout: str = "channels_last"
    vmap_mode: str | None = None
    vmap_size: int = 1
    implementation: str = "auto"
    cpu_config: tuple[int, int] | None = None  # the (lanes, threads) for which its kernels are generated

    @property
    def is_transposed(self):
        return any(axis.lhs_dilation > 1 for axis in self.axes)

    def get_per_axis(self, name):
        return tuple(getattr(axis, name) for axis in self.axes)

    def get_shape(self, name):
        vmap_size = self.vmap_size if name in MAPPED_ARGUMENTS[self.vmap_mode] else 1
        trailing_shapes = {
            "x": (self.batch, *self.get_per_axis("image"), self.in_channels),
            "w": (self.in_channels, *self.get_per_axis("kernel"), self.out_channels),
            "b": (1, *[1] * len(self.axes), self.out_channels),
            "dy": (self.batch, *self.get_per_axis("output_size"), self.out_channels),
        }
        return vmap_size, self.groups, *trailing_shapes[name]

    @property
    def multiply_add_count(self):
        """The number of multiply-adds in one pass, excluding those on padding and inserted zeros."""
        read_counts = [sum(len(axis.get_read_indices(tap)[0]) for tap in range(axis.kernel)) for axis in self.axes]
        return math.prod([self.vmap_size, self.groups, self.batch, self.in_channels, self.out_channels, *read_counts])


def make_same_layer(image, kernel_size, **fields):
    """Returns a layer with "SAME" padding and `kernel_size` taps along each axis of `image`."""
    padding = ((kernel_size - 1) // 2, kernel_size // 2)
    return Layer(tuple(Axis(size, kernel_size, padding) for size in image), **fields)


@st.composite
def _axes(draw, rank, transposed):
    kernel = draw(st.sampled_from(KERNEL_SIZES[rank]))
    dilation = draw(st.sampled_from([1, 1, 1, 1, 2, 3]))
    stride = draw(st.sampled_from([1] * 7 + [2] if transposed else [1, 1, 1, 1, 2, 2, 3]))
    lhs_dilation = draw(st.sampled_from([2, 2, 1, 3])) if transposed else 1
    total_padding = (kernel - 1) * dilation
    same = (total_padding // 2, total_padding - total_padding // 2)
    valid, causal, full = (0, 0), (total_padding, 0), (total_padding, total_padding)
    padding = draw(st.sampled_from([same, same, valid, causal, full, (-1, 2), (total_padding + 2, -1)]))
    axis = Axis(draw(st.sampled_from([8, 1, 2, 3, 5, 6, 7])), kernel, padding, stride, dilation, lhs_dilation)
    while axis.output_size == 0 or axis.image + min(padding) < 1:
        axis = axis._replace(image=axis.image + 1)
    return axis


def _grow_layer(layer, by_batch):
    """Grows the batch or the image of `layer` until it is large enough for a fast path."""

    def grow_size(size):
        return size + 1 + size // 16

    while (
        layer.multiply_add_count < MIN_MULTIPLY_ADDS
        or layer.batch * math.prod(layer.get_per_axis("output_size")) < MIN_OUTPUT_PIXELS
    ):
        assume(layer.multiply_add_count > 0)
        if by_batch:
            layer = dataclasses.replace(layer, batch=grow_size(layer.batch))
        else:
            axes = tuple(axis._replace(image=grow_size(axis.image)) for axis in layer.axes)
            layer = dataclasses.replace(layer, axes=axes)
    return layer


@st.composite
def layers(draw, kind):
    """Draws a layer. `kind` is a key of CHANNEL_CHOICES, or "transposed", which uses `conv_general_dilated`."""
    transposed = kind == "transposed"
    channels = CHANNEL_CHOICES[draw(st.sampled_from(["wide", *CHANNEL_CHOICES])) if transposed else kind]
    groups, in_channels, out_channels = (draw(st.sampled_from(choices)) for choices in channels)
    rank = draw(st.sampled_from([2, 2, 1, 3]))
    axes = [draw(_axes(rank, transposed))] * rank
    if draw(st.booleans()):  # half of the layers are square, as most real ones are
        axes[1:] = [draw(_axes(rank, transposed)) for _ in axes[1:]]
    vmap_mode = draw(st.sampled_from([None, None, *MAPPED_ARGUMENTS]))
    layer = Layer(
        axes=tuple(axes),
        batch=draw(st.sampled_from([2, 1, 3, 5])),
        in_channels=in_channels,
        out_channels=out_channels,
        groups=groups,
        bias=not transposed and draw(st.booleans()),
        layout=draw(st.sampled_from(["channels_last", "channels_first"])),
        vmap_mode=vmap_mode,
        vmap_size=draw(st.integers(2, 3)) if MAPPED_ARGUMENTS[vmap_mode] else 1,
        implementation="auto" if transposed else draw(st.sampled_from(IMPLEMENTATIONS)),
        cpu_config=draw(st.sampled_from(CPU_CONFIGS)),
    )
    assume(layer.is_transposed == transposed)
    layer = _grow_layer(layer, by_batch=draw(st.sampled_from([False, False, True])))
    assume(max(math.prod(layer.get_shape(name)) for name in Inputs._fields) <= MAX_ELEMENTS)
    return layer


def _apply_conv(layer, library, x, w, b):
    stride, padding, lhs_dilation, dilation = map(layer.get_per_axis, ["stride", "padding", "lhs_dilation", "dilation"])
    if library is jl and not layer.is_transposed:
        settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": layer.groups}
        bias = b if layer.bias else None
        return jl.conv(x, w, bias, **settings, layout=layer.layout, implementation=layer.implementation)
    spatial = "DHW"[-len(layer.axes) :]
    is_channels_last = layer.layout == "channels_last"
    image_spec, kernel_spec = (f"N{spatial}C", f"{spatial}IO") if is_channels_last else (f"NC{spatial}", f"OI{spatial}")
    y = library.conv_general_dilated(
        x, w, stride, padding, lhs_dilation, dilation, (image_spec, kernel_spec, image_spec), layer.groups
    )
    return y + lax.broadcast_in_dim(b, y.shape, [image_spec.index("C")]) if layer.bias else y


@functools.lru_cache(maxsize=2)  # one layer, for jaxlayers and for lax
def jit_passes(layer, library=jl):
    """Returns the jitted function from (x, w, b, dy) to (y, dx, dw), in the layout of `layer`."""

    def run_forward(x, w, b):
        if layer.vmap_mode == "single examples":
            return jax.vmap(lambda example: _apply_conv(layer, library, example[None], w, b)[0])(x)
        return _apply_conv(layer, library, x, w, b)

    def run_passes(x, w, b, dy):
        y, backward = jax.vjp(run_forward, x, w, b)
        dx, dw, _ = backward(dy)
        return y, dx, dw

    in_axes = [0 if name in MAPPED_ARGUMENTS[layer.vmap_mode] else None for name in Inputs._fields]
    return jax.jit(jax.vmap(run_passes, in_axes) if MAPPED_ARGUMENTS[layer.vmap_mode] else run_passes)


def _get_api_order(layer, name):
    """Returns the permutation to the API's axis order, and the index of the group axis, which merges with the next."""
    vmap_axis, group, row, *spatial, channel = range(len(layer.axes) + 4)
    if layer.layout == "channels_last":
        order = (
            [vmap_axis, *spatial, row, group, channel] if name == "w" else [vmap_axis, row, *spatial, group, channel]
        )
    else:
        order = (
            [vmap_axis, group, channel, row, *spatial] if name == "w" else [vmap_axis, row, group, channel, *spatial]
        )
    return order, order.index(group)


def convert_to_api_layout(layer, inputs):
    """Converts `inputs` to the layout that the function from `jit_passes` takes."""
    converted = []
    for name, array in inputs._asdict().items():
        if name == "b":
            array = array.reshape(len(array), -1)
        else:
            order, group = _get_api_order(layer, name)
            array = array.transpose(order)
            array = array.reshape(*array.shape[:group], -1, *array.shape[group + 2 :])
        converted.append(array if name in MAPPED_ARGUMENTS[layer.vmap_mode] else array[0])
    return converted


def run_layer(layer, inputs, library=jl):
    with override_cpu_config(layer.cpu_config):
        api_results = jit_passes(layer, library)(*convert_to_api_layout(layer, inputs))
    results = []
    for name, array in zip(["dy", "x", "w"], api_results, strict=True):
        order, _ = _get_api_order(layer, name)
        shape = np.array([layer.vmap_size, *layer.get_shape(name)[1:]])
        results.append(np.ascontiguousarray(np.asarray(array).reshape(shape[order]).transpose(np.argsort(order))))
    return Results(*results)
