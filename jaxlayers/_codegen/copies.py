"""Elementwise loops, copies and fills of a block, between any layouts and dtypes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxlayers._codegen.control_flow import loop, loop_chunks, when
from jaxlayers._codegen.emitter import get_emitter
from jaxlayers._codegen.memory import Ref, allocate_scratch
from jaxlayers._codegen.shapes import Shape
from jaxlayers._codegen.values import Int, Position, Vector, minimum, shuffle_lanes, splat

# Unrolling by this many vectors hides the loop's own instructions.
VECTORS_PER_GROUP = 4
# Shuffles are cheapest within a 128-bit part of a vector.
_SUBVECTOR_LANES = 4

# One vector's address in each array, and its count of valid lanes.
VectorRefs = tuple[Sequence[Ref], Int]


class _Axis(NamedTuple):
    size: Int
    strides: tuple[int, ...]  # in each array

    def offset_arrays(self, arrays: Sequence[Ref], index: Int) -> list[Ref]:
        return [array.offset_by(index * stride) for array, stride in zip(arrays, self.strides, strict=True)]


def _merge_axes(sizes: Position, arrays: Sequence[Ref]) -> list[_Axis]:
    """Returns the axes in the last array's memory order, merging neighbours that are contiguous in every array."""
    axes = [_Axis(size, tuple(array.strides.get(name, 0) for array in arrays)) for name, size in sizes.items()]
    merged: list[_Axis] = []
    for axis in sorted(axes, key=lambda axis: axis.strides[::-1]):
        if isinstance(axis.size, int) and axis.size == 1:
            continue
        inner = merged[0] if merged else None
        if inner and isinstance(inner.size, int) and axis.strides == tuple(inner.size * s for s in inner.strides):
            merged[0] = _Axis(axis.size * inner.size, inner.strides)
        else:
            merged.insert(0, axis)
    return merged


def _split_contiguous_axis(sizes: Position, arrays: Sequence[Ref]) -> tuple[list[_Axis], Int]:
    """Returns the outer axes, and the length of the axis that has stride 1 in every array, or 1 if there is none."""
    axes = _merge_axes(sizes, arrays)
    contiguous = next((axis for axis in axes if set(axis.strides) == {1}), None)
    return [axis for axis in axes if axis is not contiguous], contiguous.size if contiguous else 1


def _loop_axes(axes: Sequence[_Axis], arrays: Sequence[Ref]) -> Iterator[Sequence[Ref]]:
    if not axes:
        yield arrays
        return
    for index in loop(axes[0].size):
        yield from _loop_axes(axes[1:], axes[0].offset_arrays(arrays, index))


def loop_vector_groups(sizes: Position, *arrays: Ref) -> Iterator[list[VectorRefs]]:
    """Loops over a block of `sizes`, yielding up to `VECTORS_PER_GROUP` vectors at a time.

    If the arrays have no contiguous axis in common, each vector holds one element.
    """
    (outer_axes, row_length), lane_count = _split_contiguous_axis(sizes, arrays), get_emitter().lane_count
    for rows in _loop_axes(outer_axes, arrays):
        for group_start, size in loop_chunks(row_length, VECTORS_PER_GROUP * lane_count):
            for start, length in [(0, size)] if isinstance(size, int) else loop_chunks(size, lane_count):
                refs = [row.offset_by(group_start + start) for row in rows]
                offsets = range(0, length, lane_count) if isinstance(length, int) else [0]
                yield [([ref.offset_by(offset) for ref in refs], length - offset) for offset in offsets]


def loop_vectors(sizes: Position, *arrays: Ref) -> Iterator[VectorRefs]:
    """Like `loop_vector_groups`, but yields one vector at a time."""
    for group in loop_vector_groups(sizes, *arrays):
        yield from group


def _loop_overlapping_vectors(sizes: Position, *arrays: Ref) -> Iterator[VectorRefs]:
    """Like `loop_vectors`, for idempotent work. A row's last vector overlaps the previous one, since masks are slow."""
    (outer_axes, row_length), lane_count = _split_contiguous_axis(sizes, arrays), get_emitter().lane_count
    if isinstance(row_length, int):
        yield from loop_vectors(sizes, *arrays)
        return
    for rows in _loop_axes(outer_axes, arrays):
        with when(row_length < lane_count):
            yield rows, row_length
        with when(row_length > lane_count - 1):
            for start in loop(row_length - lane_count, step=lane_count):
                yield [row.offset_by(start) for row in rows], lane_count
            yield [row.offset_by(row_length - lane_count) for row in rows], lane_count


def fill_zeros(target: Ref, sizes: Position) -> None:
    for (ref,), count in _loop_overlapping_vectors(sizes, target):
        ref.store(splat(0), count)


def allocate_zeros(shape: Shape, *padded_axes: str) -> Ref:
    array = allocate_scratch(shape, *padded_axes)
    fill_zeros(array, shape)
    return array


def copy_block(target: Ref, source: Ref, sizes: Position) -> None:
    """Copies a block of `sizes`, transposing if necessary. It accesses no element outside the block."""
    axes, lane_count = _merge_axes(sizes, (target, source)), get_emitter().lane_count
    store_axis, load_axis = (next((axis for axis in axes if axis.strides[side] == 1), None) for side in range(2))
    if store_axis is None or load_axis is None or store_axis is load_axis:
        for (target_ref, source_ref), count in _loop_overlapping_vectors(sizes, target, source):
            target_ref.store(source_ref.load(count), count)
        return
    # The array with the larger pitch is traversed along its rows, `lane_count` rows at a time.
    target_pitch, source_pitch = load_axis.strides[0], store_axis.strides[1]
    major, minor = (store_axis, load_axis) if source_pitch > target_pitch else (load_axis, store_axis)
    other_axes = [axis for axis in axes if axis is not major and axis is not minor]
    outer_axes = [axis for axis in other_axes if max(axis.strides) > max(major.strides)]
    inner_axes = [axis for axis in other_axes if max(axis.strides) <= max(major.strides)]
    target, source = target.view({"column": target_pitch}), source.view({"row": source_pitch})
    for origins in _loop_axes(outer_axes, (target, source)):
        for major_start, major_count in loop_chunks(major.size, lane_count):
            for rows in _loop_axes(inner_axes, major.offset_arrays(origins, major_start)):
                for minor_start, minor_count in loop_chunks(minor.size, lane_count):
                    target_ref, source_ref = minor.offset_arrays(rows, minor_start)
                    counts = (major_count, minor_count) if major is store_axis else (minor_count, major_count)
                    _transpose_tile(target_ref, source_ref, *counts)


def _transpose_tile(target: Ref, source: Ref, row_count: Int, column_count: Int) -> None:
    """Transposes a tile of at most `lane_count` rows and columns."""
    lane_count = get_emitter().lane_count
    if isinstance(row_count, int):
        rows = [source.at(row=row).load(column_count) for row in range(row_count)]
        rows += [splat(0)] * (lane_count - row_count)
    else:
        last_row: Int = row_count - 1
        rows = [source.at(row=minimum(row, last_row)).load(column_count) for row in range(lane_count)]
    for column, value in enumerate(_transpose_vectors(rows)):
        if (is_valid := column_count > column) is not False:
            with when(is_valid):
                target.at(column=column).store(value, row_count)


def _transpose_vectors(rows: list[Vector]) -> list[Vector]:
    """Transposes each 4x4 submatrix in place, and then the matrix of those submatrices."""
    lane_count, size = len(rows), _SUBVECTOR_LANES
    bands = [_transpose_units(rows[start : start + size], 1, size) for start in range(0, lane_count, size)]
    columns = [_transpose_units(list(vectors), size, lane_count) for vectors in zip(*bands, strict=True)]
    return [columns[lane % size][lane // size] for lane in range(lane_count)]


def _transpose_units(rows: list[Vector], unit: int, span: int) -> list[Vector]:
    """Within every `span` lanes of `rows`, transposes the square matrix whose elements have `unit` lanes each."""
    lane_count, half = get_emitter().lane_count, len(rows) // 2

    def interleave_units(first: Vector, second: Vector, start: int) -> Vector:
        starts = (base + at for base in range(0, lane_count, span) for at in range(start, start + span // 2, unit))
        indices = [side + at + lane for at in starts for side in (0, lane_count) for lane in range(unit)]
        return shuffle_lanes(first, second, indices)

    for _ in range(half.bit_length()):
        rows = [interleave_units(rows[row], rows[row + half], start) for row in range(half) for start in (0, span // 2)]
    return rows
