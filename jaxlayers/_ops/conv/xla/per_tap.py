"""A loop over the kernel's taps. It needs little memory, and multiplies none of a transposed conv's inserted zeros.

"direct" computes each tap's product by a matmul. "depthwise" multiplies elementwise, for groups too narrow for one.
"""

import functools
import math

import jax.numpy as jnp
from jax import Array, lax

from jaxlayers._ops.conv.descriptor import ConvDescriptor
from jaxlayers._ops.conv.xla.blocking import make_blocked_implementation
from jaxlayers._ops.conv.xla.cost_model import estimate_matmul_cost, estimate_memory_cost, may_shard_members
from jaxlayers._ops.conv.xla.decomposition import Decomposition, contract_operands
from jaxlayers._ops.conv.xla.windows import accumulate_taps, make_tap_reader


def _convolve_per_tap(multiply: Decomposition, conv: ConvDescriptor, lhs: Array, rhs: Array) -> Array:
    """`multiply` relates one tap's x (pixels, groups, in), w (in, groups, out) and y (pixels, groups, out)."""

    def split_groups(array: Array) -> Array:
        return array.reshape(-1, conv.group_count, array.shape[-1] // conv.group_count)

    def get_weights(tap: Array) -> Array:
        return split_groups(rhs.reshape(conv.tap_count, *rhs.shape[-2:])[tap])

    if conv.result_role == "x":
        return accumulate_taps(conv, lambda tap: multiply(conv, split_groups(lhs), get_weights(tap)), conv.dtype)
    read_tap = make_tap_reader(conv, lhs)
    if conv.result_role == "w":
        taps = jnp.arange(conv.tap_count)
        dw = lax.map(lambda tap: multiply(conv, split_groups(read_tap(tap)), split_groups(rhs)), taps)
        return dw.reshape(conv.get_shape("w"))

    def add_tap(tap: Array, y: Array) -> Array:
        return y + multiply(conv, split_groups(read_tap(tap)), get_weights(tap)).reshape(y.shape)

    return lax.fori_loop(0, conv.tap_count, add_tap, jnp.zeros(conv.get_shape("y"), conv.dtype))


def _multiply_matrices(conv: ConvDescriptor, lhs: Array, rhs: Array) -> Array:
    return contract_operands(conv, {"x": "pgi", "w": "igo", "y": "pgo"}, lhs, rhs)


def _multiply_elementwise(conv: ConvDescriptor, lhs: Array, rhs: Array) -> Array:
    """Broadcasts both operands to (pixels, groups, in, out), and sums their product over the reduction axis."""
    if conv.result_role == "w":
        # A matmul by ones, because some releases of XLA do not vectorise a sum over the leading axis.
        products, ones = lhs[..., None] * rhs[:, :, None], jnp.ones(lhs.shape[0], conv.dtype)
        return jnp.einsum("p,pgio->igo", ones, products, precision=lax.Precision.HIGHEST)
    w = rhs.swapaxes(0, 1)[None]
    return (lhs[..., None] * w).sum(2) if conv.result_role == "y" else (lhs[:, :, None] * w).sum(3)


def _count_workspace(conv: ConvDescriptor) -> int:
    """Counts a padded copy of x, one tap's slice of it, the accumulator of y and one tap's product."""
    return (math.prod(conv.stride) + 1) * conv.input_channels + 2 * conv.output_channels


def _estimate_direct_cost(conv: ConvDescriptor, lane_count: int) -> float:
    """Each tap copies its slice of x, loads the copy, and stores and accumulates its product."""
    accessed_elements = conv.pixel_count * conv.tap_count * (3 * conv.input_channels + 4 * conv.output_channels)
    return estimate_matmul_cost(conv, lane_count) + estimate_memory_cost(accessed_elements, lane_count)


def _estimate_depthwise_cost(conv: ConvDescriptor, lane_count: int) -> float:
    """Each product accesses one element. Only single-channel groups share a vector."""
    used_lanes = min(conv.group_count, lane_count) if conv.group_inputs == conv.group_outputs == 1 else 1
    return estimate_memory_cost(conv.pixel_count * conv.get_size("w") * lane_count / used_lanes, lane_count)


DIRECT = make_blocked_implementation(
    "direct",
    functools.partial(_convolve_per_tap, _multiply_matrices),
    count_workspace=_count_workspace,
    estimate_cost=_estimate_direct_cost,
    is_automatic=lambda conv, target: target.is_local_cpu or may_shard_members(conv, target),
)
DEPTHWISE = make_blocked_implementation(
    "depthwise",
    functools.partial(_convolve_per_tap, _multiply_elementwise),
    count_workspace=lambda conv: _count_workspace(conv) + conv.input_channels * conv.group_outputs,
    estimate_cost=_estimate_depthwise_cost,
)
