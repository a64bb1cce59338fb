"""The weight gradient of a dense or grouped convolution on GPU: an implicit GEMM, with no im2col buffer."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.conv_descriptor import ConvDescriptor, Gradients
from pallas_kernels.gpu.common import get_conv_unsupported_reason
from pallas_kernels.gpu.weight_grad.gemm import space_to_batch
from pallas_kernels.gpu.weight_grad.gemm.kernel import run_implicit_gemm
from pallas_kernels.gpu.weight_grad.gemm.operands import BlockCoordinates, pack_operand, slice_box
from pallas_kernels.gpu.weight_grad.gemm.plan import GemmPlan, MmaFormat, make_gemm_plan
from pallas_kernels.gpu.weight_grad.gemm.tile_config import MAX_TILE_SIZES, SMEM_TILE_ROWS, WGMMA_M, Operand
from pallas_kernels.tiling import list_divisors, unravel

BLOCKS = MAX_TILE_SIZES


def get_unsupported_reason(conv: ConvDescriptor) -> str | None:
    return get_conv_unsupported_reason(conv, needs_wgmma=True)


def _merge_small_groups(conv: ConvDescriptor) -> ConvDescriptor:
    """Merges groups of `conv` that fit in one wgmma M tile together. The caller discards the cross-group products."""

    def fits_m_tile(count: int) -> bool:
        return count == 1 or count * conv.group_in_channels <= WGMMA_M

    def is_aligned(count: int) -> bool:
        return all(count * size % SMEM_TILE_ROWS == 0 for size in (conv.group_in_channels, conv.group_out_channels))

    merge_count = max(filter(fits_m_tile, list_divisors(conv.groups)), key=lambda count: (is_aligned(count), count))
    return dataclasses.replace(conv, groups=conv.groups // merge_count)


def make_plan(conv: ConvDescriptor, *, bias: bool, blocks: str) -> GemmPlan:
    mma = MmaFormat.from_conv(conv)
    conv = space_to_batch.choose_split(_merge_small_groups(conv), mma.tile_k if mma.is_tf32 else SMEM_TILE_ROWS)
    x = Operand(conv.tap_count, conv.group_in_channels, batch_last=mma.is_tf32, has_ones_channel=bias)
    return make_gemm_plan(conv, x, max_tile_size=BLOCKS[blocks])


def _slice_x(plan: GemmPlan, x_ref: Any, block: BlockCoordinates, tap: jax.Array, start: jax.Array, size: int) -> Any:
    conv = plan.conv
    height, width = conv.input_size
    tap_row, tap_column = unravel(tap, conv.kernel_size)
    row, column = conv.get_input_index(0, block.row, tap_row), conv.get_input_index(1, block.column, tap_column)
    in_bounds = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    block = block._replace(in_bounds=block.in_bounds & in_bounds)
    return slice_box(x_ref, plan, block, row * width + column, pl.ds(start, size))


def compute_weight_grad(
    x: jax.Array, dy: jax.Array, conv: ConvDescriptor, *, bias: bool, blocks: str = "large"
) -> Gradients:
    plan = make_plan(conv, bias=bias, blocks=blocks)
    x, dy = space_to_batch.split_operands(x, dy, conv, plan.conv)
    dw, db = run_implicit_gemm(pack_operand(x, plan), dy, plan, partial(_slice_x, plan))
    groups, merge_count = plan.conv.groups, conv.groups // plan.conv.groups
    dw = dw.reshape(groups, conv.tap_count, merge_count, conv.group_in_channels, merge_count, conv.group_out_channels)
    dw = jnp.diagonal(dw, axis1=2, axis2=4).transpose(1, 2, 0, 4, 3)
    return dw.reshape(*conv.kernel_size, conv.group_in_channels, conv.out_channels), db
