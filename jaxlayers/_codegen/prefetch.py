"""Software prefetching of the next block, interleaved with the current block's arithmetic."""

from collections.abc import Iterable

from jaxlayers._codegen.control_flow import ConstantTable, Variable, loop
from jaxlayers._codegen.memory import Ref
from jaxlayers._codegen.offset_tables import compute_offsets, make_ranges
from jaxlayers._codegen.shapes import CACHE_LINE_BYTES, Shape
from jaxlayers._codegen.values import Int, minimum
from jaxlayers._core.integers import ceil_div

# This many consecutive cache lines share one lookup of their address.
_MAX_BURST_LINES = 8


class Prefetcher:
    """Prefetches a block of `shape` at `origin` over `call_count` calls of `advance`. It may overrun the array."""

    def __init__(self, origin: Ref, shape: Shape, call_count: int) -> None:
        self._origin, self._line_length = origin, CACHE_LINE_BYTES // origin.dtype.itemsize
        run_length = 1
        outer_shape: Shape = {}
        for axis in sorted(shape, key=origin.strides.__getitem__):
            if not outer_shape and origin.strides[axis] < run_length + self._line_length:
                run_length += (shape[axis] - 1) * origin.strides[axis]
            elif shape[axis] > 1:
                outer_shape = {axis: shape[axis], **outer_shape}
        runs = compute_offsets(make_ranges(outer_shape), origin.strides)
        lines_per_run = ceil_div(run_length, self._line_length)
        lines_per_call = ceil_div(len(runs) * lines_per_run, call_count)
        self._burst_lines = ceil_div(lines_per_run, ceil_div(lines_per_run, min(lines_per_call, _MAX_BURST_LINES)))
        offsets = (runs + range(0, run_length, self._burst_lines * self._line_length)).ravel()
        self._burst_offsets, self._burst_count = ConstantTable(offsets), len(offsets)
        self._bursts_per_call = ceil_div(len(offsets), call_count)
        self._next_burst: Variable[Int] = Variable(0)

    def advance(self) -> None:
        stop = minimum(self._next_burst.value + self._bursts_per_call, self._burst_count)
        for index in loop(stop, start=self._next_burst.value):
            burst = self._origin.offset_by(self._burst_offsets[index])
            for line in range(self._burst_lines):
                burst.offset_by(line * self._line_length).prefetch()
        self._next_burst.value = stop


def advance_prefetchers(prefetchers: Iterable[Prefetcher]) -> None:
    for prefetcher in prefetchers:
        prefetcher.advance()
