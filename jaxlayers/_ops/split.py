"""Split and concat, each of which is the other's gradient."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlayers._core import arguments
from jaxlayers._core.arguments import IntOrTuple
from jaxlayers._core.custom_vjp import call_with_vjp, is_custom_vjp_enabled
from jaxlayers._core.sharding import apply_sharding, get_explicit_sharding


def split(x: ArrayLike, parts: int | Sequence[int], *, axis: int) -> tuple[Array, ...]:
    """Splits `x` into consecutive parts along an axis, so that `concat(split(x, parts)) = x`.

    The gradient concatenates the parts' gradients, with zeros for unused parts. For forward mode, use
    `jaxlayers.reference.split`.

    Args:
        x: An array of any dtype.
        parts: The number of equal parts, or each part's size. These are sizes, not `jnp.split`'s indices.
        axis: The axis to split along.

    Returns:
        A tuple of the parts.

    Example:
        >>> jl.split(jnp.arange(3), [1, 2], axis=0)
        (Array([0], dtype=int32), Array([1, 2], dtype=int32))
    """
    arguments.check_arrays("split", x=x)
    parts = arguments.check_integers("split", "parts", parts, minimum=0 if arguments.is_sequence(parts) else 1)
    return _apply_split(x, parts, arguments.check_integer("split", "axis", axis), is_custom_vjp_enabled())


def concat(parts: Sequence[ArrayLike], *, axis: int) -> Array:
    """Concatenates arrays along an axis: `y = [parts[0], parts[1], ...]`.

    The gradient is split at the same offsets. For forward mode, use `jaxlayers.reference.concat`.

    Args:
        parts: A list or tuple of arrays whose shapes match except along `axis`.
        axis: The axis to concatenate along.

    Returns:
        One array, in the parts' common dtype.

    Example:
        >>> jl.concat([jnp.zeros(1), jnp.ones(2)], axis=0)
        Array([0., 1., 1.], dtype=float32)
    """
    if not isinstance(parts, list | tuple):
        value = jax.typeof(parts) if isinstance(parts, jax.Array) else parts  # avoids the error about tracers
        raise arguments.make_type_error("concat", "parts", value, "a list or tuple of arrays")
    if not parts:
        raise ValueError("concat: parts is empty, but it must hold at least one array.")
    arguments.check_arrays("concat", **{f"parts[{index}]": part for index, part in enumerate(parts)})
    return _apply_concat(tuple(parts), arguments.check_integer("concat", "axis", axis), is_custom_vjp_enabled())


@jax.jit(static_argnums=(1, 2, 3))
def _apply_split(x: Array, parts: IntOrTuple, axis: int, use_custom_vjp: bool) -> tuple[Array, ...]:
    axis = arguments.canonicalize_axis("split", axis, x.shape)
    length, sharding = x.shape[axis], get_explicit_sharding(x)
    axis_text = f"axis {axis} of x, of shape {x.shape}, has length {length}"
    if isinstance(parts, int):
        if length % parts:
            raise ValueError(
                f"split: {axis_text}, which parts={parts} does not divide. For unequal parts, pass a list of sizes."
            )
        parts = (length // parts,) * parts
    if not parts or sum(parts) != length:
        raise ValueError(
            f"split: parts={list(parts)} add up to {sum(parts)}, but {axis_text}. "
            "Give the size of every part, not the split indices."
        )

    def run_forward(x: Array) -> tuple[tuple[Array, ...], None]:
        return tuple(lax.split(x, parts, axis)), None

    def run_backward(_: None, grads: tuple[Array, ...]) -> tuple[Array]:
        return (apply_sharding(jnp.concatenate(grads, axis), sharding),)

    return call_with_vjp("split", run_forward, run_backward, x, use_custom_vjp=use_custom_vjp)


@jax.jit(static_argnums=(1, 2))
def _apply_concat(parts: tuple[Array, ...], axis: int, use_custom_vjp: bool) -> Array:
    first_shape = parts[0].shape
    axis = arguments.canonicalize_axis("concat", axis, first_shape, name="parts[0]")
    for index, shape in enumerate(part.shape for part in parts):
        if len(shape) != len(first_shape) or any(shape[i] != first_shape[i] for i in range(len(shape)) if i != axis):
            raise ValueError(
                f"concat: parts[{index}] has shape {shape}, but parts[0] has shape {first_shape}. "
                f"They must match on every axis except axis={axis}."
            )
    dtype = jnp.result_type(*parts)
    sizes, shardings = [part.shape[axis] for part in parts], [get_explicit_sharding(part) for part in parts]

    def run_forward(*parts: Array) -> tuple[Array, None]:
        return jnp.concatenate(parts, axis), None

    def run_backward(_: None, dy: Array) -> tuple[Array, ...]:
        return tuple(map(apply_sharding, lax.split(dy, sizes, axis), shardings))

    operands = [part.astype(dtype) for part in parts]
    return call_with_vjp("concat", run_forward, run_backward, *operands, use_custom_vjp=use_custom_vjp)
