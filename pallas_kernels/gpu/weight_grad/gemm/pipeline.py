"""The GEMM mainloop: a warp-specialized multistage pipeline in shared memory.

One producer warpgroup issues the TMA loads, and the consumer warpgroups issue the wgmmas.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.weight_grad.gemm.plan import GemmPlan
from pallas_kernels.gpu.weight_grad.gemm.tile_config import SMEM_TILE_ROWS, WGMMA_M, OperandTiling
from pallas_kernels.tiling import unravel

# Tensor cores truncate as they accumulate. At the highest precision, the accumulators are added to separate float32
# totals after this many K tiles.
_PROMOTION_INTERVAL = 8

CopyBox = Callable[[int, Sequence[Any]], None]
"""`copy_box(slot, sources)` starts the TMA loads of box `slot` of a tile, from one global slice per component."""


class Pipeline(NamedTuple):
    """The shared-memory operand buffers and the barriers, each indexed by stage."""

    lhs_smem: Any
    rhs_smem: Any
    full_barriers: Any
    empty_barriers: Any


def make_scratch_types(plan: GemmPlan) -> Pipeline:
    tile, mma = plan.tile, plan.mma_format
    swizzle = plgpu.SwizzleTransform(tile.swizzle_width * mma.dtype.itemsize)  # type: ignore[abstract]
    transforms = plgpu.TilingTransform((SMEM_TILE_ROWS, tile.swizzle_width)), swizzle  # type: ignore[abstract]

    def make_buffer_type(tiling: OperandTiling, channels: int) -> Any:
        box_size = tiling.box_size
        shape = (channels, mma.tile_k) if tiling.operand.batch_last else (channels // box_size, mma.tile_k, box_size)
        return plgpu.SMEM((tile.stage_count, mma.component_count, *shape), mma.dtype, transforms=transforms)

    copy_count = (tile.lhs.boxes_per_tile + tile.rhs.boxes_per_tile) * mma.component_count * plan.blocks_per_k_tile
    return Pipeline(
        lhs_smem=make_buffer_type(tile.lhs, tile.m),
        rhs_smem=make_buffer_type(tile.rhs, tile.n),
        full_barriers=plgpu.Barrier(num_arrivals=copy_count, num_barriers=tile.stage_count),
        empty_barriers=plgpu.Barrier(num_arrivals=tile.consumer_count, num_barriers=tile.stage_count),
    )


def run_producer_loop(
    plan: GemmPlan,
    pipeline: Pipeline,
    k_tile_count: jax.Array,
    load_block: Callable[[jax.Array, CopyBox, CopyBox], None],
) -> None:
    """Loads `k_tile_count` K tiles. `load_block(index, copy_lhs, copy_rhs)` copies all boxes of one batch block."""
    tile = plan.tile

    def produce_block(index: jax.Array, _: None) -> None:
        k_tile, block_in_tile = unravel(index, (plan.k_tile_count, plan.blocks_per_k_tile))
        stage = lax.rem(k_tile, np.int32(tile.stage_count))

        def copy_box(smem: Any, tiling: OperandTiling, slot: int, sources: Sequence[Any]) -> None:
            batch = pl.ds(block_in_tile * plan.batch_block, plan.batch_block)
            box = (pl.ds(slot * tiling.box_size, tiling.box_size),) if tiling.operand.batch_last else (slot, batch)
            for component, source in enumerate(sources):
                plgpu.copy_gmem_to_smem(source, smem.at[stage, component, *box], pipeline.full_barriers.at[stage])

        is_reusing_stage = (k_tile >= tile.stage_count) & (block_in_tile == 0)
        pl.when(is_reusing_stage)(partial(plgpu.barrier_wait, pipeline.empty_barriers.at[stage]))
        load_block(
            index, partial(copy_box, pipeline.lhs_smem, tile.lhs), partial(copy_box, pipeline.rhs_smem, tile.rhs)
        )

    lax.fori_loop(jnp.int32(0), k_tile_count * plan.blocks_per_k_tile, produce_block, None)


def _slice_wgmma_operand(
    smem: Any, tiling: OperandTiling, index: tuple[Any, ...], size: int, *, batch_last: bool
) -> Any:
    """Returns the `size` channels of `smem` at `index` = (stage, component, M tile or box), in `batch_last` order."""
    *leading_indices, subtile = index
    matrix = smem.at[*leading_indices, pl.ds(subtile * size, size) if tiling.operand.batch_last else subtile]
    return matrix if tiling.operand.batch_last == batch_last else matrix.transpose((1, 0))


def run_consumer_loop(
    plan: GemmPlan, pipeline: Pipeline, k_tile_count: jax.Array, subtiles: Sequence[tuple[jax.Array, int]]
) -> list[jax.Array]:
    """Returns the product over `k_tile_count` K tiles for each (lhs M tile, rhs box) pair in `subtiles`."""
    tile, component_pairs = plan.tile, plan.mma_format.component_pairs
    wgmma_n = tile.rhs.box_size

    def multiply_k_tile(accumulators: Sequence[Any], k_tile: jax.Array, _: None) -> None:
        stage = lax.rem(k_tile, np.int32(tile.stage_count))
        plgpu.barrier_wait(pipeline.full_barriers.at[stage])
        for i, j in component_pairs:
            for accumulator, (m_tile, box) in zip(accumulators, subtiles, strict=True):
                lhs = _slice_wgmma_operand(pipeline.lhs_smem, tile.lhs, (stage, i, m_tile), WGMMA_M, batch_last=True)
                rhs = _slice_wgmma_operand(pipeline.rhs_smem, tile.rhs, (stage, j, box), wgmma_n, batch_last=False)
                plgpu.wgmma(accumulator, lhs, rhs)
        # Leave only this K tile's wgmmas in flight, so that the previous K tile's stage can be released.
        plgpu.wgmma_wait(len(component_pairs) * len(subtiles))
        refill_k_tile = k_tile + (tile.stage_count - 1)
        empty_barrier = pipeline.empty_barriers.at[lax.rem(refill_k_tile, np.int32(tile.stage_count))]
        pl.when((k_tile > 0) & (refill_k_tile < k_tile_count))(partial(plgpu.barrier_arrive, empty_barrier))

    def accumulate_k_tiles(start: jax.Array, stop: jax.Array) -> list[jax.Array]:
        def run_mainloop(*accumulators: Any) -> list[jax.Array]:
            lax.fori_loop(start, stop, partial(multiply_k_tile, accumulators), None)
            return [accumulator[...] for accumulator in accumulators]

        return pl.run_scoped(run_mainloop, *[plgpu.ACC((WGMMA_M, wgmma_n), jnp.float32)] * len(subtiles))

    def accumulate_interval(interval: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
        start = interval * _PROMOTION_INTERVAL
        partial_sums = accumulate_k_tiles(start, jnp.minimum(start + _PROMOTION_INTERVAL, k_tile_count))
        return [total + partial_sum for total, partial_sum in zip(totals, partial_sums, strict=True)]

    if plan.mma_format.component_count == 1:
        return accumulate_k_tiles(jnp.int32(0), k_tile_count)
    zeros = plgpu.layout_cast(jnp.zeros((WGMMA_M, wgmma_n), jnp.float32), plgpu.Layout.WGMMA)
    interval_count = lax.div(k_tile_count - 1, np.int32(_PROMOTION_INTERVAL)) + 1
    return lax.fori_loop(jnp.int32(0), interval_count, accumulate_interval, [zeros] * len(subtiles))
