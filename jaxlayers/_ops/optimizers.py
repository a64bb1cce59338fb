"""LibN3L's and CSLM's updates, as chains of optax's transformations.

Users checkpoint the optimiser states, so each transformation keeps its index in the chain. A disabled one is replaced
by `optax.identity()`, which has the same empty state.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxlayers._core import arguments
from jaxlayers._core.dtypes import FLOAT_DTYPES, cast_to_accumulator

LearningRate = ArrayLike | Callable[[ArrayLike], ArrayLike]


def adagrad(
    learning_rate: LearningRate, *, weight_decay: float = 0.0, eps: float = 1e-8, max_grad_norm: float | None = None
) -> optax.GradientTransformation:
    """Returns AdaGrad with clipping and weight decay, as in LibN3L.

        g = grad * min(1, max_grad_norm / norm(all grads)) + weight_decay * p
        accumulator += g**2
        p -= learning_rate * g / sqrt(accumulator + eps)

    The accumulator starts at 0, where `optax.adagrad`'s starts at 0.1, and is at least float32.

    Args:
        learning_rate: A number or an optax schedule.
        weight_decay: The decay of every leaf. Without it, `update` needs no params.
        eps: Added under the square root.
        max_grad_norm: The maximum global norm of the gradients, or None to disable clipping.

    Returns:
        An optax transformation, whose state structure is independent of `weight_decay` and `max_grad_norm`.

    Example:
        >>> optimizer = jl.adagrad(0.5)
        >>> updates, _ = optimizer.update(jnp.array([4.0]), optimizer.init(jnp.zeros(1)))
        >>> print(updates.round(3))
        [-0.5]

    Reference:
        Duchi et al., "Adaptive Subgradient Methods for Online Learning and Stochastic Optimization", 2011.
    """
    clip = optax.identity()
    if max_grad_norm is not None:
        max_grad_norm = _check_hyperparameter("adagrad", "max_grad_norm", max_grad_norm)
        if _is_zero(max_grad_norm):
            raise ValueError("adagrad: max_grad_norm must be above 0, but got 0. To disable clipping, pass None.")
        clip = optax.clip_by_global_norm(max_grad_norm)
    chain = optax.chain(
        clip,
        _make_weight_decay("adagrad", weight_decay),
        optax.scale_by_rss(initial_accumulator_value=0.0, eps=_check_hyperparameter("adagrad", "eps", eps)),
        optax.scale_by_learning_rate(_check_learning_rate("adagrad", learning_rate)),
    )
    return _wrap_in_full_precision(chain)


def scaled_sgd(
    learning_rate: LearningRate, batch_size: int, *, weight_decay: float = 0.0
) -> optax.GradientTransformation:
    """Returns SGD with the learning rate scaled by the batch size, as in CSLM.

        p -= learning_rate / sqrt(batch_size) * (grad + weight_decay * p)

    Args:
        learning_rate: A number or an optax schedule.
        batch_size: The configured batch size. The loss must be summed over the batch, not averaged.
        weight_decay: The decay of leaves with more than one axis, so not of biases. Without it, `update`
            needs no params.

    Returns:
        An optax transformation, whose state structure is independent of `weight_decay`.

    Example:
        >>> optimizer = jl.scaled_sgd(1.0, batch_size=16)
        >>> optimizer.update(jnp.array([2.0]), optimizer.init(jnp.zeros(1)))[0]
        Array([-0.5], dtype=float32)
    """
    batch_size = arguments.check_integer("scaled_sgd", "batch_size", batch_size, minimum=1)
    decay = _make_weight_decay("scaled_sgd", weight_decay)
    chain = optax.chain(
        optax.masked(decay, lambda tree: jax.tree.map(lambda leaf: jnp.ndim(leaf) > 1, tree)),
        optax.scale(1 / math.sqrt(batch_size)),
        optax.scale_by_learning_rate(_check_learning_rate("scaled_sgd", learning_rate)),
    )
    return _wrap_in_full_precision(chain)


def _is_zero(value: object) -> bool:
    return isinstance(value, float) and value == 0


def _check_hyperparameter(api_name: str, name: str, value: Any) -> Any:
    # A traced value comes from optax.inject_hyperparams, or from a sweep under vmap.
    return value if isinstance(value, jax.core.Tracer) else arguments.check_real(api_name, name, value, minimum=0)


def _check_learning_rate(api_name: str, learning_rate: LearningRate) -> LearningRate:
    return learning_rate if callable(learning_rate) else _check_hyperparameter(api_name, "learning_rate", learning_rate)


def _make_weight_decay(api_name: str, weight_decay: float) -> optax.GradientTransformation:
    weight_decay = _check_hyperparameter(api_name, "weight_decay", weight_decay)
    return optax.identity() if _is_zero(weight_decay) else optax.add_decayed_weights(weight_decay)


def _wrap_in_full_precision(chain: optax.GradientTransformation) -> optax.GradientTransformation:
    """Makes `chain` process half-precision leaves in float32, so that a sum of squares does not saturate."""

    def upcast_leaves(tree: optax.Params) -> optax.Params:
        return jax.tree.map(
            lambda a: cast_to_accumulator(jnp.asarray(a)) if jnp.result_type(a) in FLOAT_DTYPES else a, tree
        )

    def compute_updates(
        grads: optax.Updates, state: optax.OptState, params: optax.Params | None = None, **extra: object
    ) -> tuple[optax.Updates, optax.OptState]:
        updates, state = chain.update(upcast_leaves(grads), state, upcast_leaves(params), **extra)
        return jax.tree.map(lambda new, grad: new.astype(jnp.result_type(grad)), updates, grads), state

    return optax.GradientTransformationExtraArgs(lambda params: chain.init(upcast_leaves(params)), compute_updates)
