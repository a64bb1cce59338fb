"""What the XLA decompositions share: the bias, dtype conversion, views and the contraction."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxlayers._core.bias import add_bias, compute_bias_grad
from jaxlayers._core.dtypes import cast_to_accumulator, get_accumulator_dtype
from jaxlayers._ops.conv.descriptor import OPERAND_ROLES, ConvDescriptor, Role
from jaxlayers._ops.conv.views import View

# Computes a conv's first result, without the bias, from its first two operands.
Decomposition = Callable[[ConvDescriptor, Array, Array], Array]


def run_with_bias(
    conv: ConvDescriptor, decomposition: Decomposition, lhs: Array, rhs: Array, b: Array | None = None
) -> list[Array]:
    """Returns all the results of `conv`, in its dtype."""
    results = [add_bias(decomposition(conv, lhs, rhs), b)]
    if "b" in conv.result_names:
        results.append(compute_bias_grad(cast_to_accumulator(rhs)))
    return [result.astype(conv.dtype) for result in results]


def use_accumulator_dtype(decomposition: Decomposition) -> Decomposition:
    """Wraps `decomposition` so that it receives half-precision operands as float32."""

    def run_upcast(conv: ConvDescriptor, lhs: Array, rhs: Array) -> Array:
        dtype = get_accumulator_dtype(lhs.dtype, rhs.dtype, conv.dtype)
        return decomposition(conv.replace(dtype=dtype), lhs.astype(dtype), rhs.astype(dtype))

    return run_upcast


def use_view(make_view: Callable[[ConvDescriptor], View], decomposition: Decomposition) -> Decomposition:
    """Wraps `decomposition` so that it runs on the simpler conv from `make_view`."""

    def run_on_view(conv: ConvDescriptor, lhs: Array, rhs: Array) -> Array:
        view = make_view(conv)
        operands = map(view.convert_operand, OPERAND_ROLES[conv.result_role], (lhs, rhs))
        return view.restore_result(conv.result_role, decomposition(view.conv, *operands))

    return run_on_view


def contract_operands(conv: ConvDescriptor, subscripts: dict[Role, str], lhs: Array, rhs: Array) -> Array:
    """Computes the pass's result by one einsum, given the `subscripts` of x, w and y."""
    inputs = ",".join(subscripts[role] for role in OPERAND_ROLES[conv.result_role])
    return jnp.einsum(f"{inputs}->{subscripts[conv.result_role]}", lhs, rhs, precision=conv.precision)
