"""The plain JAX baseline. Its functions have the names of jaxlayers' layers, so either module can run a network."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def conv(
    x: Array, w: Array, b: Array, stride: int, padding: int, groups: int, general_conv: Any = lax.conv_general_dilated
) -> Array:
    dimension_numbers = ("NHWC", "HWIO", "NHWC")
    return general_conv(x, w, (stride, stride), [(padding, padding)] * 2, None, None, dimension_numbers, groups) + b


def lrn(x: Array, size: int = 5, alpha: float = 1.0, beta: float = 0.75, k: float = 1.0, axis: int = -1) -> Array:
    window = [size if i == axis % x.ndim else 1 for i in range(x.ndim)]
    return x * (k + alpha / size * lax.reduce_window(x * x, 0.0, lax.add, window, [1] * x.ndim, "SAME")) ** -beta


def max_pool(x: Array, window: int, stride: int) -> Array:
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, window, window, 1), (1, stride, stride, 1), "VALID")


def dense(x: Array, w: Array, b: Array, activation: str = "identity") -> Array:
    return getattr(jax.nn, activation)(x @ w + b)


def dropout(key: Any, x: Array, rate: float) -> Array:
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


split, concat = jnp.split, jnp.concatenate
