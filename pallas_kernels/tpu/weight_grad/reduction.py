"""The output-stationary reduction of all TPU weight gradients: a tile of dw stays in VMEM while dy is streamed."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.conv_descriptor import ConvDescriptor
from pallas_kernels.tiling import ceil_div, unravel
from pallas_kernels.tpu.common import SUBLANES, launch_kernel


class BlockedOperand(NamedTuple):
    """An array and its blocking. `index_map(tile_index, block_index)` takes the coordinates that `GridStep` holds."""

    array: jax.Array
    block_shape: tuple[Any, ...]
    index_map: Callable[[Sequence[jax.Array], Sequence[jax.Array]], tuple[Any, ...]]


class GridStep(NamedTuple):
    """The arguments of one grid step, for the tile of dw at `tile_index` and the block of dy at `block_index`."""

    tile_index: Sequence[jax.Array]
    block_index: Sequence[jax.Array]
    x_ref: Any
    dy: jax.Array  # float32 (batch, rows, columns, channels), with out-of-bounds pixels zeroed
    scratch_ref: Any
    accumulator_ref: Any


def multiply_matrices(lhs: jax.Array, rhs: jax.Array, conv: ConvDescriptor) -> jax.Array:
    """Returns `lhs @ rhs` in float32, with the operands in the dtype and at the precision of `conv`."""
    use_highest = conv.highest_precision and conv.dtype == jnp.float32
    precision = lax.Precision.HIGHEST if use_highest else lax.Precision.DEFAULT
    lhs, rhs = lhs.astype(conv.dtype), rhs.astype(conv.dtype)
    return lax.dot(lhs, rhs, precision=precision, preferred_element_type=jnp.float32)


def sum_to_sublanes(values: jax.Array) -> jax.Array:
    """Reduces `values` to (SUBLANES, last axis) by adding whole vregs, which defers the slow cross-sublane sum."""
    return values.reshape(-1, SUBLANES, values.shape[-1]).sum(0)


def _mask_out_of_bounds(dy: jax.Array, block_index: Sequence[jax.Array], sizes: Sequence[int]) -> jax.Array:
    for axis, size in enumerate(sizes):
        if size % dy.shape[axis]:
            index = lax.broadcasted_iota(jnp.int32, dy.shape, axis)
            dy = jnp.where(index < size - block_index[axis] * dy.shape[axis], dy, 0)
    return dy


def reduce_over_pixels(
    accumulate_block: Callable[[GridStep], None],
    x: BlockedOperand,
    dy: BlockedOperand,
    *,
    tile_counts: Sequence[int],
    accumulator_shape: tuple[int, ...],
    scratch_shape: tuple[int, ...],
    name: str,
) -> tuple[jax.Array, jax.Array]:
    """Runs `accumulate_block` per tile of dw and per pixel block of `dy` (planes, batch, rows, columns, channels).

    Returns the accumulators as (*tile_counts, *accumulator_shape), and the sums of dy as (*tile_counts, channels).
    """
    reduction_shape = dy.array.shape[1:-1]
    block_counts = list(map(ceil_div, reduction_shape, dy.block_shape[1:-1]))
    tile_count, block_count = math.prod(tile_counts), math.prod(block_counts)
    # A v4 or v5p chip has two cores, so an odd tile count is made even by splitting each reduction in two.
    split_count = 2 if tile_count % 2 and block_count % 2 == 0 else 1
    split_length = block_count // split_count

    def get_indices(program: jax.Array, step: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
        split, *tile_index = unravel(program, (split_count, *tile_counts))
        return tile_index, unravel(split * split_length + step, block_counts)

    def make_in_spec(operand: BlockedOperand) -> pl.BlockSpec:
        return pl.BlockSpec(operand.block_shape, lambda program, step: operand.index_map(*get_indices(program, step)))

    def make_out_spec(shape: tuple[int, ...]) -> pl.BlockSpec:
        return pl.BlockSpec((None, *shape), lambda program, _: (program, *[0] * len(shape)))

    def reduction_kernel(x_ref: Any, dy_ref: Any, accumulator_ref: Any, db_ref: Any, scratch_ref: Any) -> None:
        @pl.when(pl.program_id(1) == 0)
        def zero_accumulators() -> None:
            accumulator_ref[...] = jnp.zeros_like(accumulator_ref)
            db_ref[...] = jnp.zeros_like(db_ref)

        tile_index, block_index = get_indices(pl.program_id(0), pl.program_id(1))
        dy_block = _mask_out_of_bounds(dy_ref[...].astype(jnp.float32), block_index, reduction_shape)
        db_ref[...] += sum_to_sublanes(dy_block)
        accumulate_block(GridStep(tile_index, block_index, x_ref, dy_block, scratch_ref, accumulator_ref))

    output_shapes = (accumulator_shape, (SUBLANES, dy.block_shape[-1]))
    outputs = launch_kernel(
        reduction_kernel,
        [x.array, dy.array],
        [((split_count * tile_count, *shape), jnp.float32) for shape in output_shapes],
        grid=(split_count * tile_count, split_length),
        in_specs=[make_in_spec(x), make_in_spec(dy)],
        out_specs=[make_out_spec(shape) for shape in output_shapes],
        scratch_shapes=[pltpu.VMEM(scratch_shape, jnp.float32)],
        dimension_semantics=("parallel", "arbitrary"),
        name=name,
    )
    dw, db = (partials.reshape(split_count, *tile_counts, *partials.shape[1:]).sum(0) for partials in outputs)
    return dw, db.sum(-2)
