"""The dense layer."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxlayers._core import arguments
from jaxlayers._core.bias import add_bias, check_bias, compute_bias_grad
from jaxlayers._core.custom_vjp import call_with_vjp, is_custom_vjp_enabled
from jaxlayers._core.dtypes import cast_to_accumulator, promote_to_float
from jaxlayers._core.precision import PrecisionLike, check_precision
from jaxlayers._core.sharding import apply_sharding, get_explicit_sharding
from jaxlayers._ops.matmul.primitive import bind_matmul

Activation = Literal["identity", "tanh", "sigmoid", "exp", "relu"]

# Each activation's function, and its VJP, which maps the output y and its cotangent dy to dz.
_ACTIVATIONS: dict[Activation, tuple[Callable[[Array], Array], Callable[[Array, Array], Array]]] = {
    "identity": (lambda z: z, lambda y, dy: dy),
    "tanh": (jnp.tanh, lambda y, dy: dy * (1 - y) * (1 + y)),
    "sigmoid": (jax.nn.sigmoid, lambda y, dy: dy * y * (1 - y)),
    "exp": (jnp.exp, lambda y, dy: dy * y),
    "relu": (jax.nn.relu, lambda y, dy: jnp.where(y > 0, dy, 0)),
}


def dense(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None = None,
    *,
    activation: Activation = "identity",
    precision: PrecisionLike = None,
) -> Array:
    """Applies a fully connected layer: `y = activation(x @ w + b)`.

    The gradient computes the activation's derivative from `y`. For forward mode, use `jaxlayers.reference.dense`.

    Args:
        x: Inputs of shape (..., in), with any number of leading axes.
        w: Weights of shape (in, out).
        b: Bias of shape (out,), or None.
        activation: "identity", "tanh", "sigmoid", "exp" or "relu".
        precision: The matmul's precision, as in `jax.lax`.

    Returns:
        An array of shape (..., out).

    Example:
        >>> jl.dense(jnp.array([1.0, -2.0]), jnp.eye(2), jnp.ones(2), activation="relu")
        Array([2., 0.], dtype=float32)
    """
    arguments.check_arrays("dense", x=x, w=w, b=0 if b is None else b)
    activation = arguments.check_choice("dense", "activation", activation, _ACTIVATIONS)
    return _apply_dense(x, w, b, activation, check_precision("dense", precision), is_custom_vjp_enabled())


# Inlined while tracing, so that the matmul's lowering sees a caller's `w.T`.
@jax.jit(static_argnums=(3, 4, 5), inline=jax.Inline.JAX_EARLY)
def _apply_dense(
    x: Array, w: Array, b: Array | None, activation: Activation, precision: PrecisionLike, use_custom_vjp: bool
) -> Array:
    x, w, b = promote_to_float("dense", x=x, w=w, b=b)
    _check_shapes(x, w)
    check_bias("dense", b, w, w.shape[1])
    apply_activation, apply_activation_vjp = _ACTIVATIONS[activation]
    with jax.named_scope("dense"):
        z = bind_matmul(x, w, precision) if use_custom_vjp else jnp.matmul(x, w, precision=precision)
    has_bias, z_sharding = b is not None, get_explicit_sharding(z)
    b_sharding = None if b is None else get_explicit_sharding(b)

    def run_forward(z: Array, b: Array | None) -> tuple[Array, Array]:
        y = apply_activation(add_bias(cast_to_accumulator(z), b)).astype(z.dtype)
        return y, y

    def run_backward(y: Array, dy: Array) -> tuple[Array, Array | None]:
        dz = apply_activation_vjp(cast_to_accumulator(y), cast_to_accumulator(dy))
        db = apply_sharding(compute_bias_grad(dz).astype(y.dtype), b_sharding) if has_bias else None
        return apply_sharding(dz.astype(y.dtype), z_sharding), db

    return call_with_vjp("dense", run_forward, run_backward, z, b, use_custom_vjp=use_custom_vjp)


def _check_shapes(x: Array, w: Array) -> None:
    if w.ndim != 2 or x.ndim == 0:
        raise ValueError(
            f"dense: x must be (..., in) and w must be (in, out), but x has shape {x.shape} and w has shape {w.shape}."
        )
    if x.shape[-1] != w.shape[0]:
        hint = "If x holds images, flatten each first: x.reshape(len(x), -1)."
        if x.shape[-1] == w.shape[1]:
            hint = "If w is (out, in), as in PyTorch, pass w.T."
        elif x.ndim <= 2:
            hint = f"w must have shape ({x.shape[-1]}, out)."
        raise ValueError(
            f"dense: x of shape {x.shape} has {x.shape[-1]} features on its last axis, "
            f"but w of shape {w.shape} expects {w.shape[0]}. {hint}"
        )
