"""XLA's own convolution. Each pass is the conv that lax or its gradient rules would emit.

On CPU, XLA is fast only on ungrouped channels-last convs, and inside a loop it does not convert others to that form.
This module therefore converts them.
"""

import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlayers._codegen.shapes import CACHE_LINE_BYTES
from jaxlayers._core.dtypes import get_accumulator_dtype
from jaxlayers._core.integers import is_static
from jaxlayers._core.windows import dilate_shape, pad_spatial
from jaxlayers._dispatch.implementation import Implementation
from jaxlayers._dispatch.target import Target
from jaxlayers._ops.conv.descriptor import ConvDescriptor
from jaxlayers._ops.conv.layouts import move_groups_to_inputs, swap_batch_and_features
from jaxlayers._ops.conv.xla.blocking import use_group_loop
from jaxlayers._ops.conv.xla.cost_model import estimate_matmul_cost, estimate_memory_cost, may_shard_members
from jaxlayers._ops.conv.xla.decomposition import Decomposition, run_with_bias, use_accumulator_dtype


def _make_channels_last_specs(rank: int) -> lax.ConvDimensionNumbers:
    image_spec = (0, rank + 1, *range(1, rank + 1))
    return lax.ConvDimensionNumbers(image_spec, (rank + 1, rank, *range(rank)), image_spec)


def _make_lax_arguments(conv: ConvDescriptor, lhs: Array, rhs: Array) -> dict[str, Any]:
    """Returns the keyword arguments with which `lax.conv_general_dilated` computes the pass."""
    image_spec, weight_spec, _ = specs = _make_channels_last_specs(conv.rank)
    stride, padding, lhs_dilation, rhs_dilation = conv.stride, conv.padding, conv.unit_steps, conv.dilation
    if conv.result_role == "x":  # convolves dy, dilated by the stride, with the reversed kernel
        dy_shape = dilate_shape(conv.output_shape, conv.stride)
        axes = zip(conv.image_shape, dy_shape, conv.dilated_kernel_shape, conv.padding, strict=True)
        padding = tuple((span - 1 - low, size + low - dy_size) for size, dy_size, span, (low, _) in axes)
        rhs = jnp.flip(move_groups_to_inputs(rhs, conv.group_count), range(conv.rank))
        specs = lax.ConvDimensionNumbers(image_spec, swap_batch_and_features(weight_spec), image_spec)
        stride, lhs_dilation = conv.unit_steps, conv.stride
    elif conv.result_role == "w":  # uses dy as the kernel, and contracts the batch as if it were the channels
        padding = conv.compute_padding_to(conv.resize_to_output(conv.output_shape).image_shape)
        specs = lax.ConvDimensionNumbers(*map(swap_batch_and_features, (image_spec, image_spec, weight_spec)))
        stride, rhs_dilation = conv.dilation, conv.stride
    if not is_static(*itertools.chain(*padding)):  # lax takes no symbolic padding
        config = [(0, 0, 0), *((0, 0, step - 1) for step in lhs_dilation), (0, 0, 0)]
        lhs = pad_spatial(lax.pad(lhs, np.zeros((), lhs.dtype), config), padding)
        padding, lhs_dilation = ((0, 0),) * conv.rank, conv.unit_steps
    return {
        "lhs": lhs,
        "rhs": rhs,
        "window_strides": stride,
        "padding": padding,
        "lhs_dilation": lhs_dilation,
        "rhs_dilation": rhs_dilation,
        "dimension_numbers": specs,
        "batch_group_count" if conv.result_role == "w" else "feature_group_count": conv.group_count,
        "precision": conv.precision,
    }


def _convolve_like_lax(conv: ConvDescriptor, lhs: Array, rhs: Array) -> Array:
    dtype = lhs.dtype if lhs.dtype == rhs.dtype else get_accumulator_dtype(lhs.dtype, rhs.dtype)
    result_dtype = conv.dtype if conv.dtype.itemsize > dtype.itemsize else None
    arguments = _make_lax_arguments(conv, lhs.astype(dtype), rhs.astype(dtype))
    return lax.conv_general_dilated(**arguments, preferred_element_type=result_dtype)


def _convolve_channels_last(conv: ConvDescriptor, lhs: Array, rhs: Array) -> Array:
    arguments, fast_specs = _make_lax_arguments(conv, lhs, rhs), _make_channels_last_specs(conv.rank)
    specs = arguments.pop("dimension_numbers")
    for name, spec, fast_spec in zip(("lhs", "rhs"), specs, fast_specs, strict=False):
        if spec != fast_spec:  # the barrier stops XLA from folding the transpose back into the conv
            arguments[name] = lax.optimization_barrier(jnp.moveaxis(arguments[name], spec, fast_spec))
    result = lax.conv_general_dilated(**arguments, dimension_numbers=fast_specs)
    return jnp.moveaxis(result, fast_specs.out_spec, specs.out_spec)


def _select_decomposition(conv: ConvDescriptor, target: Target) -> Decomposition:
    """On CPU, a loop over the groups is faster than XLA's grouped conv, but it gathers sharded groups."""
    if target.platform != "cpu":
        return _convolve_like_lax
    ungrouped = use_accumulator_dtype(_convolve_channels_last)
    if conv.group_count == 1:
        return ungrouped
    # In float64, XLA fills the weights between the groups with zeros, through which a NaN propagates.
    xla_mixes_groups = conv.dtype == np.float64
    # Unless a group has one input or one output, XLA gathers the operands of every pass under any sharding.
    xla_gathers = target.sharding == "automatic" and 1 not in (conv.group_inputs, conv.group_outputs)
    if target.is_local_cpu or xla_mixes_groups or xla_gathers:
        return use_group_loop(ungrouped)
    return use_accumulator_dtype(_convolve_like_lax)


def _run_pass(conv: ConvDescriptor, target: Target, *operands: Array) -> list[Array]:
    return run_with_bias(conv, _select_decomposition(conv, target), *operands)


def _is_automatic(conv: ConvDescriptor, target: Target) -> bool:
    # An infinite weight would turn the zeros that a strided input gradient inserts into NaN.
    inserts_zeros = conv.result_role == "x" and conv.stride != conv.unit_steps
    return not (target.is_local_cpu and inserts_zeros) and not may_shard_members(conv, target)


def _estimate_cost(conv: ConvDescriptor, target: Target) -> float:
    if not target.is_local_cpu:
        return math.inf
    # Each group's channels are copied out and back, in whole cache lines.
    line_length = CACHE_LINE_BYTES // get_accumulator_dtype(conv.dtype).itemsize
    copied_channels = max(conv.group_inputs, line_length) + max(conv.group_outputs, line_length)
    element_count = 0 if conv.group_count == 1 else 2 * conv.pixel_count * conv.group_count * copied_channels
    lane_count = target.count_lanes(conv.dtype)
    return estimate_matmul_cost(conv, lane_count) + estimate_memory_cost(element_count, lane_count)


XLA = Implementation(name="xla", run=_run_pass, estimate_cost=_estimate_cost, is_automatic=_is_automatic)
