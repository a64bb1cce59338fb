"""The bias that dense and conv layers add along their last axis."""

from jax import Array, lax

from jaxlayers._core.dtypes import cast_to_accumulator


def check_bias(api_name: str, b: Array | None, w: Array, output_count: int) -> None:
    if b is not None and b.shape != (output_count,):
        raise ValueError(
            f"{api_name}: b has shape {b.shape}, but w of shape {w.shape} has {output_count} outputs, "
            f"so b must have shape ({output_count},)."
        )


def add_bias(y: Array, b: Array | None) -> Array:
    return y if b is None else y + lax.expand_dims(b.astype(y.dtype), range(y.ndim - 1))


def compute_bias_grad(dy: Array) -> Array:
    return cast_to_accumulator(dy).sum(tuple(range(dy.ndim - 1))).astype(dy.dtype)
