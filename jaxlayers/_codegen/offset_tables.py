"""Tables of element offsets, with which one loop traverses a multi-dimensional index space in several arrays."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from jaxlayers._codegen.control_flow import ConstantTable, loop
from jaxlayers._codegen.shapes import Shape
from jaxlayers._codegen.values import Int


def compute_offsets(indices: Mapping[str, Sequence[int]], *strides: Shape) -> np.ndarray:
    """Returns a row for each combination of `indices`, in row-major order, with its offset under each of `strides`."""
    rows = np.zeros((1, len(strides)), np.int64)
    for axis, axis_indices in indices.items():
        offsets = np.outer(np.asarray(axis_indices, np.int64), [each.get(axis, 0) for each in strides])
        rows = (rows[:, None] + offsets).reshape(-1, len(strides))
    return rows


def make_ranges(shape: Shape) -> dict[str, Sequence[int]]:
    return {axis: range(size) for axis, size in shape.items()}


class OffsetTable(NamedTuple):
    """A range of the rows of constant columns."""

    columns: Sequence[ConstantTable]
    start: Int
    length: Int
    max_length: int
    never_empty: bool

    @classmethod
    def from_strides(cls, length: Int, max_length: int, *strides: int) -> Self:
        """Returns a table whose row n holds n times each of `strides`. `length` must be positive."""
        columns = [ConstantTable(np.arange(max_length) * stride) for stride in strides]
        return cls(columns, 0, length, max_length, never_empty=True)

    def get_row(self, index: Int) -> list[Int]:
        return [column[self.start + index] for column in self.columns]

    def loop_rows(self, *, hot: bool = False) -> Iterator[list[Int]]:
        for index in loop(self.start + self.length, start=self.start, never_empty=self.never_empty, hot=hot):
            yield [column[index] for column in self.columns]


class OffsetTableSet:
    """Offset tables, of which a kernel selects one at run time. A prefix of the first table shares its storage."""

    def __init__(self, tables: Sequence[np.ndarray]) -> None:
        self._max_length, self._never_empty = max(map(len, tables)), all(map(len, tables))
        rows, starts = tables[0], []
        for table in tables:
            is_prefix = np.array_equal(table, rows[: len(table)])
            starts.append(0 if is_prefix else len(rows))
            rows = rows if is_prefix else np.concatenate([rows, table])
        self._starts, self._lengths = ConstantTable(starts), ConstantTable([len(table) for table in tables])
        self._columns = [ConstantTable(column) for column in rows.T]

    def select_table(self, index: Int) -> OffsetTable:
        start, length = self._starts[index], self._lengths[index]
        return OffsetTable(self._columns, start, length, self._max_length, self._never_empty)
