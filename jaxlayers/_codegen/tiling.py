"""Tiles an index space into blocks, and loops over blocks and positions."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from jaxlayers._codegen.control_flow import loop
from jaxlayers._codegen.shapes import Shape, count_elements, select_axes
from jaxlayers._codegen.values import Int, Position, is_equal, minimum, where
from jaxlayers._core.integers import ceil_div

_MAX_UNROLLED_LENGTH = 3


class BlockSlice(NamedTuple):
    """A block of an index space. `a | b` has the axes of both, and on a common axis the range of `b`."""

    origin: Position
    size: Position

    def __or__(self, other: "BlockSlice") -> "BlockSlice":
        return BlockSlice({**self.origin, **other.origin}, {**self.size, **other.size})


class Grid:
    """Blocks of shape `block` that cover `axes` of `sizes`. The last block on an axis may be partial."""

    def __init__(self, sizes: Shape, block: Shape, axes: Iterable[str]) -> None:
        self.sizes = select_axes(sizes, axes)
        self.block_shape = select_axes(block, self.sizes)
        self.block_counts = {axis: ceil_div(size, block[axis]) for axis, size in self.sizes.items()}
        self.block_count = count_elements(self.block_counts)
        self._remainders = {axis: size % block[axis] for axis, size in self.sizes.items() if size % block[axis]}

    def get_block(self, index: Int) -> BlockSlice:
        shape = self.block_shape
        origin = {axis: at * shape[axis] for axis, at in unravel_index(index, self.block_counts).items()}
        clipped = {axis: minimum(self.sizes[axis] - origin[axis], shape[axis]) for axis in self._remainders}
        return BlockSlice(origin, {**shape, **clipped})

    def loop_blocks(self) -> Iterator[BlockSlice]:
        for index in loop(self.block_count):
            yield self.get_block(index)

    def list_block_shapes(self) -> list[Shape]:
        """Returns every distinct block shape, starting with the full one."""
        options = [(self.block_shape[axis], remainder) for axis, remainder in self._remainders.items()]
        clipped = (dict(zip(self._remainders, sizes, strict=True)) for sizes in itertools.product(*options))
        return [self.block_shape | sizes for sizes in clipped]

    def get_shape_index(self, block: BlockSlice) -> Int:
        """Returns the index of the block's shape in `list_block_shapes`."""
        index: Int = 0
        for axis in self._remainders:
            index = 2 * index + where(is_equal(block.size[axis], self.block_shape[axis]), 0, 1)
        return index


def unravel_index(index: Int, shape: Shape) -> dict[str, Int]:
    """Converts a row-major flat `index` to a position. The outermost axis does not wrap around."""
    position, stride, is_outermost = {}, count_elements(shape), True
    for axis, size in shape.items():
        stride //= size
        position[axis] = 0 if size == 1 else index // stride if is_outermost else index // stride % size
        is_outermost = is_outermost and size == 1
    return position


def loop_positions(ranges: Mapping[str, tuple[Int, Int]], *, unrolled: bool = False) -> Iterator[Position]:
    """Emits a loop nest over each axis's (start, length). If `unrolled`, a short innermost loop is unrolled."""
    if not ranges:
        yield {}
        return
    (axis, (start, length)), *inner = ranges.items()
    indices: Iterable[Int] = loop(length)
    if unrolled and not inner and isinstance(length, int) and length <= _MAX_UNROLLED_LENGTH:
        indices = range(length)
    for index in indices:
        yield from ({axis: start + index, **position} for position in loop_positions(dict(inner), unrolled=unrolled))
