"""Reductions of a conv to a simpler one, shared by all back ends and all three passes."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlayers._core.integers import ceil_div
from jaxlayers._core.sharding import get_explicit_sharding
from jaxlayers._core.windows import dilate_shape, pad_spatial
from jaxlayers._ops.conv.descriptor import ArrayName, ConvDescriptor

LinearMap = Callable[[Array], Array]
_SPATIAL_FIELDS = ("image_shape", "kernel_shape", "stride", "dilation")


class View(NamedTuple):
    """A conv expressed as another. Linear maps convert its operands, and their transposes convert the results back."""

    original: ConvDescriptor
    conv: ConvDescriptor
    maps: Mapping[ArrayName, LinearMap]  # an array with no map is the same in both convs

    def convert_operand(self, name: ArrayName, operand: Array) -> Array:
        return self.maps[name](operand) if name in self.maps else operand

    def restore_result(self, name: ArrayName, result: Array) -> Array:
        if name not in self.maps:
            return result
        # Unlike `jax.linear_transpose`, this keeps the mesh axes over which the result is sharded or varies.
        primal = jnp.zeros_like(result, shape=self.original.get_shape(name), out_sharding=get_explicit_sharding(result))
        return jax.vjp(self.maps[name], primal)[1](result)[0]


def crop_dead_taps(conv: ConvDescriptor) -> View:
    """Crops the taps at each end of the kernel that read only padding. Their weight gradient is zero."""
    if not conv.is_static_except_batch or conv.is_empty:
        return View(conv, conv, {})
    live_taps = [conv.find_live_taps(axis) for axis in range(conv.rank)]
    kernel_shape = tuple(map(len, live_taps))
    if kernel_shape == conv.kernel_shape:
        return View(conv, conv, {})
    axes = zip(live_taps, conv.kernel_shape, conv.dilation, conv.padding, strict=True)
    padding = tuple(
        (low - taps.start * step, high - (size - taps.stop) * step) for taps, size, step, (low, high) in axes
    )
    slices = tuple(slice(taps.start, taps.stop) for taps in live_taps)
    return View(conv, conv.replace(kernel_shape=kernel_shape, padding=padding), {"w": lambda w: w[slices]})


def apply_padding(conv: ConvDescriptor) -> View:
    """Pads x explicitly, and crops the end of the image that no window reads."""
    unpadded = conv.resize_to_output(conv.output_shape)
    return View(conv, unpadded, {"x": lambda x: pad_spatial(x, conv.compute_padding_to(unpadded.image_shape))})


def expand_to_2d(conv: ConvDescriptor) -> View:
    """Expresses a 1-D conv as a 2-D conv of height 1."""
    fields = {name: (1, *getattr(conv, name)) for name in _SPATIAL_FIELDS}
    maps: dict[ArrayName, LinearMap] = {"x": lambda x: x[:, None], "y": lambda y: y[:, None], "w": lambda w: w[None]}
    return View(conv, conv.replace(padding=((0, 0), *conv.padding), **fields), maps)


def fold_depth(conv: ConvDescriptor) -> View:
    """Expresses an ungrouped 3-D conv in 2-D: output planes join the batch, and a window's planes the channels."""
    fields = {name: getattr(conv, name)[1:] for name in (*_SPATIAL_FIELDS, "padding")}
    batch_size, group_inputs = conv.batch_size * conv.output_shape[0], conv.kernel_shape[0] * conv.group_inputs
    folded = conv.replace(batch_size=batch_size, group_inputs=group_inputs, **fields)

    def stack_planes(x: Array) -> Array:
        windows = pad_spatial(x, conv.padding[:1])[:, conv.compute_window_indices(0)]
        return jnp.moveaxis(windows, 2, -2).reshape(folded.get_shape("x"))

    maps: dict[ArrayName, LinearMap] = {
        "x": stack_planes,
        "y": lambda y: y.reshape(folded.get_shape("y")),
        "w": lambda w: jnp.moveaxis(w, 0, 2).reshape(folded.get_shape("w")),
    }
    return View(conv, folded, maps)


def fold_stride(conv: ConvDescriptor) -> View:
    """Space-to-depth: each phase of the stride becomes more input channels, under a shorter, zero-padded kernel."""
    stride, rank = conv.stride, conv.rank
    # On a strided axis, the dilation becomes explicit zeros between the taps.
    explicit = tuple(dilation if step > 1 else 1 for step, dilation in zip(stride, conv.dilation, strict=True))
    kernel_shape = dilate_shape(conv.kernel_shape, explicit)
    folded = conv.replace(
        group_inputs=conv.group_inputs * math.prod(stride),
        kernel_shape=tuple(map(ceil_div, kernel_shape, stride)),
        dilation=tuple(map(operator.floordiv, conv.dilation, explicit)),
        stride=conv.unit_steps,
    ).resize_to_output(conv.output_shape)

    def fold_x(x: Array) -> Array:
        x = pad_spatial(x, conv.compute_padding_to(tuple(map(operator.mul, folded.image_shape, stride))))
        grouped = x.reshape(*x.shape[:-1], conv.group_count, conv.group_inputs)
        return split_phases(grouped, 1, stride, to_axis=rank + 2).reshape(folded.get_shape("x"))

    def fold_w(w: Array) -> Array:
        axes = zip(kernel_shape, stride, explicit, strict=True)
        config = [(0, -size % step, dilation - 1) for size, step, dilation in axes]
        w = lax.pad(w, np.zeros((), w.dtype), [*config, (0, 0, 0), (0, 0, 0)])
        return split_phases(w, 0, stride, to_axis=rank).reshape(folded.get_shape("w"))

    return View(conv, folded, {"x": fold_x, "w": fold_w})


def fold_dilation(conv: ConvDescriptor) -> View:
    """Space-to-batch: expresses a dilated conv of stride 1 as interleaved undilated convs."""
    dilation = conv.dilation
    folded = conv.replace(batch_size=conv.batch_size * math.prod(dilation), dilation=conv.unit_steps)
    folded = folded.resize_to_output(tuple(map(ceil_div, conv.output_shape, dilation)))

    def fold_x(x: Array) -> Array:
        x = pad_spatial(x, conv.compute_padding_to(tuple(map(operator.mul, folded.image_shape, dilation))))
        return split_phases(x, 1, dilation, to_axis=1).reshape(folded.get_shape("x"))

    def fold_y(y: Array) -> Array:
        y = pad_spatial(y, [(0, -size % step) for size, step in zip(conv.output_shape, dilation, strict=True)])
        return split_phases(y, 1, dilation, to_axis=1).reshape(folded.get_shape("y"))

    return View(conv, folded, {"x": fold_x, "y": fold_y})


def split_phases(array: Array, first_axis: int, phase_counts: Sequence[int], *, to_axis: int) -> Array:
    """Splits the axes from `first_axis` into (position, phase), and moves the phases to the axes from `to_axis`."""
    stop_axis = first_axis + len(phase_counts)
    split_sizes: list[int] = []
    for size, count in zip(array.shape[first_axis:stop_axis], phase_counts, strict=True):
        split_sizes += [size // count, count]
    split = array.reshape(*array.shape[:first_axis], *split_sizes, *array.shape[stop_axis:])
    phase_axes = range(first_axis + 1, first_axis + len(split_sizes), 2)
    return jnp.moveaxis(split, phase_axes, range(to_axis, to_axis + len(phase_counts)))
