"""Initial parameters for dense and conv layers."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxlayers._core import arguments
from jaxlayers._core.dtypes import FLOAT_DTYPES, get_accumulator_dtype
from jaxlayers._core.windows import LAYOUTS, Layout
from jaxlayers._ops.conv.layouts import weights_from_channels_last

Initializer = Callable[..., Array]


def init_dense(
    key: ArrayLike,
    in_features: int,
    out_features: int,
    *,
    bias: bool = True,
    initializer: Initializer | None = None,
    dtype: DTypeLike = jnp.float32,
) -> dict[str, Array]:
    """Initialises the parameters of `dense(x, **params)`.

    By default the weights and the bias are uniform in `±sqrt(6 / (in + out + 1))`, as in LibN3L.

    Args:
        key: A random key.
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis.
        bias: Whether to include a bias.
        initializer: A `jax.nn.initializers` function for the weights. The bias then starts at zero.
        dtype: A floating-point dtype.

    Returns:
        A dict with "w" of shape (in, out) and, with a bias, "b" of shape (out,).

    Example:
        >>> jax.tree.map(jnp.shape, jl.init_dense(jax.random.key(0), 3, 2))
        {'b': (2,), 'w': (3, 2)}
    """
    in_features = arguments.check_integer("init_dense", "in_features", in_features, minimum=1)
    out_features = arguments.check_integer("init_dense", "out_features", out_features, minimum=1)
    shape = (in_features, out_features)
    return _sample_params("init_dense", key, shape, sum(shape), bias, initializer, dtype)


def init_conv(
    key: ArrayLike,
    in_channels: int,
    out_channels: int,
    kernel_size: Sequence[int],
    *,
    groups: int = 1,
    layout: Layout = "channels_last",
    bias: bool = True,
    initializer: Initializer | None = None,
    dtype: DTypeLike = jnp.float32,
) -> dict[str, Array]:
    """Initialises the parameters of `conv(x, **params)`.

    By default the weights and the bias are uniform in `±sqrt(6 / (in + out + 1))`, where `in` and `out` are
    one group's channels times the kernel's size. Both layouts get the same values from the same key.

    Args:
        key: A random key.
        in_channels: The input's channels, over all groups.
        out_channels: The output's channels, over all groups.
        kernel_size: A tuple with the kernel's size on each of 1 to 3 spatial axes.
        groups: The number of groups, as passed to `conv`.
        layout: "channels_last" or "channels_first", as passed to `conv`.
        bias: Whether to include a bias.
        initializer: A `jax.nn.initializers` function for the weights. The bias then starts at zero.
        dtype: A floating-point dtype.

    Returns:
        A dict with "w" in the layout's shape and, with a bias, "b" of shape (out_channels,).

    Example:
        >>> jax.tree.map(jnp.shape, jl.init_conv(jax.random.key(0), 4, 8, (5, 5), groups=2))
        {'b': (8,), 'w': (5, 5, 2, 8)}
    """
    in_channels = arguments.check_integer("init_conv", "in_channels", in_channels, minimum=1)
    out_channels = arguments.check_integer("init_conv", "out_channels", out_channels, minimum=1)
    groups = arguments.check_integer("init_conv", "groups", groups, minimum=1)
    layout = arguments.check_choice("init_conv", "layout", layout, LAYOUTS)
    kernel = arguments.check_integers("init_conv", "kernel_size", kernel_size)
    if isinstance(kernel, int):
        raise TypeError(
            f"init_conv: kernel_size must be a tuple, whose length gives the number of spatial axes, "
            f"but got {kernel}. For images, pass {(kernel, kernel)}."
        )
    if not 1 <= len(kernel) <= 3:
        raise ValueError(f"init_conv: kernel_size must have 1 to 3 entries, but got {kernel}.")
    if in_channels % groups or out_channels % groups:
        raise ValueError(
            f"init_conv: groups={groups} must divide both in_channels={in_channels} and out_channels={out_channels}."
        )
    fan_sum = (in_channels + out_channels) // groups * math.prod(kernel)
    shape = (*kernel, in_channels // groups, out_channels)
    params = _sample_params("init_conv", key, shape, fan_sum, bias, initializer, dtype)
    return {**params, "w": weights_from_channels_last(params["w"], layout)}


def _sample_params(
    api_name: str,
    key: ArrayLike,
    shape: tuple[int, ...],
    fan_sum: int,
    bias: bool,
    initializer: Initializer | None,
    dtype: DTypeLike,
) -> dict[str, Array]:
    arguments.check_key(api_name, key)
    bias = arguments.check_bool(api_name, "bias", bias)
    if dtype is None or dtype not in FLOAT_DTYPES:
        raise arguments.make_type_error(api_name, "dtype", dtype, "float32, float64, bfloat16 or float16")
    weight_key, bias_key = jax.random.split(key)
    sample_dtype = get_accumulator_dtype(jnp.dtype(dtype))  # half-precision samples have few distinct values
    if initializer is None:
        bound = math.sqrt(6 / (fan_sum + 1))
        w = jax.random.uniform(weight_key, shape, sample_dtype, -bound, bound)
        b = jax.random.uniform(bias_key, shape[-1:], sample_dtype, -bound, bound)
    else:
        w = _call_initializer(api_name, initializer, weight_key, shape, sample_dtype)
        b = jnp.zeros(shape[-1:], sample_dtype)
    return {"w": w.astype(dtype), "b": b.astype(dtype)} if bias else {"w": w.astype(dtype)}


def _call_initializer(
    api_name: str, initializer: Initializer, key: Array, shape: tuple[int, ...], dtype: DTypeLike
) -> Array:
    expected = "a function of (key, shape, dtype), such as jax.nn.initializers.he_normal() with its parentheses"
    try:
        w = initializer(key, shape, dtype)
    except TypeError as error:
        raise arguments.make_type_error(api_name, "initializer", initializer, expected) from error
    if getattr(w, "shape", None) != shape:
        raise arguments.make_type_error(api_name, "initializer", initializer, expected)
    return jnp.asarray(w)
