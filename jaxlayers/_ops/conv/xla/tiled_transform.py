"""What Winograd's algorithm and the Fourier transform share.

Both tile the output, and transform x, w and y to a set of points with one constant matrix for each array and axis. At
each point the conv is a matmul over the channels, and there are fewer points than a tile's outputs times its taps.
Every value of a tile is mixed with every other, so "auto" selects neither.
"""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlayers._dispatch.implementation import Implementation
from jaxlayers._ops.conv.descriptor import OPERAND_ROLES, ConvDescriptor, Role
from jaxlayers._ops.conv.views import fold_dilation, fold_stride
from jaxlayers._ops.conv.xla.blocking import make_blocked_implementation
from jaxlayers._ops.conv.xla.decomposition import contract_operands, use_view
from jaxlayers._ops.conv.xla.windows import accumulate_taps, gather_windows

# One axis's matrices X, W and Y, each of shape (points, the array's length in a tile). Within a tile,
# `sum of x[o + k] * w[k] * y[o]` equals `sum of (X @ x) * (W @ w) * (Y @ y)`.
Transform = dict[Role, np.ndarray]

# The batch, points, tiles, groups, and a group's inputs and outputs.
_SUBSCRIPTS: dict[Role, str] = {"x": "bqtgi", "w": "qigo", "y": "bqtgo"}


def make_transform_implementation(
    name: str, make_transform: Callable[[int, int], Transform], *, max_taps: int
) -> Implementation[ConvDescriptor]:
    """`make_transform` takes one axis's tap count and output size, in a conv of stride 1 and dilation 1."""

    def make_transforms(conv: ConvDescriptor) -> list[Transform]:
        return list(map(make_transform, conv.kernel_shape, conv.output_shape))

    def convolve_folded(conv: ConvDescriptor, lhs: Array, rhs: Array) -> Array:
        # The transforms amplify rounding errors, so an accelerator's reduced precision is not enough.
        return _convolve_tiles(make_transforms(conv), conv.replace(precision=lax.Precision.HIGHEST), lhs, rhs)

    def count_workspace(conv: ConvDescriptor) -> int:
        """Counts the transformed x and y, and a copy of each."""
        folded = fold_dilation(fold_stride(conv).conv).conv
        expansion = math.prod(len(axis["y"]) / axis["y"].shape[1] for axis in make_transforms(folded))
        return math.ceil(2 * expansion * (folded.input_channels + folded.output_channels))

    def check_support(conv: ConvDescriptor) -> str | None:
        if max(fold_stride(conv).conv.kernel_shape) > max_taps:
            return f"needs at most {max_taps} taps on each axis, for each phase of the stride"
        return None

    return make_blocked_implementation(
        name,
        use_view(fold_stride, use_view(fold_dilation, convolve_folded)),
        count_workspace=count_workspace,
        estimate_cost=None,
        check_support=check_support,
        is_automatic=lambda conv, target: False,
    )


def _convolve_tiles(transforms: Sequence[Transform], conv: ConvDescriptor, lhs: Array, rhs: Array) -> Array:
    role, rank = conv.result_role, conv.rank

    def transform_operand(role: Role, array: Array) -> Array:
        matrices = [axis[role] for axis in transforms]
        channels = (conv.group_count, array.shape[-1] // conv.group_count)
        if role == "w":
            return _multiply_each_axis(array[None], matrices).reshape(-1, conv.group_inputs, *channels)
        tiles = gather_windows(_describe_tiles(conv, role, transforms), array)
        tiles = jnp.moveaxis(tiles, range(rank + 1, 2 * rank + 1), range(1, rank + 1))  # position in the tile first
        points = _multiply_each_axis(tiles, matrices)
        return points.reshape(*points.shape[:2], -1, *channels)

    points = contract_operands(conv, _SUBSCRIPTS, *map(transform_operand, OPERAND_ROLES[role], (lhs, rhs)))
    output_matrices = [axis[role].T for axis in transforms]
    if role == "w":
        return _multiply_each_axis(points[None], output_matrices).reshape(conv.get_shape("w"))
    tiles = _multiply_each_axis(points, output_matrices)
    return accumulate_taps(_describe_tiles(conv, role, transforms), lambda position: tiles[:, position], conv.dtype)


def _describe_tiles(conv: ConvDescriptor, role: Role, transforms: Sequence[Transform]) -> ConvDescriptor:
    """Returns a conv whose image is the array `role` of the unpadded `conv`, and whose windows are its tiles."""
    stride = tuple(axis["y"].shape[1] for axis in transforms)
    return conv.replace(
        group_inputs=conv.group_inputs if role == "x" else conv.group_outputs,
        image_shape=conv.get_shape(role)[1:-1],
        kernel_shape=tuple(axis[role].shape[1] for axis in transforms),
        stride=stride,
        padding=tuple((0, -size % step) for size, step in zip(conv.output_shape, stride, strict=True)),
    )


def _multiply_each_axis(array: Array, matrices: Sequence[np.ndarray]) -> Array:
    """Applies `matrices` along the axes after the batch. Returns shape (batch, all those axes, the remaining axes)."""
    batch_size, point_count = array.shape[0], 1
    for matrix in matrices:
        stacked = jnp.broadcast_to(matrix.astype(array.dtype), (batch_size, point_count, *matrix.shape))
        array = array.reshape(batch_size, point_count, matrix.shape[1], -1)
        array = jnp.matmul(stacked, array, precision=lax.Precision.HIGHEST)
        point_count *= len(matrix)
    return array.reshape(batch_size, point_count, -1)
