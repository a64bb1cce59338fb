"""Reference layers built from lax or textbook formulas, independent of jaxlayers and named as in its API."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _broadcast_to_rank(value, rank):
    return list(value) if isinstance(value, tuple | list) else [value] * rank


def _normalize_padding(padding, rank):
    if isinstance(padding, str):
        return padding
    return [tuple(_broadcast_to_rank(pair, 2)) for pair in _broadcast_to_rank(padding, rank)]


def conv(x, w, b=None, *, stride=1, padding="VALID", dilation=1, groups=1, layout="channels_last"):
    rank, is_channels_last = x.ndim - 2, layout == "channels_last"
    axes = "DHW"[-rank:]
    image_spec, kernel_spec = (f"N{axes}C", f"{axes}IO") if is_channels_last else (f"NC{axes}", f"OI{axes}")
    stride, dilation = _broadcast_to_rank(stride, rank), _broadcast_to_rank(dilation, rank)
    padding = _normalize_padding(padding, rank)
    y = lax.conv_general_dilated(x, w, stride, padding, None, dilation, (image_spec, kernel_spec, image_spec), groups)
    return y if b is None else y + b.reshape([-1 if axis == image_spec.index("C") else 1 for axis in range(y.ndim)])


def conv_weight_grad(x, dy, w_shape, **settings):
    out_channels = w_shape[0 if settings.get("layout") == "channels_first" else -1]
    zeros = jnp.zeros(w_shape, x.dtype), jnp.zeros(out_channels, x.dtype)
    return jax.vjp(lambda w, b: conv(x, w, b, **settings), *zeros)[1](dy)


def lrn(x, size=5, alpha=1.0, beta=0.75, k=1.0, *, axis=-1, convention=None):
    channels_before = size // 2 if convention == "torch" else (size - 1) // 2
    channels_after = size // 2 if convention == "onnx" else (size - 1) // 2
    x = jnp.moveaxis(x, axis, -1)
    offsets = np.arange(x.shape[-1]) - np.arange(x.shape[-1])[:, None]
    in_window = (-channels_before <= offsets) & (offsets <= channels_after)
    in_window = in_window.reshape(*[1] * (x.ndim - 1), *offsets.shape)
    sums = jnp.where(in_window, x[..., None, :] ** 2, 0).sum(-1)
    return jnp.moveaxis(x / (k + alpha / (1 if convention == "tensorflow" else size) * sums) ** beta, -1, axis)


def _prepare_pool_input(x, window, stride, padding, dilation, ceil_mode):
    """Returns x cropped by negative padding, and the per-axis window, stride, dilation, pads and ceil_mode pads."""
    rank = x.ndim - 2
    window, stride, dilation = (_broadcast_to_rank(value, rank) for value in (window, stride or window, dilation))
    spans = [(size - 1) * axis_dilation + 1 for size, axis_dilation in zip(window, dilation, strict=True)]
    pads = lax.padtype_to_pads(x.shape[1:-1], spans, stride, padding) if isinstance(padding, str) else padding
    pads = np.array(_normalize_padding(pads, rank))
    x = x[:, *(slice(-low, size + high) for size, (low, high) in zip(x.shape[1:], np.minimum(pads, 0), strict=False))]
    pads, ceil_pads = np.maximum(pads, 0).tolist(), []
    for size, span, axis_stride, (low, high) in zip(x.shape[1:-1], spans, stride, pads, strict=True):
        last_start = low + size + high - span
        ceil_pad = -last_start % axis_stride
        ceil_pads.append(ceil_pad if ceil_mode and last_start + ceil_pad < low + size else 0)
    return x, window, stride, dilation, pads, ceil_pads


def _add_layout_argument(pool):
    def pool_in_layout(x, *args, layout="channels_last", **settings):
        channel_axis = -1 if layout == "channels_last" else 1
        return jnp.moveaxis(pool(jnp.moveaxis(x, channel_axis, -1), *args, **settings), -1, channel_axis)

    return pool_in_layout


@_add_layout_argument
def max_pool(x, window, *, stride=None, padding="VALID", dilation=1, ceil_mode=False):
    x, window, stride, dilation, pads, ceil_pads = _prepare_pool_input(x, window, stride, padding, dilation, ceil_mode)
    pads = [(0, 0), *((low, high + ceil_pad) for (low, high), ceil_pad in zip(pads, ceil_pads, strict=True)), (0, 0)]
    if max(dilation) == 1:
        return lax.reduce_window(x, np.array(-np.inf, x.dtype), lax.max, (1, *window, 1), (1, *stride, 1), pads)
    # lax has no gradient for a dilated window. Like lax, argmax selects the first of tied elements.
    x = jnp.pad(x, pads, constant_values=-np.inf)
    for axis, (size, axis_stride, axis_dilation) in enumerate(zip(window, stride, dilation, strict=True), 1):
        starts = np.arange(0, x.shape[axis] - (size - 1) * axis_dilation, axis_stride)
        x = jnp.moveaxis(jnp.take(x, starts[:, None] + axis_dilation * np.arange(size), axis), axis + 1, -1)
    x = x.reshape(*x.shape[: len(pads)], -1)
    return jnp.take_along_axis(x, x.argmax(-1, keepdims=True), -1)[..., 0]


@_add_layout_argument
def avg_pool(x, window, *, stride=None, padding="VALID", ceil_mode=False, count_include_pad=True):
    x, window, stride, _, pads, ceil_pads = _prepare_pool_input(x, window, stride, padding, 1, ceil_mode)
    for axis, (size, axis_stride, (low, high), ceil_pad) in enumerate(
        zip(window, stride, pads, ceil_pads, strict=True), 1
    ):
        length = x.shape[axis]
        starts = np.arange(-low, length + high + ceil_pad - size + 1, axis_stride)
        positions = np.arange(-low, length + high)
        in_window = (starts[:, None] <= positions) & (positions < starts[:, None] + size)
        in_image = in_window[:, low : low + length]
        weights = in_image / np.maximum((in_window if count_include_pad else in_image).sum(1, keepdims=True), 1)
        x = jnp.moveaxis(jnp.tensordot(weights.astype(x.dtype), x, (1, axis)), 0, axis)
    return x


ACTIVATIONS = {
    "identity": lambda z: z,
    "tanh": jnp.tanh,
    "sigmoid": lambda z: 1 / (1 + jnp.exp(-z)),
    "exp": jnp.exp,
    "relu": lambda z: jnp.where(z > 0, z, 0),
}


def dense(x, w, b=None, *, activation="identity"):
    z = jnp.einsum("...i,io->...o", x, w)
    return ACTIVATIONS[activation](z if b is None else z + jnp.broadcast_to(b, z.shape))


def dropout(key, x, rate):
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def split(x, parts, *, axis):
    return tuple(jnp.split(x, parts if isinstance(parts, int) else np.cumsum(parts[:-1]), axis))


def concat(parts, *, axis):
    return jnp.concatenate(parts, axis)


conv_general_dilated = lax.conv_general_dilated
