"""Plans the GEMM kernel: its operand format, its K tiles and its split-K partitioning."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels.conv_descriptor import ConvDescriptor
from pallas_kernels.gpu.common import SM_COUNT
from pallas_kernels.gpu.weight_grad.gemm.tile_config import (
    K_TILE_BYTES,
    SMEM_TILE_ROWS,
    Operand,
    TileConfig,
    choose_tile,
)
from pallas_kernels.tiling import ceil_div, round_up

_PROGRAM_OVERHEAD_K_TILES = 16  # the fixed cost of a program, in mainloop iterations
_MAX_K_PADDING_RATIO = 1.04


class MmaFormat(NamedTuple):
    """The tensor cores' input format: each operand is the sum of `component_count` arrays of `dtype`."""

    dtype: np.dtype
    component_count: int

    @classmethod
    def from_conv(cls, conv: ConvDescriptor) -> "MmaFormat":
        """Returns the format for `conv`. float32 uses tf32, or at the highest precision 3 x bfloat16 (all 24 bits)."""
        if conv.dtype.itemsize == 4 and conv.highest_precision:
            return cls(np.dtype(jnp.bfloat16), component_count=3)
        return cls(conv.dtype, component_count=1)

    @property
    def is_tf32(self) -> bool:
        """Whether the operands are tf32. They must then have the batch last: wgmma transposes only 16-bit operands."""
        return self.dtype.itemsize == 4

    @property
    def tile_k(self) -> int:
        """The number of (image, pixel) pairs that one mainloop iteration contracts."""
        return K_TILE_BYTES // self.dtype.itemsize

    @property
    def component_pairs(self) -> list[tuple[int, int]]:
        """The (lhs, rhs) component indices to multiply. The other products are below float32 rounding error."""
        return [(i, j) for i in range(self.component_count) for j in range(self.component_count - i)]


class GemmPlan(NamedTuple):
    """A tiled GEMM. One TMA copy loads `batch_block` images at one pixel, and one or more such blocks form a K tile."""

    conv: ConvDescriptor
    tile: TileConfig
    batch_block: int

    @property
    def mma_format(self) -> MmaFormat:
        return MmaFormat.from_conv(self.conv)

    @property
    def tile_counts(self) -> tuple[int, int, int]:
        return self.conv.groups, self.tile.lhs.tile_count, self.tile.rhs.tile_count

    @property
    def blocks_per_k_tile(self) -> int:
        return self.mma_format.tile_k // self.batch_block

    @property
    def k_tile_count(self) -> int:
        reduction_size = round_up(self.conv.batch_size, self.batch_block) * math.prod(self.conv.output_size)
        return ceil_div(reduction_size, self.mma_format.tile_k)

    def choose_split_length(self) -> int:
        """Returns the number of K tiles per split-K program, chosen so that the programs fill whole waves of SMs."""
        k_tile_count, output_tile_count = self.k_tile_count, math.prod(self.tile_counts)

        def estimate_duration(split_length: int) -> int:
            wave_count = ceil_div(output_tile_count * ceil_div(k_tile_count, split_length), SM_COUNT)
            return wave_count * (split_length + _PROGRAM_OVERHEAD_K_TILES)

        min_length = min(_PROGRAM_OVERHEAD_K_TILES, k_tile_count)
        lengths = (max(min_length, ceil_div(k_tile_count, split_count)) for split_count in range(1, 2 * SM_COUNT + 1))
        return min(lengths, key=estimate_duration)


def make_gemm_plan(conv: ConvDescriptor, x: Operand, *, max_tile_size: int) -> GemmPlan:
    mma = MmaFormat.from_conv(conv)
    dy = Operand(segment_count=1, segment_length=conv.group_out_channels, batch_last=mma.is_tf32)
    tile = choose_tile(
        x, dy, itemsize=mma.dtype.itemsize, component_count=mma.component_count, max_tile_size=max_tile_size
    )
    plan = GemmPlan(conv, tile, batch_block=mma.tile_k)
    if x.batch_last:
        return plan
    # Use the largest batch block that adds little zero padding to the batch.
    max_k_tile_count = _MAX_K_PADDING_RATIO * plan._replace(batch_block=SMEM_TILE_ROWS).k_tile_count
    while plan.k_tile_count > max_k_tile_count:
        plan = plan._replace(batch_block=plan.batch_block // 2)
    return plan
