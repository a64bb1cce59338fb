"""The kernel reads each operand once, in the order of its memory, and writes no term."""

import functools
import operator
from collections.abc import Sequence

from jax import Array, ShapeDtypeStruct

from jaxlayers._codegen import kernel
from jaxlayers._codegen.control_flow import Variable, loop_chunks
from jaxlayers._codegen.copies import VECTORS_PER_GROUP, fill_zeros
from jaxlayers._codegen.cpu_info import CpuInfo
from jaxlayers._codegen.lanes import reduce_lanes
from jaxlayers._codegen.memory import FLOAT32, Ref
from jaxlayers._codegen.partition import make_block_phase
from jaxlayers._codegen.shapes import Shape, compute_strides
from jaxlayers._codegen.tiling import BlockSlice, Grid, loop_positions
from jaxlayers._codegen.values import Int, Vector, make_lane_mask, splat, where
from jaxlayers._core.integers import ceil_div
from jaxlayers._ops.sum.descriptor import SumDescriptor, evaluate

# In a block's sum: so few that rounding errors stay small, and so many that writing the sums costs little.
_TERMS = 64
# In a block: enough to hide finding it. A row's sums, or a row of a broadcast operand, stay in the nearest cache.
_ELEMENTS, _LONGEST_ROW = 8192, 4096


def partial_sums(task: SumDescriptor, machine: CpuInfo, *operands: Array) -> Array:
    """The sums of each block. They have the terms' rank, with a count of blocks on each summed axis."""
    sizes, summed = _named(task.shape), [str(axis) for axis in task.summed]
    grid, last = Grid(sizes, _block(sizes, summed), sizes), list(sizes)[-1]
    shape = {axis: grid.block_counts[axis] if axis in summed else size for axis, size in sizes.items()}

    def terms(rows: Sequence[Ref], start: Int, count: Int) -> Vector:
        places = [row.at({last: start}) for row in rows]
        return evaluate(
            task.term, [place.load(count) if last in place.strides else place.load_splat() for place in places]
        )

    def add_to_each(sums: Ref, rows: Sequence[Ref], length: Int) -> None:
        for start, count in loop_chunks(length, machine.lane_count):
            place = sums.at({last: start})
            place.store(place.load(count) + terms(rows, start, count), count)

    def add_to_one(sums: Ref, rows: Sequence[Ref], length: Int) -> None:
        total, lanes = Variable(splat(0)), machine.lane_count
        for first, size in loop_chunks(length, VECTORS_PER_GROUP * lanes):
            if isinstance(size, int) and size % lanes == 0:
                group = [terms(rows, first + start, lanes) for start in range(0, size, lanes)]
                total.value += functools.reduce(operator.add, group)
            else:
                for start, count in loop_chunks(size, lanes):
                    total.value += where(make_lane_mask(count), terms(rows, first + start, count), splat(0))
        sums.store(sums.load_splat() + reduce_lanes(total.value, operator.add), 1)

    def sum_block(box: BlockSlice, *arrays: Ref) -> None:
        *inputs, result = arrays
        inputs = [array.view(_strides(each)).at(box.origin) for array, each in zip(inputs, task.shapes, strict=True)]
        strides, kept = compute_strides(shape), [axis for axis in sizes if axis not in summed]
        corner = {**box.origin, **{axis: box.origin[axis] // grid.block_shape[axis] for axis in summed}}
        sums = result.view(strides).at(corner).view({axis: strides[axis] for axis in kept})
        fill_zeros(sums, {axis: box.size[axis] for axis in kept})
        add_row = add_to_one if last in summed else add_to_each
        for row in loop_positions({axis: (0, box.size[axis]) for axis in sizes if axis != last}):
            add_row(sums.at(row), [array.at(row) for array in inputs], box.size[last])

    results = [ShapeDtypeStruct(tuple(shape.values()), FLOAT32)]
    return kernel.call_kernel(kernel.Kernel([make_block_phase(grid, machine, sum_block)], results), machine, *operands)[
        0
    ]


def _named(shape: Sequence[int]) -> dict[str, int]:
    return {str(axis): size for axis, size in enumerate(shape)}


def _strides(shape: Sequence[int]) -> Shape:
    """An operand has none along which it is broadcast."""
    sizes = _named(shape)
    return {axis: stride for axis, stride in compute_strides(sizes).items() if sizes[axis] > 1}


def _block(sizes: Shape, summed: Sequence[str]) -> Shape:
    """It grows from the innermost axis. It does not depend on the threads, so neither does the order of a sum."""
    block: dict[str, int] = {}
    terms = elements = 1
    for axis in reversed(list(sizes)):
        wanted = ceil_div(_TERMS, terms) if axis in summed else ceil_div(_ELEMENTS, elements)
        block[axis] = min(sizes[axis], wanted if block else _LONGEST_ROW)
        elements *= block[axis]
        terms *= block[axis] if axis in summed else 1
    return block
