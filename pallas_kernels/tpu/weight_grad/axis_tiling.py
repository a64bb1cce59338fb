"""Tiles one axis of a convolution, and locates each block's window of x without a padded copy of x.

Mosaic cannot start a block before the first element of an array. Each grid step therefore loads an in-bounds range of x
and copies it to a scratch buffer with a margin at each end. A tap may read the margins, and then masks those values.
"""

import dataclasses
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.tiling import ceil_div, round_up
from pallas_kernels.tpu.common import SUBLANES


@dataclasses.dataclass(frozen=True, kw_only=True)
class AxisTiling:
    """The tiling of the batch, row or column axis. A grid step covers `output_block` outputs and `tap_block` taps."""

    input_size: int
    output_size: int
    output_block: int
    kernel_size: int = 1
    tap_block: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    load_alignment: int = 1

    @cached_property
    def block_count(self) -> int:
        return ceil_div(self.output_size, self.output_block)

    @cached_property
    def tap_tile_count(self) -> int:
        return ceil_div(self.kernel_size, self.tap_block)

    @cached_property
    def window_size(self) -> int:
        """The length of padded x that one grid step reads."""
        return (self.output_block - 1) * self.stride + (self.tap_block - 1) * self.dilation + 1

    @cached_property
    def load_size(self) -> int:
        """The length of a load, which covers the window at any offset from an aligned index."""
        return min(self.input_size, round_up(self.window_size + self.load_alignment - 1, self.load_alignment))

    @cached_property
    def max_load_start(self) -> int:
        return round_up(self.input_size - self.load_size, self.load_alignment)

    @cached_property
    def low_margin(self) -> int:
        """The offset of the loaded range in the scratch buffer. A window that starts earlier contains only padding."""
        margin = min(max(self.padding, 0), self.window_size)
        return margin if self.load_alignment == 1 else round_up(margin, SUBLANES)

    @cached_property
    def scratch_size(self) -> int:
        last_window_end = self.get_window_start(self.tap_tile_count - 1, self.block_count - 1) + self.window_size
        high_margin = min(max(last_window_end - (self.max_load_start + self.load_size), 0), self.window_size)
        return max(self.low_margin + self.load_size + high_margin, self.window_size)

    @property
    def input_block_dim(self) -> pl.Element:
        return pl.Element(self.load_size, (0, self.max_load_start + self.load_size - self.input_size))

    def get_window_start(self, tap_tile: Any, block_index: Any) -> Any:
        """Returns the index in x where the window of `tap_tile` and `block_index` starts. Padding is out of bounds."""
        window_stride = self.output_block * self.stride
        return block_index * window_stride + tap_tile * (self.tap_block * self.dilation) - self.padding

    def get_load_start(self, window_start: jax.Array) -> jax.Array:
        """Returns the aligned index in x where the load for `window_start` starts."""
        # The multiplication comes last so that Mosaic can prove the alignment.
        return (
            lax.div(jnp.clip(window_start, 0, self.max_load_start), np.int32(self.load_alignment)) * self.load_alignment
        )

    def get_scratch_slice(self, window_start: jax.Array, tap: jax.Array | int) -> Any:
        """Returns the slice of the scratch buffer that `tap` reads in the window at `window_start`."""
        offset = window_start - self.get_load_start(window_start) + self.low_margin
        origin = jnp.clip(offset, 0, self.scratch_size - self.window_size)
        return pl.ds(origin + tap * self.dilation, self.output_block, stride=self.stride)

    def mask_out_of_bounds(
        self, values: jax.Array, axis: int, window_start: jax.Array, tap: jax.Array | int, block_index: jax.Array
    ) -> jax.Array:
        """Zeros the `values` that `tap` read from padding or for out-of-bounds outputs, since they may be NaN."""
        max_input_index = (self.output_size - 1) * self.stride + (self.kernel_size - 1) * self.dilation - self.padding
        if self.padding <= 0 and max_input_index < self.input_size and self.output_size % self.output_block == 0:
            return values
        origin = window_start + tap * self.dilation
        end = jnp.minimum(origin + (self.output_size - block_index * self.output_block) * self.stride, self.input_size)
        input_index = origin + lax.broadcasted_iota(jnp.int32, values.shape, axis) * self.stride
        return jnp.where((input_index >= 0) & (input_index < end), values, 0)
