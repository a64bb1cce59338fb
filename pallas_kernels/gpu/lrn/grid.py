"""The descriptor, thread layout and grid launch that the two GPU LRN kernels share."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.common import MAX_VECTOR_BYTES, WARP_SIZE
from pallas_kernels.tiling import unravel


class LrnDescriptor(NamedTuple):
    """An LRN over arrays of shape (outer_size, channel_count, inner_size)."""

    outer_size: int
    channel_count: int
    inner_size: int
    itemsize: int
    halo: int  # see window_sums.get_halo_size
    radius: int  # see window_sums.get_window_radius

    @property
    def max_vector_size(self) -> int:
        """The number of elements in the widest load."""
        return MAX_VECTOR_BYTES // self.itemsize


def make_row_major_layout(tile_shape: tuple[int, ...], vector_size: int) -> Any:
    """Returns the layout that assigns each tile to the threads in row-major order, `vector_size` elements per thread.

    The middle axes of `tile_shape` must be 1. `WG_STRIDED` is similar, but JAX 0.11.2 cannot store that layout to rows
    with an odd stride.
    """
    rank, column_count = len(tile_shape), min(tile_shape[-1], WARP_SIZE * vector_size)
    warp_tile_shape = (WARP_SIZE * vector_size // column_count, *tile_shape[1:-1], column_count)
    warp_dims, lane_dims = tuple(range(-2 * rank - 1, -rank - 1)), tuple(range(-rank - 1, -1))
    tiling = plgpu.Tiling((tile_shape, warp_tile_shape, (vector_size,)))
    layout = mgpu.TiledLayout(tiling, warp_dims, lane_dims, vector_dim=-1, _check_canonical=False).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def _visit_block_starts(program: jax.Array, size: int, block_size: int, body: Callable[[jax.Array], None]) -> None:
    """Calls `body` with the start index of each block that `program` owns along an axis of length `size`.

    The remainder block overlaps the last full block, so one program processes both to avoid a write race.
    """
    if size % block_size == 0:
        return body(program * block_size)
    count = jnp.where(program == size // block_size - 1, np.int32(2), np.int32(1))
    lax.fori_loop(
        np.int32(0), count, lambda i, _: body(jnp.minimum((program + i) * block_size, size - block_size)), None
    )


def launch_over_blocks(
    body: Callable[..., None],
    arrays: Sequence[jax.Array],
    block_shape: Sequence[int],
    scratch_types: Sequence[Any] = (),
) -> jax.Array:
    """Returns an array with the shape and dtype of `arrays[0]`, of which `body(refs, *origin)` writes one block.

    `refs` holds the inputs, the output and the scratch buffers. `block_shape` must not exceed the array's shape, and
    every block is in bounds.
    """
    shape = arrays[0].shape
    grid_shape = [size // block_size for size, block_size in zip(shape, block_shape, strict=True)]

    def lrn_kernel(*refs: Any) -> None:
        program = unravel(lax.axis_index("block"), grid_shape)

        def visit_next_axis(*origin: jax.Array) -> None:
            axis = len(origin)
            if axis == len(shape):
                return body(refs, *origin)
            _visit_block_starts(program[axis], shape[axis], block_shape[axis], partial(visit_next_axis, *origin))

        visit_next_axis()

    return plgpu.kernel(
        lrn_kernel,
        out_type=jax.ShapeDtypeStruct(shape, arrays[0].dtype),
        scratch_types=list(scratch_types),
        # Hardware exp and log are accurate to a few ulps, and exact ones would make the kernel compute-bound.
        compiler_params=plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane),
        grid=(math.prod(grid_shape),),
        grid_names=("block",),
    )(*arrays)
