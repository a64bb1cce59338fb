"""Gathers the windows of an image, all at once or one tap at a time, and accumulates them back."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlayers._core.integers import round_up, unravel
from jaxlayers._core.windows import pad_spatial
from jaxlayers._ops.conv.descriptor import ConvDescriptor
from jaxlayers._ops.conv.views import View, apply_padding, split_phases


def gather_windows(conv: ConvDescriptor, x: Array) -> Array:
    """Returns every window of `x`, with shape (batch, *output, *kernel, channels)."""
    indices = []
    for axis in range(conv.rank):
        other_axes = [other for other in range(2 * conv.rank) if other % conv.rank != axis]
        indices.append(jnp.expand_dims(conv.compute_window_indices(axis), other_axes))
    x = apply_padding(conv).convert_operand("x", x)
    return x.at[:, *indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def make_tap_reader(conv: ConvDescriptor, x: Array) -> Callable[[Array], Array]:
    """Returns a function from a tap index to the elements that it reads, with shape (batch, *output, channels)."""
    phases = _view_by_phase(conv).convert_operand("x", x)
    return lambda tap: _slice_tap(conv, phases, tap).reshape(x.shape[0], *conv.output_shape, x.shape[-1])


def accumulate_taps(conv: ConvDescriptor, compute_tap: Callable[[Array], Array], dtype: np.dtype) -> Array:
    """The transpose of `make_tap_reader`: adds `compute_tap(tap)` to the elements of x that each tap reads.

    It is a loop because a scatter is slow on CPU, and non-deterministic on GPU.
    """
    view = _view_by_phase(conv)

    def add_tap(tap: Array, phases: Array) -> Array:
        total = _slice_tap(conv, phases, tap)
        total += compute_tap(tap).reshape(total.shape)
        return lax.dynamic_update_slice(phases, total, _compute_tap_origin(conv, tap))

    zeros = view.convert_operand("x", jnp.zeros(conv.get_shape("x"), dtype))
    return view.restore_result("x", lax.fori_loop(0, conv.tap_count, add_tap, zeros))


def _view_by_phase(conv: ConvDescriptor) -> View:
    """Pads x and arranges it as (batch, *stride phase, *position, channels), so that a tap reads an unstrided slice."""
    padding = conv.compute_padding_to(tuple(map(round_up, apply_padding(conv).conv.image_shape, conv.stride)))
    return View(conv, conv, {"x": lambda x: split_phases(pad_spatial(x, padding), 1, conv.stride, to_axis=1)})


def _compute_tap_origin(conv: ConvDescriptor, tap: Array) -> list[Array | np.int32]:
    indices = unravel(jnp.int32(tap), conv.kernel_shape)
    offsets = [index * dilation for index, dilation in zip(indices, conv.dilation, strict=True)]
    strides = list(map(np.int32, conv.stride))
    return [np.int32(0), *map(lax.rem, offsets, strides), *map(lax.div, offsets, strides), np.int32(0)]


def _slice_tap(conv: ConvDescriptor, phases: Array, tap: Array) -> Array:
    sizes = (conv.batch_size, *conv.unit_steps, *conv.output_shape, conv.input_channels)
    return lax.dynamic_slice(phases, _compute_tap_origin(conv, tap), sizes, allow_negative_indices=False)
