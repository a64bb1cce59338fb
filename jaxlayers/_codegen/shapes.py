"""Shapes and strides whose axes have names."""

import math
from collections.abc import Iterable, Mapping

from jaxlayers._core.integers import round_up

Shape = Mapping[str, int]  # also used for strides, in elements

CACHE_LINE_BYTES = 64
FLOAT_BYTES = 4  # kernels compute in float32, and scratch holds nothing else
FLOATS_PER_LINE = CACHE_LINE_BYTES // FLOAT_BYTES
# Rows of fewer cache lines than this are not padded, since they spread over the cache sets anyway.
_MIN_PADDED_LINES = 4


def count_elements(shape: Shape, axes: Iterable[str] | None = None) -> int:
    """Returns the product of the sizes of `axes`, by default of all."""
    return math.prod(shape.values() if axes is None else [shape[axis] for axis in axes])


def count_bytes(*shapes: Shape) -> int:
    """Returns the total size of float32 arrays of `shapes`."""
    return FLOAT_BYTES * sum(map(count_elements, shapes))


def select_axes(shape: Shape, axes: Iterable[str]) -> dict[str, int]:
    """Returns the sizes of `axes`, in that order."""
    return {axis: shape[axis] for axis in axes}


def sort_axes(shape: Shape, strides: Shape) -> dict[str, int]:
    """Returns `shape` with its axes in the memory order of an array with `strides`."""
    return select_axes(shape, [axis for axis in reversed(list(strides)) if axis in shape])


def compute_strides(shape: Shape, *padded_axes: str) -> dict[str, int]:
    """Returns row-major strides, innermost first. The stride of each of `padded_axes` goes through `pad_pitch`."""
    strides, stride = {}, 1
    for axis in reversed(list(shape)):
        strides[axis] = pad_pitch(stride) if axis in padded_axes else stride
        stride = strides[axis] * shape[axis]
    return strides


def pad_pitch(row_length: int) -> int:
    """Rounds `row_length` up to an odd number of cache lines, so that consecutive rows use different cache sets."""
    if row_length < _MIN_PADDED_LINES * FLOATS_PER_LINE:
        return row_length
    return round_up(row_length, FLOATS_PER_LINE) | FLOATS_PER_LINE


def compute_extent(strides: Shape, shape: Shape) -> int:
    """Returns the number of elements from an array's first to its last, padding included."""
    return 1 + sum((size - 1) * strides[axis] for axis, size in shape.items())
