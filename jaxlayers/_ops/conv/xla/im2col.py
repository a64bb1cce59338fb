"""Copies every window into a matrix, so that each pass is one matmul.

The input gradient accumulates the windows back (col2im), so a transposed conv multiplies no inserted zeros.
"""

from jax import Array

from jaxlayers._ops.conv.descriptor import ConvDescriptor, Role
from jaxlayers._ops.conv.xla.blocking import make_blocked_implementation
from jaxlayers._ops.conv.xla.cost_model import estimate_matmul_cost, estimate_memory_cost
from jaxlayers._ops.conv.xla.decomposition import contract_operands
from jaxlayers._ops.conv.xla.windows import accumulate_taps, gather_windows

# Pixels, taps, groups, and a group's inputs and outputs.
_SUBSCRIPTS: dict[Role, str] = {"x": "ptgi", "w": "tigo", "y": "pgo"}


def multiply_windows(conv: ConvDescriptor, lhs: Array, rhs: Array) -> Array:
    x_shape = (-1, conv.tap_count, conv.group_count, conv.group_inputs)
    w_shape = (conv.tap_count, conv.group_inputs, conv.group_count, conv.group_outputs)
    y_shape = (-1, conv.group_count, conv.group_outputs)
    if conv.result_role == "x":
        columns = contract_operands(conv, _SUBSCRIPTS, lhs.reshape(y_shape), rhs.reshape(w_shape))
        return accumulate_taps(conv, lambda tap: columns[:, tap], conv.dtype)
    columns = gather_windows(conv, lhs).reshape(x_shape)
    rhs = rhs.reshape(w_shape if conv.result_role == "y" else y_shape)
    return contract_operands(conv, _SUBSCRIPTS, columns, rhs).reshape(conv.get_shape(conv.result_role))


def _count_workspace(conv: ConvDescriptor) -> int:
    """Counts the matrix and y, and a copy of each in the matmul's layout."""
    return 2 * (conv.tap_count * conv.input_channels + conv.output_channels)


def _estimate_cost(conv: ConvDescriptor, lane_count: int) -> float:
    accessed_elements = 2 * conv.pixel_count * _count_workspace(conv)  # each is stored and loaded
    return estimate_matmul_cost(conv, lane_count) + estimate_memory_cost(accessed_elements, lane_count)


IM2COL = make_blocked_implementation(
    "im2col", multiply_windows, count_workspace=_count_workspace, estimate_cost=_estimate_cost
)
