"""A dense layer's matmul, which runs on the conv's CPU kernels for shapes at which they are faster than XLA."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad, batching, mlir, xla

from jaxlayers._core.integers import is_static
from jaxlayers._core.precision import PrecisionLike, is_dot_algorithm
from jaxlayers._dispatch.fallback import Rewrite, UnsupportedOpError, lower_with_fallback
from jaxlayers._dispatch.partitioning import get_mesh
from jaxlayers._dispatch.primitive import Primitive, strip_manual_axes
from jaxlayers._dispatch.target import get_default_platform
from jaxlayers._ops.conv.primitive import CONV_REGISTRY
from jaxlayers._ops.matmul.descriptor import Matmul

# Computes lhs @ rhs. Unlike a `custom_vjp`, it sums a vmapped gradient without one copy of the weights per example.
# The third operand is the layer's weights, which only determine the memory layout of their gradient.
_MATMUL_P = Primitive("jaxlayers_matmul")


def bind_matmul(x: Array, w: Array, precision: PrecisionLike) -> Array:
    """Returns `x @ w`. Where no kernel is likely to run it uses lax, which every JAX transformation supports."""
    if not _is_kernel_candidate(x, w, precision):
        return jnp.matmul(x, w, precision=precision)
    y = _MATMUL_P.bind(x.reshape(-1, len(w)), w, lax.stop_gradient(w), precision=precision)
    return y.reshape(*x.shape[:-1], -1)


def _is_kernel_candidate(x: Array, w: Array, precision: PrecisionLike) -> bool:
    if x.dtype != np.float32 or is_dot_algorithm(precision) or not is_static(*x.shape, *w.shape):
        return False
    matmul = Matmul(math.prod(x.shape[:-1]), w.shape[0], w.shape[1])
    is_local_cpu = get_mesh([jax.typeof(x), jax.typeof(w)]).empty and get_default_platform() == "cpu"
    return is_local_cpu and (matmul.is_tall_skinny or matmul.is_small_m)


def _rewrite_as_conv(ctx: mlir.LoweringRuleContext, *operands: mlir.ir.Value, precision: PrecisionLike) -> Rewrite:
    lhs, rhs, _ = strip_manual_axes(ctx.avals_in)
    *transposed, are_weights_transposed = map(_is_transposed, operands)
    matmul = Matmul(lhs.shape[0], lhs.shape[1], rhs.shape[1], *transposed)
    if matmul.is_tall_skinny or matmul.is_small_m:
        return Rewrite(CONV_REGISTRY, functools.partial(_run_in_memory_order, matmul), operands[:2], [lhs, rhs])
    if matmul.is_small_k and not are_weights_transposed:
        # The operands are small enough to copy, so their transposes are left to XLA.
        run = functools.partial(Matmul(matmul.m, matmul.k, matmul.n).run_as_conv, "dense")
        return Rewrite(CONV_REGISTRY, run, operands[:2], [lhs, rhs])
    raise UnsupportedOpError(f"XLA is as fast at M={matmul.m}, K={matmul.k}, N={matmul.n}")


def _is_transposed(matrix: mlir.ir.Value) -> bool:
    """Returns whether an odd number of transposes produced `matrix`."""
    if isinstance(matrix.owner, mlir.ir.Block) or matrix.owner.operation.name != "stablehlo.transpose":
        return False
    return not _is_transposed(matrix.owner.operation.operands[0])


def _run_in_memory_order(matmul: Matmul, lhs: Array, rhs: Array) -> Array:
    """Runs `matmul` without copying `lhs` or `rhs`: XLA cancels these transposes against the producers'."""
    lhs, rhs = lhs.T if matmul.is_lhs_transposed else lhs, rhs.T if matmul.is_rhs_transposed else rhs
    return matmul.run_as_conv("dense", lhs, rhs)


def _run_lax_matmul(lhs: Array, rhs: Array, weights: Array, *, precision: PrecisionLike) -> Array:
    return jnp.matmul(lhs, rhs, precision=precision)


def _infer_result_type(lhs: ShapedArray, rhs: ShapedArray, weights: ShapedArray, **params: Any) -> ShapedArray:
    return lhs.update(shape=(lhs.shape[0], rhs.shape[1]), weak_type=False)


def _compute_jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Array, Array]:
    (lhs, rhs, weights), (lhs_tangent, rhs_tangent, _) = primals, tangents
    pairs = [pair for pair in [(lhs_tangent, rhs), (lhs, rhs_tangent)] if ad.Zero not in map(type, pair)]
    result, *terms = (_MATMUL_P.bind(*pair, weights, **params) for pair in [(lhs, rhs), *pairs])
    return result, functools.reduce(lax.add, terms) if terms else jnp.zeros_like(result)


def _compute_cotangents(cotangent: Any, lhs: Any, rhs: Any, weights: Array, **params: Any) -> list[Array | None]:
    cotangent = ad.instantiate_zeros(cotangent)
    if ad.is_undefined_primal(lhs):
        return [_MATMUL_P.bind(cotangent, rhs.T, weights, **params), None, None]
    return [None, _MATMUL_P.bind(lhs.T, cotangent, weights, **params), None]


def _batch_matmul(operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple[Array, int]:
    return jax.vmap(functools.partial(_run_lax_matmul, **params), tuple(axes))(*operands), 0


_MATMUL_P.def_abstract_eval(_infer_result_type)
_MATMUL_P.def_impl(functools.partial(xla.apply_primitive, _MATMUL_P))
ad.primitive_jvps[_MATMUL_P] = _compute_jvp
ad.primitive_transposes[_MATMUL_P] = _compute_cotangents
batching.primitive_batchers[_MATMUL_P] = _batch_matmul
_LAX_LOWERING = mlir.lower_fun(_run_lax_matmul, multiple_results=False)
_LOWERING = functools.partial(lower_with_fallback, "matmul", _rewrite_as_conv, _LAX_LOWERING)
mlir.register_lowering(_MATMUL_P, _LOWERING, cacheable=False)  # a cached rule cannot inspect its operands' producers
