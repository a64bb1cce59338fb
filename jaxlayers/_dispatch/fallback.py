"""A lowering rule that rewrites a lax operation where that is faster, and otherwise falls back to JAX's rule."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import mlir

from jaxlayers._core.dtypes import FLOAT_DTYPES
from jaxlayers._core.integers import is_static
from jaxlayers._core.sharding import apply_sharding, get_explicit_sharding
from jaxlayers._dispatch.lax_rules import is_lax_lowering_forced
from jaxlayers._dispatch.partitioning import partition_op
from jaxlayers._dispatch.primitive import count_devices, strip_manual_axes
from jaxlayers._dispatch.registry import LOGGER, Registry
from jaxlayers._dispatch.target import Target


class UnsupportedOpError(Exception):
    """Makes an operation fall back to JAX's lowering rule. The message gives the reason."""


class Rewrite(NamedTuple):
    """The replacement for a lax operation: `function(*operands)`, which binds exactly one op of `registry`."""

    registry: Registry[Any]
    function: Callable[..., Array]
    operands: Sequence[mlir.ir.Value]
    types: Sequence[ShapedArray]
    is_xla_profitable: bool = False  # whether our XLA decompositions are also faster than JAX's rule on one device


# Takes the arguments of a lowering rule, and may raise `UnsupportedOpError`.
Rewriter = Callable[..., Rewrite]


def lower_with_fallback(
    name: str | None,
    rewriter: Rewriter,
    original_rule: mlir.LoweringRule,
    ctx: mlir.LoweringRuleContext,
    /,
    *args: Any,
    **params: Any,
) -> Any:
    """Lowers with `rewriter`, or else with `original_rule`. A fallback is logged under `name`, unless that is None."""
    if is_lax_lowering_forced() or "cpu" not in ctx.module_context.platforms:
        return original_rule(ctx, *args, **params)
    types, (result,) = strip_manual_axes(ctx.avals_in), strip_manual_axes(ctx.avals_out)
    try:
        _require_supported_types(ctx, [*types, result])
        rewrite = rewriter(ctx.replace(avals_in=types), *args, **params)
        _require_speedup(ctx, rewrite)
    except UnsupportedOpError as reason:
        if name:
            LOGGER.debug("lax's %s of %s: JAX's own rule, since %s", name, " and ".join(map(str, types)), reason)
        return original_rule(ctx, *args, **params)

    def run_rewrite(*operands: Array) -> Array:
        return apply_sharding(rewrite.function(*operands), get_explicit_sharding(result))

    rule = mlir.lower_fun(run_rewrite, multiple_results=False)
    return rule(ctx.replace(avals_in=rewrite.types), *rewrite.operands)


def require_unsharded(array: ShapedArray, axes: Sequence[int]) -> None:
    """Raises if `array` is sharded along any of `axes`. Explicit meshes reject most reshapes and slices of those."""
    for axis in axes:
        if array.sharding.spec[axis] is not None:
            raise UnsupportedOpError(f"axis {axis} of {array} is sharded")


def _require_supported_types(ctx: mlir.LoweringRuleContext, types: Sequence[ShapedArray]) -> None:
    if ctx.module_context.lowering_parameters.for_export or len(ctx.module_context.platforms) > 1:
        raise UnsupportedOpError("the program is lowered for export")
    for array in types:
        if array.dtype not in FLOAT_DTYPES:
            raise UnsupportedOpError(f"no kernel supports dtype {array.dtype}")
        if not is_static(*array.shape) or array.size == 0:
            raise UnsupportedOpError(f"{array} is empty or has a symbolic shape")
    for aval in (*ctx.avals_in, *ctx.avals_out):
        assert isinstance(aval, ShapedArray)
        spec, manual = aval.sharding.spec, aval.manual_axis_type
        if spec.unreduced or spec.reduced or manual.unreduced or manual.reduced:
            raise UnsupportedOpError(f"{aval} has reduced or unreduced mesh axes")


def _require_speedup(ctx: mlir.LoweringRuleContext, rewrite: Rewrite) -> None:
    """Traces `rewrite` to find its op and sharding, and raises if JAX's rule is expected to be as fast."""
    equations = jax.make_jaxpr(rewrite.function)(*rewrite.types).eqns
    (call,) = (equation for equation in equations if "op" in equation.params)
    types = strip_manual_axes([operand.aval for operand in call.invars])
    partitioning = partition_op(call.params["op"], types, count_devices(ctx))
    if partitioning.descriptor.is_empty:
        raise UnsupportedOpError(f"{partitioning.descriptor.layer_name} reads only padding")
    target = Target("cpu", partitioning.sharding)
    reason = rewrite.registry.get_fallback_reason(partitioning.descriptor, target)
    if reason and not (rewrite.is_xla_profitable and target.is_local_cpu):
        raise UnsupportedOpError(reason)
