"""Estimates a kernel's cycles, and searches for its fastest block shape. Only large differences are meaningful."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxlayers._codegen.shapes import FLOAT_BYTES, FLOATS_PER_LINE, Shape
from jaxlayers._core.integers import ceil_div, round_up

# A block's scratch should stay in the L2 cache, which has at least 512 KB, beside the prefetched next block.
L2_BUDGET_BYTES = 256 << 10
# The scratch of all threads together. A kernel that would need more runs on fewer threads.
MAX_SCRATCH_BYTES = 44 << 20
TASK_OVERHEAD_CYCLES = 500
# A kernel that accesses an array in place stalls for this fraction of the time that copying it would take.
MEMORY_STALL_FRACTION = 0.3
# The hardware prefetcher tracks this many streams, each within one page.
MAX_PREFETCH_STREAMS, PAGE_BYTES = 32, 4096
_CYCLES_PER_LINE = 5  # to stream a cache line from the last-level cache
_CYCLES_PER_RUN = 12  # before the hardware prefetcher detects a contiguous run
_UNTRACKED_RUN_PENALTY = 3
_CYCLES_PER_TRANSPOSED_ELEMENT = 0.4
# Threads do not start together, so at the end one waits for this fraction of another's last task.
_STRAGGLER_FRACTION = 0.25


class CostEstimate(NamedTuple):
    """The cost of a kernel with one block shape."""

    total_cycles: float  # summed over the threads
    wall_cycles: float
    oversize: float  # the factor by which the block exceeds its limits; 1 if it fits


def estimate_copy_cycles(shape: Shape, strides: Shape, innermost_axis: str | None = None) -> float:
    """Estimates copying a block between an array with `strides` and scratch with `innermost_axis` innermost."""
    run_length, element_count, page_count, array_innermost = 1, 1, 1, None
    for axis, stride in strides.items():  # innermost first
        size = shape.get(axis, 1)
        if size > 1:
            array_innermost = array_innermost or axis
            page_count *= size if stride != run_length and stride * FLOAT_BYTES >= PAGE_BYTES else 1
            run_length *= size if stride == run_length else 1
            element_count *= size
    is_transposed = innermost_axis not in (None, array_innermost) and shape.get(innermost_axis or "", 1) > 1
    run_cycles = _CYCLES_PER_RUN * (1 if page_count <= MAX_PREFETCH_STREAMS else _UNTRACKED_RUN_PENALTY)
    element_cycles = _CYCLES_PER_LINE / FLOATS_PER_LINE + run_cycles / run_length
    return element_count * (element_cycles + is_transposed * _CYCLES_PER_TRANSPOSED_ELEMENT)


def compute_oversize(*usage_ratios: float) -> float:
    """Returns the product of the ratios above 1. Each is a block's use of a resource over that resource's limit."""
    return math.prod(max(ratio, 1) for ratio in usage_ratios)


def estimate_wall_cycles(thread_count: int, task_count: int, total_cycles: float) -> float:
    straggler_wait = _STRAGGLER_FRACTION if min(thread_count, task_count) > 1 else 0
    return (ceil_div(task_count, thread_count) + straggler_wait) * total_cycles / task_count


def search_block_shape(max_shape: Shape, multiples: Shape, estimate_cost: Callable[[Shape], CostEstimate]) -> Shape:
    """Halves the axes that are cheapest to split until the block fits, then descends to faster neighbouring shapes.

    On each axis, the block's size is `max_shape[axis]` or a multiple of `multiples[axis]`.
    """
    costs: dict[tuple[int, ...], CostEstimate] = {}

    def get_cost(block: Shape) -> CostEstimate:
        if (key := tuple(block.values())) not in costs:
            costs[key] = estimate_cost(block)
        return costs[key]

    def split_axis(block: Shape, axis: str, block_count: int) -> Shape:
        size = round_up(ceil_div(max_shape[axis], block_count), multiples.get(axis, 1))
        return {**block, axis: min(max_shape[axis], size)}

    def resize_axis(block: Shape, axis: str, max_size: int) -> Shape:
        """Returns the most balanced split into blocks of at most `max_size`, or else the smallest blocks."""
        multiple, size = multiples.get(axis, 1), max_shape[axis]
        block_count = ceil_div(size, max(max_size // multiple, 1) * multiple) if max_size < size else 1
        return split_axis(block, axis, block_count)

    def halve_each_axis(block: Shape) -> list[Shape]:
        return [resize_axis(block, axis, round_up(ceil_div(block[axis], 2), multiples.get(axis, 1))) for axis in axes]

    def compute_marginal_cost(smaller: Shape) -> float:
        before, after = get_cost(block), get_cost(smaller)
        return (after.total_cycles - before.total_cycles) / math.log(before.oversize / after.oversize)

    def list_neighbours(block: Shape) -> Iterator[Shape]:
        yield from halve_each_axis(block)
        for axis in axes:
            yield resize_axis(block, axis, block[axis] - 1)
            if block[axis] < max_shape[axis]:
                yield split_axis(block, axis, ceil_div(max_shape[axis], block[axis]) * 3 // 4)
                doubled = resize_axis(block, axis, 2 * block[axis])
                yield from (doubled, *halve_each_axis(doubled))

    axes, block = [axis for axis, size in max_shape.items() if size > multiples.get(axis, 1)], max_shape
    while smaller := [each for each in halve_each_axis(block) if get_cost(each).oversize < get_cost(block).oversize]:
        block = min(smaller, key=compute_marginal_cost)
    while True:
        fitting = [each for each in list_neighbours(block) if get_cost(each).oversize <= get_cost(block).oversize]
        fastest = min(fitting, key=lambda each: get_cost(each).wall_cycles, default=block)
        if get_cost(fastest).wall_cycles >= get_cost(block).wall_cycles:
            return block
        block = fastest
