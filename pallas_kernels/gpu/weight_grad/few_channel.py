"""The weight gradient of a convolution with few input channels on GPU. Whole kernel rows fill the GEMM tiles."""

from typing import Any

import jax
from jax.experimental import pallas as pl

from pallas_kernels import few_channel_layout
from pallas_kernels.conv_descriptor import ConvDescriptor, Gradients
from pallas_kernels.gpu.common import get_conv_unsupported_reason
from pallas_kernels.gpu.weight_grad.gemm import space_to_batch
from pallas_kernels.gpu.weight_grad.gemm.kernel import run_implicit_gemm
from pallas_kernels.gpu.weight_grad.gemm.operands import BlockCoordinates
from pallas_kernels.gpu.weight_grad.gemm.plan import GemmPlan, MmaFormat, make_gemm_plan
from pallas_kernels.gpu.weight_grad.gemm.tile_config import MAX_TILE_SIZES, Operand

BLOCKS = {"large": MAX_TILE_SIZES["large"], "small": MAX_TILE_SIZES["small"]}


def get_unsupported_reason(conv: ConvDescriptor) -> str | None:
    return get_conv_unsupported_reason(conv, needs_wgmma=True) or few_channel_layout.get_unsupported_reason(conv)


def make_plan(conv: ConvDescriptor, *, bias: bool, blocks: str) -> GemmPlan:
    x = Operand(
        conv.kernel_size[0], few_channel_layout.get_patch_row_length(conv), batch_last=True, has_ones_channel=bias
    )
    split_conv = space_to_batch.choose_split(conv, MmaFormat.from_conv(conv).tile_k)
    return make_gemm_plan(split_conv, x, max_tile_size=BLOCKS[blocks])


def compute_weight_grad(
    x: jax.Array, dy: jax.Array, conv: ConvDescriptor, *, bias: bool, blocks: str = "large"
) -> Gradients:
    plan = make_plan(conv, bias=bias, blocks=blocks)
    x, dy = space_to_batch.split_operands(x, dy, conv, plan.conv)
    x = few_channel_layout.pack_input(x, plan.conv, plan.conv.output_size, plan.batch_block)
    batch_block_count, height, *matrix_shape = x.shape

    def slice_x(x_ref: Any, block: BlockCoordinates, tap_row: jax.Array, start: jax.Array, size: int) -> Any:
        row = block.batch_block_index * height + block.row * conv.stride[0] + tap_row * conv.dilation[0]
        return x_ref.at[row, pl.ds(block.column * few_channel_layout.get_patch_stride(conv) + start, size)]

    packed_dw, db = run_implicit_gemm(x.reshape(batch_block_count * height, *matrix_shape), dy, plan, slice_x)
    return few_channel_layout.unpack_weight_grad(packed_dw[0], conv), db
