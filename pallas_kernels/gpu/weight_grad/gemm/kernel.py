"""The split-K implicit GEMM kernel of the dense and few-channel weight gradients.

dw is the sum, over output pixels and batch blocks, of (channels of x, batch) @ (batch, channels of dy). Each product
contracts only the batch, so stride, padding and dilation affect only the pixel index. Each program accumulates one tile
of dw over a range of K tiles, and XLA adds the partial sums.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.conv_descriptor import Gradients
from pallas_kernels.gpu.common import store_unoptimized
from pallas_kernels.gpu.weight_grad.gemm.operands import (
    BlockCoordinates,
    convert_to_components,
    pack_operand,
    slice_box,
)
from pallas_kernels.gpu.weight_grad.gemm.pipeline import (
    CopyBox,
    Pipeline,
    make_scratch_types,
    run_consumer_loop,
    run_producer_loop,
)
from pallas_kernels.gpu.weight_grad.gemm.plan import GemmPlan
from pallas_kernels.gpu.weight_grad.gemm.tile_config import WGMMA_M, OperandTiling, TileConfig
from pallas_kernels.tiling import ceil_div, pad_to_shape, unravel

# Four warpgroups start with 128 registers per thread. One producer and three consumers redistribute the same total.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 32, 160

SliceBox = Callable[[Any, BlockCoordinates, jax.Array, jax.Array, int], Any]
"""`slice_x(ref, block, segment, start, size)` returns the TMA box of `size` channels at `start` in `segment`."""

_ComponentRefs = Sequence[Any]


def _order_operands(tile: TileConfig, x: Any, dy: Any) -> tuple[Any, Any]:
    """Maps (`x`, `dy`) to (lhs, rhs). The mapping is its own inverse."""
    return (x, dy) if tile.x_is_lhs else (dy, x)


def _slice_dy(plan: GemmPlan, ref: Any, block: BlockCoordinates, _: jax.Array, start: jax.Array, size: int) -> Any:
    pixel = block.row * plan.conv.output_size[1] + block.column
    return slice_box(ref, plan, block, pixel, pl.ds(start, size))


def _copy_tile(
    tiling: OperandTiling,
    tile_index: jax.Array,
    copy_box: CopyBox,
    get_sources: Callable[..., _ComponentRefs],
    ones_refs: _ComponentRefs,
) -> None:
    """Copies the boxes of tile `tile_index`. Unused boxes of the last tile hold arbitrary data, which is discarded."""

    def copy_data_box(slot: int, box: jax.Array) -> None:
        segment, box_in_segment = unravel(box, (tiling.operand.segment_count, tiling.boxes_per_segment))
        copy_box(slot, get_sources(segment, box_in_segment * tiling.box_size, tiling.box_size))

    for slot in range(tiling.boxes_per_tile):
        box = tile_index * tiling.boxes_per_tile + slot
        if tiling.operand.has_ones_channel and slot == tiling.box_count % tiling.boxes_per_tile:
            lax.cond(box == tiling.box_count, partial(copy_box, slot, ones_refs), partial(copy_data_box, slot, box))
        else:
            copy_data_box(slot, box)


def _gemm_kernel(
    plan: GemmPlan,
    slice_x: SliceBox,
    split_length: int,
    x_refs: _ComponentRefs,
    dy_refs: _ComponentRefs,
    ones_ref: Any,
    partials_ref: Any,
    pipeline: Pipeline,
) -> None:
    conv, tile = plan.conv, plan.tile
    split, group, lhs_tile, rhs_tile = unravel(lax.axis_index("program"), (partials_ref.shape[0], *plan.tile_counts))
    k_tile_count = jnp.minimum(plan.k_tile_count - split * split_length, split_length)
    warpgroup = lax.axis_index("warpgroup")

    def load_block(index: jax.Array, copy_lhs: CopyBox, copy_rhs: CopyBox) -> None:
        batch_block_count = ceil_div(conv.batch_size, plan.batch_block)
        global_index = split * split_length * plan.blocks_per_k_tile + index
        batch_block_index, row, column = unravel(global_index, (batch_block_count, *conv.output_size))
        block = BlockCoordinates(group, batch_block_index, row, column, in_bounds=batch_block_index < batch_block_count)

        def bind_refs(slice_ref: SliceBox, refs: _ComponentRefs) -> Callable[..., _ComponentRefs]:
            return lambda *box: [slice_ref(ref, block, *box) for ref in refs]

        get_x, get_dy = bind_refs(slice_x, x_refs), bind_refs(partial(_slice_dy, plan), dy_refs)
        get_lhs, get_rhs = _order_operands(tile, get_x, get_dy)
        ones_refs = [ones_ref.at[component] for component in range(len(x_refs))]
        _copy_tile(tile.lhs, lhs_tile, copy_lhs, get_lhs, ones_refs)
        _copy_tile(tile.rhs, rhs_tile, copy_rhs, get_rhs, ones_refs)

    def run_producer() -> None:
        if tile.needs_register_reallocation:
            plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
        run_producer_loop(plan, pipeline, k_tile_count, load_block)

    def run_consumer() -> None:
        if tile.needs_register_reallocation:
            plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
        m_tiles = [warpgroup * tile.m_tiles_per_consumer + offset for offset in range(tile.m_tiles_per_consumer)]
        subtiles = list(itertools.product(m_tiles, range(tile.rhs.boxes_per_tile)))
        totals = run_consumer_loop(plan, pipeline, k_tile_count, subtiles)
        for (m_tile, box), total in zip(subtiles, totals, strict=True):
            columns = pl.ds((rhs_tile * tile.rhs.boxes_per_tile + box) * tile.rhs.box_size, tile.rhs.box_size)
            store_unoptimized(partials_ref.at[split, group, lhs_tile, pl.ds(m_tile * WGMMA_M, WGMMA_M), columns], total)

    lax.cond(warpgroup < tile.consumer_count, run_consumer, run_producer)


def _reduce_partial_sums(partials: jax.Array, plan: GemmPlan, x_tiling: OperandTiling) -> Gradients:
    conv, tile, x = plan.conv, plan.tile, x_tiling.operand
    totals = partials[..., : tile.lhs.tile_channels, :].sum(0).reshape(conv.groups, -1, partials.shape[-1])
    totals = (totals if tile.x_is_lhs else totals.mT)[..., : conv.group_out_channels]
    bias_row = x_tiling.box_count * x_tiling.box_size
    dw = totals[:, :bias_row].reshape(conv.groups, x.segment_count, -1, conv.group_out_channels)
    return dw[:, :, : x.segment_length], totals[:, bias_row].reshape(-1) if x.has_ones_channel else None


def run_implicit_gemm(x: jax.Array, dy: jax.Array, plan: GemmPlan, slice_x: SliceBox) -> Gradients:
    """Returns dw as (groups, segment_count, segment_length, group_out_channels), and db if `plan` has a ones channel.

    `x` is already packed in the layout that `slice_x` indexes, and `dy` is channels last.
    """
    tile, mma, split_length = plan.tile, plan.mma_format, plan.choose_split_length()
    grid_shape = (ceil_div(plan.k_tile_count, split_length), *plan.tile_counts)
    x_tiling, _ = _order_operands(tile, tile.lhs, tile.rhs)
    box_size = x_tiling.box_size
    box_shape = (box_size, plan.batch_block) if x_tiling.operand.batch_last else (plan.batch_block, box_size)
    ones = pad_to_shape(jnp.ones((1, *box_shape), mma.dtype), (mma.component_count, *box_shape))

    def weight_grad_kernel(*refs: Any) -> None:
        _gemm_kernel(plan, slice_x, split_length, *refs)

    partials = plgpu.kernel(
        weight_grad_kernel,
        out_type=jax.ShapeDtypeStruct((*grid_shape[:3], tile.m, grid_shape[3] * tile.n), jnp.float32),
        scratch_types=[make_scratch_types(plan)],
        grid=(math.prod(grid_shape),),
        grid_names=("program",),
        num_threads=tile.consumer_count + 1,
        thread_name="warpgroup",
    )(convert_to_components(x, mma), convert_to_components(pack_operand(dy, plan), mma), ones)
    return _reduce_partial_sums(partials, plan, x_tiling)
