"""`max_pool` and `avg_pool`."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import max_dim, min_dim
from jax.typing import ArrayLike

from jaxlayers._core import arguments, windows
from jaxlayers._core.arguments import IntOrTuple
from jaxlayers._core.custom_vjp import is_custom_vjp_enabled
from jaxlayers._core.dtypes import promote_to_float
from jaxlayers._core.integers import ceil_div
from jaxlayers._core.windows import LAYOUTS, CheckedPadding, Layout, Padding, PaddingPairs
from jaxlayers._ops.pool.descriptor import PoolDescriptor
from jaxlayers._ops.pool.primitive import POOL, PoolImplementation

Sizes = int | Sequence[int]


def max_pool(
    x: ArrayLike,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = "VALID",
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    layout: Layout = "channels_last",
    implementation: PoolImplementation = "auto",
) -> Array:
    """Applies max pooling: `y[n, o, c] = max over k of x[n, o * stride + k * dilation - low, c]`.

    Padding counts as -inf, and NaN propagates. On a tie the gradient goes to the first maximum, as in
    `lax.reduce_window`. For forward mode, use `jaxlayers.reference.max_pool`.

    Args:
        x: Images with a batch axis and 1 to 3 spatial axes.
        window: The window size, as one int or one per spatial axis.
        stride: The window stride, in the same form. Defaults to `window`.
        padding: "VALID", "SAME", an int, or an int or (low, high) pair per spatial axis.
        dilation: The window dilation, as one int or one per spatial axis.
        ceil_mode: Whether to keep a last window that extends past the padding, as in PyTorch and Caffe.
            It must start inside the image or its low padding.
        layout: "channels_last" or "channels_first".
        implementation: "auto", "xla" or "cpu".

    Returns:
        The pooled images, in the layout and dtype of `x`.

    Example:
        >>> jl.max_pool(jnp.array([1.0, 3.0, 4.0, 2.0]).reshape(1, 4, 1), 2).ravel()
        Array([3., 4.], dtype=float32)
    """
    arguments.check_arrays("max_pool", x=x)
    settings = _check_settings("max_pool", window, stride, padding, dilation, ceil_mode, layout, implementation)
    return _apply_pool(x, settings, None, is_custom_vjp_enabled())


def avg_pool(
    x: ArrayLike,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = "VALID",
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    layout: Layout = "channels_last",
    implementation: PoolImplementation = "auto",
) -> Array:
    """Applies average pooling: `y[n, o, c] = sum over k of x[n, o * stride + k - low, c] / count`.

    For forward mode, use `jaxlayers.reference.avg_pool`.

    Args:
        x: Images with a batch axis and 1 to 3 spatial axes.
        window: The window size, as one int or one per spatial axis.
        stride: The window stride, in the same form. Defaults to `window`.
        padding: "VALID", "SAME", an int, or an int or (low, high) pair per spatial axis.
        ceil_mode: As in `max_pool`. `count` excludes positions past the padding.
        count_include_pad: Whether `count` includes padding (PyTorch, Flax) or not (Keras). A count of 0 gives 0.
        layout: "channels_last" or "channels_first".
        implementation: "auto", "xla" or "cpu".

    Returns:
        The pooled images, in the layout of `x` and its floating-point dtype.

    Example:
        >>> jl.avg_pool(jnp.array([1.0, 3.0, 4.0]).reshape(1, 3, 1), 2, ceil_mode=True).ravel()
        Array([2., 4.], dtype=float32)
    """
    arguments.check_arrays("avg_pool", x=x)
    settings = _check_settings("avg_pool", window, stride, padding, 1, ceil_mode, layout, implementation)
    count_include_pad = arguments.check_bool("avg_pool", "count_include_pad", count_include_pad)
    return _apply_pool(x, settings, count_include_pad, is_custom_vjp_enabled())


class _Settings(NamedTuple):
    api_name: str
    window: IntOrTuple
    stride: IntOrTuple
    padding: CheckedPadding
    dilation: IntOrTuple
    ceil_mode: bool
    layout: Layout
    implementation: str


def _check_settings(
    api_name: str,
    window: Sizes,
    stride: Sizes | None,
    padding: Padding,
    dilation: Sizes,
    ceil_mode: bool,
    layout: Layout,
    implementation: str,
) -> _Settings:
    return _Settings(
        api_name,
        arguments.check_integers(api_name, "window", window),
        arguments.check_integers(api_name, "stride", window if stride is None else stride),
        windows.check_padding(api_name, padding),
        arguments.check_integers(api_name, "dilation", dilation),
        arguments.check_bool(api_name, "ceil_mode", ceil_mode),
        arguments.check_choice(api_name, "layout", layout, LAYOUTS),
        arguments.check_choice(api_name, "implementation", implementation, POOL.registry.names),
    )


@jax.jit(static_argnums=(1, 2, 3))
def _apply_pool(x: Array, settings: _Settings, count_include_pad: bool | None, use_custom_vjp: bool) -> Array:
    """Applies max pooling if `count_include_pad` is None, and average pooling otherwise."""
    api_name, layout, is_max = settings.api_name, settings.layout, count_include_pad is None
    if not (is_max and jnp.issubdtype(x.dtype, jnp.integer)):
        (x,) = promote_to_float(api_name, x=x)
    windows.check_image(api_name, x, layout)
    images = windows.to_channels_last(x, layout)
    image = images.shape[1:-1]
    window, stride, dilation = (
        windows.broadcast_to_rank(api_name, name, getattr(settings, name), len(image))
        for name in ("window", "stride", "dilation")
    )
    span = windows.dilate_shape(window, dilation)
    padding = windows.resolve_padding(api_name, settings.padding, image, span, stride)
    extra = tuple(map(_compute_ceil_padding, image, span, stride, padding)) if settings.ceil_mode else (0,) * len(image)
    windows.check_window_fits(api_name, x, layout, image, span, _add_high_padding(padding, extra))
    # Apply negative padding first, so that a ceil_mode window cannot read cropped elements.
    images = windows.pad_spatial(images, [(min_dim(low, 0), min_dim(high, 0)) for low, high in padding])
    image, padding = images.shape[1:-1], tuple((max_dim(low, 0), max_dim(high, 0)) for low, high in padding)
    axes = zip(image, padding, strict=True)
    divisor_bounds = tuple((-low, size + high) if count_include_pad else (0, size) for size, (low, high) in axes)
    pool = PoolDescriptor(
        api_name=api_name,
        implementation=settings.implementation,
        reduction="max" if is_max else "sum",
        divisor_bounds=None if is_max else divisor_bounds,
        batch=images.shape[:1],
        image=image,
        channels=images.shape[-1],
        window=window,
        stride=stride,
        dilation=dilation,
        padding=_add_high_padding(padding, extra),
        dtype=x.dtype,
        channels_first=layout == "channels_first",
    )
    return windows.from_channels_last(POOL.apply(pool, images, use_custom_vjp=use_custom_vjp), layout)


def _compute_ceil_padding(size: int, span: int, stride: int, padding: tuple[int, int]) -> int:
    """Returns the high padding that `ceil_mode` needs on one axis, in addition to `padding`."""
    padded_size = size + sum(padding)
    max_window_count = ceil_div(size + padding[0] + min_dim(padding[1], 0), stride)
    last_window = max_dim(min_dim(ceil_div(padded_size - span, stride), max_window_count - 1), -1)
    return max_dim(last_window * stride + span - padded_size, 0)


def _add_high_padding(padding: PaddingPairs, amounts: Sequence[int]) -> PaddingPairs:
    return tuple((low, high + amount) for (low, high), amount in zip(padding, amounts, strict=True))
