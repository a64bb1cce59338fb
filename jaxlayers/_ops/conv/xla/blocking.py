"""Runs a decomposition block by block, so that its workspace is bounded at any layer size."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxlayers._core.dtypes import get_accumulator_dtype
from jaxlayers._core.integers import balance_tile_size, is_static
from jaxlayers._dispatch.implementation import Implementation
from jaxlayers._dispatch.target import Target
from jaxlayers._ops.conv.descriptor import OPERAND_ROLES, ConvDescriptor, Role
from jaxlayers._ops.conv.views import apply_padding
from jaxlayers._ops.conv.xla.decomposition import Decomposition, run_with_bias, use_accumulator_dtype, use_view

# glibc maps fresh pages for every allocation of over 32 MB, and faulting them in is slow. A layer's two gradients can
# hold their workspaces at the same time.
_MAX_WORKSPACE_BYTES = 12_000_000
_ASSUMED_BATCH_SIZE = 32  # for a symbolic batch size


def make_blocked_implementation(
    name: str,
    decomposition: Decomposition,
    *,
    count_workspace: Callable[[ConvDescriptor], int],
    estimate_cost: Callable[[ConvDescriptor, int], float] | None,
    check_support: Callable[[ConvDescriptor], str | None] = lambda conv: None,
    is_automatic: Callable[[ConvDescriptor, Target], bool] = lambda conv, target: target.is_local_cpu,
) -> Implementation[ConvDescriptor]:
    """`count_workspace` counts the temporary elements per output pixel, and `estimate_cost` also takes the lane count.

    By default "auto" may select it only on one CPU device, where XLA has no sharding to propagate through the loops.
    """

    def run_blocked(conv: ConvDescriptor, target: Target, *operands: Array) -> list[Array]:
        may_split_batch = target.sharding == "one_device"  # a loop over a sharded batch would gather it
        blocked = _use_blocks(use_accumulator_dtype(decomposition), count_workspace, may_split_batch)
        return run_with_bias(conv, blocked, *operands)

    def check_static_support(conv: ConvDescriptor, target: Target) -> str | None:
        if not conv.is_static_except_batch:
            return "needs every size but the batch to be known, not symbolic"
        return check_support(conv)

    return Implementation(
        name=name,
        run=run_blocked,
        estimate_cost=estimate_cost and (lambda conv, target: estimate_cost(conv, target.count_lanes(conv.dtype))),
        check_support=check_static_support,
        is_automatic=is_automatic,
    )


class _Split(NamedTuple):
    """A split of a conv along a dimension of `size` units."""

    size: int
    make_block: Callable[[int], ConvDescriptor]  # returns the conv of that many units
    axes: dict[Role, tuple[int, int]]  # for each array that is split, its axis and the length of a unit along it


def _use_blocks(
    decomposition: Decomposition, count_workspace: Callable[[ConvDescriptor], int], may_split_batch: bool
) -> Decomposition:
    """Wraps `decomposition` in a loop over the batch and, if one example is too large, over each spatial axis."""

    def run_in_blocks(conv: ConvDescriptor, lhs: Array, rhs: Array) -> Array:
        batch_size = conv.batch_size if is_static(conv.batch_size) else _ASSUMED_BATCH_SIZE
        itemsize = get_accumulator_dtype(lhs.dtype, rhs.dtype, conv.dtype).itemsize
        workspace_bytes = batch_size * math.prod(conv.output_shape) * count_workspace(conv) * itemsize
        splittable_axes = [axis for axis, size in enumerate(conv.output_shape) if size > 1]
        if workspace_bytes <= _MAX_WORKSPACE_BYTES:
            return decomposition(conv, lhs, rhs)
        if may_split_batch and is_static(conv.batch_size) and batch_size > 1:
            split = _Split(batch_size, lambda size: conv.replace(batch_size=size), {"x": (0, 1), "y": (0, 1)})
        elif not splittable_axes:
            return decomposition(conv, lhs, rhs)
        elif apply_padding(conv).conv != conv:  # spatial blocks read a padded copy
            return use_view(apply_padding, run_in_blocks)(conv, lhs, rhs)
        else:
            split = _split_spatial_axis(conv, splittable_axes[0])
        max_block_size = split.size * _MAX_WORKSPACE_BYTES // workspace_bytes
        if max_block_size == 0:
            return _accumulate_blocks(run_in_blocks, split, 1, conv, lhs, rhs)
        return _accumulate_blocks(decomposition, split, balance_tile_size(split.size, max_block_size), conv, lhs, rhs)

    return run_in_blocks


def use_group_loop(decomposition: Decomposition) -> Decomposition:
    """Wraps a `decomposition` for one group in a loop over the groups."""

    def run_each_group(conv: ConvDescriptor, lhs: Array, rhs: Array) -> Array:
        inputs, outputs = (-1, conv.group_inputs), (-1, conv.group_outputs)
        axes: dict[Role, tuple[int, int]] = {"x": inputs, "w": outputs, "y": outputs}
        split = _Split(conv.group_count, lambda size: conv.replace(group_count=size), axes)
        return _accumulate_blocks(decomposition, split, 1, conv, lhs, rhs)

    return run_each_group


def _split_spatial_axis(conv: ConvDescriptor, axis: int) -> _Split:
    def make_block(size: int) -> ConvDescriptor:
        return conv.resize_to_output((*conv.output_shape[:axis], size, *conv.output_shape[axis + 1 :]))

    return _Split(conv.output_shape[axis], make_block, {"x": (axis + 1, conv.stride[axis]), "y": (axis + 1, 1)})


def _accumulate_blocks(
    decomposition: Decomposition, split: _Split, block_size: int, conv: ConvDescriptor, lhs: Array, rhs: Array
) -> Array:
    """Accumulates the results of blocks of `block_size` units, and of one smaller block for the remainder."""
    role = conv.result_role

    def add_block(size: int, index: Array | int, result: Array) -> Array:
        block = split.make_block(size)

        def slice_block(role: Role, array: Array) -> Array:
            if role not in split.axes:
                return array
            axis, unit = split.axes[role]
            return lax.dynamic_slice_in_dim(array, index * block_size * unit, block.get_shape(role)[axis], axis)

        partial_result = decomposition(block, *map(slice_block, OPERAND_ROLES[role], (lhs, rhs)))
        total = slice_block(role, result) + partial_result
        if role not in split.axes:
            return total
        axis, unit = split.axes[role]
        return lax.dynamic_update_slice_in_dim(result, total, index * block_size * unit, axis)

    block_count, remainder = divmod(split.size, block_size)
    zeros = jnp.zeros(conv.get_shape(role), get_accumulator_dtype(lhs.dtype, rhs.dtype, conv.dtype))
    result = lax.fori_loop(0, block_count, functools.partial(add_block, block_size), zeros)
    return add_block(remainder, block_count, result) if remainder else result
