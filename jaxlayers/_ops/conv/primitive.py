"""A conv's three passes as one bilinear primitive, and the registry of its implementations.

Given two of x, w and y the primitive returns the third, so its JVP and its transpose are the primitive itself, and
`vmap` only enlarges its sizes. JAX therefore never transforms an implementation.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad, batching

from jaxlayers._core.bias import add_bias, compute_bias_grad
from jaxlayers._core.sharding import ArrayOrType, apply_sharding, get_explicit_sharding
from jaxlayers._dispatch.primitive import OpPrimitive
from jaxlayers._dispatch.registry import Registry
from jaxlayers._ops.conv import pallas
from jaxlayers._ops.conv.batching import batch_conv
from jaxlayers._ops.conv.cpu import implementations as cpu
from jaxlayers._ops.conv.descriptor import OPERAND_ROLES, ArrayName, ConvDescriptor, Role
from jaxlayers._ops.conv.views import crop_dead_taps
from jaxlayers._ops.conv.xla import convolution, fft, im2col, per_tap, winograd

ConvImplementation = Literal[
    "auto", "xla", "cpu", "cpu_winograd", "direct", "im2col", "depthwise", "winograd", "fft", "pallas_gpu", "pallas_tpu"
]

_DECOMPOSITIONS = (per_tap.DIRECT, im2col.IM2COL, per_tap.DEPTHWISE, winograd.WINOGRAD, fft.FFT)
CONV_REGISTRY = Registry(convolution.XLA, cpu.DIRECT, cpu.WINOGRAD, *_DECOMPOSITIONS, pallas.GPU, pallas.TPU)
_CONV = OpPrimitive("conv", CONV_REGISTRY)


def bind_conv(conv: ConvDescriptor, arrays: Mapping[ArrayName, Array]) -> list[Array]:
    """Runs `conv` on its operands among `arrays`."""
    if conv.is_empty and conv.has_bias:
        (result,) = bind_conv(conv.replace(has_bias=False), arrays)
        if conv.result_role == "w":
            return [result, compute_bias_grad(arrays["y"]).astype(conv.dtype)]
        return [add_bias(result, arrays["b"])]
    view = crop_dead_taps(conv)
    operands = [view.convert_operand(name, arrays[name]) for name in conv.operand_names]
    results = _CONV(view.conv.replace(operand_dtypes=tuple(operand.dtype for operand in operands)), *operands)
    return list(map(view.restore_result, conv.result_names, results))


def bind_gradient(conv: ConvDescriptor, role: Role, like: ArrayOrType, arrays: Mapping[ArrayName, Array]) -> Array:
    """Returns the gradient of the operand `role` of `conv`, with the dtype and sharding of `like`."""
    (result,) = bind_conv(conv.replace(result_role=role, dtype=like.dtype, is_gradient=True, has_bias=False), arrays)
    return apply_sharding(result, get_explicit_sharding(like))


def require_weight_grad_support(conv: ConvDescriptor) -> None:
    """Raises at trace time if the named implementation lacks support for this pass, which may be its only one."""
    _CONV.require_support(crop_dead_taps(conv).conv.replace(result_role="w", operand_dtypes=(conv.dtype,) * 2))


def _compute_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, op: ConvDescriptor
) -> tuple[list[Array], list[Any]]:
    arrays = dict(zip(op.operand_names, primals, strict=True))
    nonzero = {name: t for name, t in zip(op.operand_names, tangents, strict=True) if not isinstance(t, ad.Zero)}
    results, unbiased = bind_conv(op, arrays), op.replace(has_bias=False)
    roles = [role for role in OPERAND_ROLES[op.result_role] if role in nonzero]
    terms = [bind_conv(unbiased, {**arrays, role: nonzero[role]})[0] for role in roles]
    tangent = functools.reduce(lax.add, terms) if terms else jnp.zeros_like(results[0])
    if "b" not in op.result_names:
        return results, [add_bias(tangent, nonzero.get("b"))]
    bias_tangent = compute_bias_grad(nonzero["y"]).astype(op.dtype) if "y" in nonzero else jnp.zeros_like(results[1])
    return results, [tangent, bias_tangent]


def _compute_transpose(cotangents: Sequence[Any], *operands: Any, op: ConvDescriptor) -> list[Array | None]:
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(operands)
    arrays = dict(zip(op.operand_names, operands, strict=True))
    arrays.update(zip(op.result_names, map(ad.instantiate_zeros, cotangents), strict=True))

    def compute_cotangent(name: ArrayName, like: ArrayOrType) -> Array:
        if name == "b":
            return apply_sharding(compute_bias_grad(arrays["y"]).astype(like.dtype), get_explicit_sharding(like))
        cotangent = bind_gradient(op, name, like, arrays)
        return add_bias(cotangent, arrays.get("b")) if name == "y" else cotangent

    return [
        compute_cotangent(name, operand.aval) if ad.is_undefined_primal(operand) else None
        for name, operand in zip(op.operand_names, operands, strict=True)
    ]


ad.primitive_jvps[_CONV.primitive] = _compute_jvp
ad.primitive_transposes[_CONV.primitive] = _compute_transpose
batching.primitive_batchers[_CONV.primitive] = functools.partial(batch_conv, bind_conv)
