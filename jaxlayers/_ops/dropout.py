"""Dropout."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxlayers._core import arguments
from jaxlayers._core.custom_vjp import call_with_vjp, is_custom_vjp_enabled
from jaxlayers._core.dtypes import cast_to_accumulator, promote_to_float
from jaxlayers._core.sharding import get_explicit_sharding


def dropout(key: ArrayLike | None, x: ArrayLike, rate: float, *, training: bool = True, inverted: bool = True) -> Array:
    """Sets each element to zero with probability `rate`.

    With `keep` drawn from Bernoulli(1 - rate), the result is:

        inverted    training                 inference
        True        x * keep / (1 - rate)    x
        False       x * keep                 x * (1 - rate)

    For forward mode, use `jaxlayers.reference.dropout`.

    Args:
        key: A random key. It may be None outside training.
        x: An array of any shape.
        rate: A Python number from 0 to 1. A rate of 1 gives zeros in training.
        training: Whether to drop elements.
        inverted: Whether to scale in training, as most libraries do, or at inference, as CSLM does.

    Returns:
        An array with the shape of `x`.

    Example:
        >>> jl.dropout(None, jnp.ones(2), 0.25, training=False, inverted=False)
        Array([0.75, 0.75], dtype=float32)

    Reference:
        Srivastava et al., "Dropout: A Simple Way to Prevent Neural Networks from Overfitting", 2014.
    """
    training = arguments.check_bool("dropout", "training", training)
    inverted = arguments.check_bool("dropout", "inverted", inverted)
    if key is None and training:
        raise TypeError(
            "dropout: key is None, but training needs a random key such as jax.random.key(0). "
            "For inference, pass training=False."
        )
    if key is not None and not isinstance(key, jax.Array):
        arguments.check_key("dropout", key)
    arguments.check_arrays("dropout", x=x)
    rate = arguments.check_real("dropout", "rate", rate)
    if not 0 <= rate <= 1:
        raise ValueError(f"dropout: rate is the fraction to drop, from 0 to 1, but got {rate}.")
    return _apply_dropout(key, x, rate, training, inverted, is_custom_vjp_enabled())


@jax.jit(static_argnums=(2, 3, 4, 5))
def _apply_dropout(key: Array, x: Array, rate: float, training: bool, inverted: bool, use_custom_vjp: bool) -> Array:
    if key is not None:
        arguments.check_key("dropout", key)
    (x,) = promote_to_float("dropout", x=x)
    keep, scale = None, 1.0
    if training and rate > 0:
        with jax.named_scope("dropout"):
            keep = jax.random.bernoulli(key, 1 - rate, x.shape, out_sharding=get_explicit_sharding(x))
    if training and inverted and rate < 1:
        scale = 1 / (1 - rate)
    elif not training and not inverted:
        scale = 1 - rate

    def scale_and_mask(array: Array, keep: Array | None) -> Array:
        scaled = (cast_to_accumulator(array) * scale).astype(array.dtype)
        return scaled if keep is None else jnp.where(keep, scaled, 0)

    def run_forward(x: Array, keep: Array | None) -> tuple[Array, Array | None]:
        return scale_and_mask(x, keep), keep

    def run_backward(keep: Array | None, dy: Array) -> tuple[Array, None]:
        return scale_and_mask(dy, keep), None

    return call_with_vjp("dropout", run_forward, run_backward, x, keep, use_custom_vjp=use_custom_vjp)
