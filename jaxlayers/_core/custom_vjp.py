"""Attaches each layer's custom VJP, or omits it for `jaxlayers.reference`."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import jax

from jaxlayers._core.sharding import unify_varying_axes

_custom_vjp_enabled = ContextVar("custom_vjp_enabled", default=True)
# A layer passes this to its jitted body as a static argument, so the two variants have separate cache entries.
is_custom_vjp_enabled = _custom_vjp_enabled.get


def remove_custom_vjp[**P, T](layer: Callable[P, T]) -> Callable[P, T]:
    """Returns a variant of `layer` that JAX differentiates automatically."""

    @functools.wraps(layer, assigned=("__name__", "__qualname__", "__annotations__"))
    def call_layer(*args: P.args, **kwargs: P.kwargs) -> T:
        token = _custom_vjp_enabled.set(False)
        try:
            return layer(*args, **kwargs)
        finally:
            _custom_vjp_enabled.reset(token)

    call_layer.__module__ = "jaxlayers.reference"
    call_layer.__doc__ = f"`jaxlayers.{layer.__name__}` with no custom gradient rule, so forward mode works."
    return call_layer


def call_with_vjp(
    name: str,
    forward: Callable[..., tuple[Any, Any]],
    backward: Callable[[Any, Any], tuple[Any, ...]],
    *arrays: Any,
    use_custom_vjp: bool,
) -> Any:
    """Calls `forward`, which returns (output, residuals), with `backward` as its VJP if `use_custom_vjp`."""
    forward = jax.named_scope(name)(forward)

    def compute_output(*operands: Any) -> Any:
        return forward(*operands)[0]

    if not use_custom_vjp:
        return compute_output(*unify_varying_axes(*arrays))
    function = jax.custom_vjp(compute_output)
    function.defvjp(forward, jax.named_scope(f"{name}_backward")(backward))
    return function(*unify_varying_axes(*arrays))
