"""`accelerate`, which swaps entries in JAX's tables of lowering rules."""

import functools
import inspect
import sys
import threading
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.interpreters import mlir

from jaxlayers._core import arguments
from jaxlayers._core.version import __version__
from jaxlayers._dispatch.fallback import Rewriter, lower_with_fallback
from jaxlayers._dispatch.lax_rules import replaced_rules
from jaxlayers._rewrite.patterns.conv import rewrite_conv
from jaxlayers._rewrite.patterns.matmul import rewrite_matmul
from jaxlayers._rewrite.patterns.pool import rewrite_max, rewrite_max_gradient, rewrite_sum
from jaxlayers._rewrite.patterns.sum import rewrite_reduction


class _Replacement(NamedTuple):
    rewriter: Rewriter
    parameters: set[str]  # of the primitive, all of which the rewriter understands
    is_cached: bool = True  # JAX lowers equal operations once, so their rule cannot see what made the operands
    logs_refusals: bool = True

    @property
    def platform(self) -> str | None:
        """JAX fails to export an uncached primitive whose rule differs between platforms, so that rule serves all."""
        return "cpu" if self.is_cached else None


_WINDOW = {"window_dimensions", "window_strides", "padding"}
_DILATED_WINDOW = {*_WINDOW, "base_dilation", "window_dilation"}
_MATMUL = {"dimension_numbers", "precision", "preferred_element_type", "out_sharding"}
_CONV = {"window_strides", "padding", "lhs_dilation", "rhs_dilation", "feature_group_count", "batch_group_count"}
_REPLACEMENTS = {
    "conv_general_dilated": _Replacement(rewrite_conv, _MATMUL | _CONV),
    "dot_general": _Replacement(rewrite_matmul, _MATMUL),
    # Nearly all of a program's many sums are left to JAX, and saying so would drown the log.
    "reduce_sum": _Replacement(rewrite_reduction, {"axes", "out_sharding"}, is_cached=False, logs_refusals=False),
    "reduce_window_max": _Replacement(rewrite_max, _DILATED_WINDOW),
    "reduce_window_sum": _Replacement(rewrite_sum, _DILATED_WINDOW, is_cached=False),
    "select_and_scatter_add": _Replacement(rewrite_max_gradient, {*_WINDOW, "select_prim"}),
}

_lock = threading.Lock()
# The primitives whose lowering JAX cached before `accelerate` stopped it.
_uncached_primitives: set[Any] = set()


def accelerate(enabled: bool = True) -> None:
    """Runs lax's own convs, pools, tall matmuls and normalisations' sums on this library's CPU kernels.

    It holds for the whole process and for gradients, so it reaches Flax, Equinox, Keras and `jax.scipy`. It changes
    only how those operations are lowered, so every JAX transformation works as before. Whatever the kernels cannot
    serve or would not speed up is left to JAX. The logger "jaxlayers" says at debug level what each operation got.

    A change clears JAX's caches, so functions that were jitted before are compiled again.

    Args:
        enabled: False puts JAX's own rules back.

    Raises:
        RuntimeError: If this release of JAX keeps its rules in a way that this library does not know. Nothing has
            changed then.

    Example:
        >>> jl.accelerate()
        >>> x, w = jnp.ones((8, 4, 32, 32)), jnp.ones((16, 4, 3, 3))
        >>> jax.lax.conv(x, w, (1, 1), "SAME").max()
        Array(36., dtype=float32)
        >>> jl.accelerate(False)
    """
    enabled = arguments.check_bool("accelerate", "enabled", enabled)
    with _lock:
        if enabled == bool(replaced_rules):
            return
        if enabled:
            _install()
        else:
            _restore()
        jax.clear_caches()


def _install() -> None:
    try:
        originals = _original_rules()
    except (AttributeError, LookupError, TypeError) as error:
        raise RuntimeError(
            f"accelerate: jaxlayers {__version__} cannot replace the lowering rules of JAX {jax.__version__} "
            f"({type(error).__name__}: {error}), so nothing has changed. Upgrade jaxlayers, use an earlier JAX, "
            "or call jaxlayers.conv_general_dilated and the other layers directly."
        ) from error
    for primitive, original in originals.items():
        replacement = _REPLACEMENTS[primitive.name]
        rule = functools.partial(
            lower_with_fallback, primitive.name if replacement.logs_refusals else None, replacement.rewriter, original
        )
        if not replacement.is_cached and primitive not in _get_uncacheable_primitives():
            _uncached_primitives.add(primitive)
        table = _rules_for(replacement.platform)
        replaced_rules.append((table, primitive, table.get(primitive)))
        mlir.register_lowering(primitive, rule, platform=replacement.platform, cacheable=replacement.is_cached)


def _restore() -> None:
    _get_uncacheable_primitives().difference_update(_uncached_primitives)
    _uncached_primitives.clear()
    while replaced_rules:
        table, primitive, entry = replaced_rules.pop()
        if entry is None:
            del table[primitive]
        else:
            table[primitive] = entry


def _get_uncacheable_primitives() -> set[Any]:
    """`register_lowering` adds to this set, and JAX has no function that removes from it."""
    return sys.modules[mlir.register_lowering.__module__]._uncacheable_primitives


def _rules_for(platform: str | None) -> dict[Any, Any]:
    return mlir._lowerings if platform is None else mlir._platform_specific_lowerings[platform]


def _original_rules() -> dict[Any, mlir.LoweringRule]:
    """The rules to fall back on. It raises if anything that the replacements rely on has moved."""
    inspect.signature(mlir.register_lowering).bind(None, None, platform="cpu", cacheable=False)
    inspect.signature(mlir.ModuleContext).bind_partial(lowering_cache={})
    _get_uncacheable_primitives()
    equations = {equation.primitive.name: equation for equation in _sample_equations()}
    rules = {}
    for name, replacement in _REPLACEMENTS.items():
        primitive, parameters = equations[name].primitive, equations[name].params.keys()
        if changed := parameters ^ replacement.parameters:
            raise LookupError(f"{name} has gained or lost the parameters {sorted(changed)}")
        rules[primitive] = (_rules_for(replacement.platform).get(primitive) or _rules_for(None)[primitive]).rule
    return rules


def _sample_equations() -> list[Any]:
    """Those of a tiny network and its gradient. Tracing them starts no back end."""

    def network(x: jax.Array) -> jax.Array:
        x, window = lax.conv(x, x, (1,), "SAME"), (1, 1, 2)
        x = lax.reduce_window(x, -np.inf, lax.max, window, window, "SAME")
        x = lax.reduce_window(x, 0.0, lax.add, window, window, "SAME")
        return lax.dot(x[0], x[0]).sum(0)

    def with_gradient(x: jax.Array) -> Any:
        y, backward = jax.vjp(network, x)
        return backward(y)

    return jax.make_jaxpr(with_gradient)(jax.ShapeDtypeStruct((1, 1, 4), np.float32)).eqns
