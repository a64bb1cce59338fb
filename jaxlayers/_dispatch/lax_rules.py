"""Prevents `accelerate` from rewriting the lax operations inside our own implementations."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from jax.interpreters import mlir

# While `accelerate` is on: (JAX's lowering table, primitive, previous entry or None) for each replaced rule.
replaced_rules: list[tuple[dict[Any, Any], Any, Any]] = []

_lax_lowering_forced = ContextVar("lax_lowering_forced", default=False)
is_lax_lowering_forced = _lax_lowering_forced.get


@contextlib.contextmanager
def use_lax_lowering() -> Iterator[None]:
    """Makes the current thread use JAX's original lowering rules within the context."""
    token = _lax_lowering_forced.set(True)
    try:
        yield
    finally:
        _lax_lowering_forced.reset(token)


def isolate_lowering_cache(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """Returns `ctx` with an empty lowering cache, so that our lax operations do not reuse a user's rewritten ones."""
    return ctx.replace(module_context=ctx.module_context.replace(lowering_cache={})) if replaced_rules else ctx
