"""Index arithmetic for one spatial axis of a pool. Input positions in the low padding are negative."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxlayers._codegen.shapes import compute_strides
from jaxlayers._codegen.values import Bool, Int, Position, Vector, clamp, maximum, minimum, splat
from jaxlayers._core.integers import ceil_div
from jaxlayers._ops.pool.descriptor import PoolDescriptor

# With at most this many windows per input element, a separable algorithm gains nothing.
_MAX_LOW_OVERLAP = 4


class Range(NamedTuple):
    start: Int
    length: Int

    def clamp_position(self, position: Int) -> Int:
        return clamp(position, self.start, self.start + self.length - 1)


class Axis(NamedTuple):
    name: str
    input_size: int
    output_size: int
    window: int
    stride: int
    dilation: int
    low_padding: int
    divisor_bounds: tuple[int, int] | None

    @property
    def span(self) -> int:
        return (self.window - 1) * self.dilation + 1

    @property
    def is_padded(self) -> bool:
        return self.low_padding > 0 or self.get_window_start(self.output_size - 1) + self.span > self.input_size

    def get_window_start[Size: Any](self, output: Size) -> Size:
        return output * self.stride - self.low_padding

    def has_padding_at(self, output: Int) -> Bool:
        if not self.is_padded:
            return False
        return (self.get_window_start(output) < 0) | (self.get_window_start(output) + self.span > self.input_size)

    def get_valid_taps(self, output: Int) -> Range:
        """Returns the taps of the window at `output` that are not padding. The range may be empty."""
        edges = 0, self.input_size
        first, stop = (ceil_div(maximum(edge - self.get_window_start(output), 0), self.dilation) for edge in edges)
        return Range(first, minimum(stop, self.window) - first)

    def get_covering_outputs(self, position: Int) -> Range:
        """Returns the outputs whose windows span the input `position`. The range may be empty."""
        first = self._get_first_output(position)
        return Range(first, minimum((position + self.low_padding) // self.stride + 1, self.output_size) - first)

    def list_readers(self, position: int) -> list[tuple[int, int]]:
        """Returns (output, window offset) for each window that would read `position` on an unbounded axis."""
        padded, offsets = position + self.low_padding, range(0, self.span, self.dilation)
        return [((padded - i) // self.stride, i) for i in offsets if (padded - i) % self.stride == 0]

    def _get_first_output(self, position: Int) -> Int:
        return ceil_div(maximum(position + self.low_padding - self.span + 1, 0), self.stride)

    def get_divisor(self, output: Int) -> Int:
        assert self.divisor_bounds is not None
        start, (lower, upper) = self.get_window_start(output), self.divisor_bounds
        if self.get_window_start(0) >= lower and self.get_window_start(self.output_size - 1) + self.window <= upper:
            return self.window
        return maximum(minimum(start + self.window, upper) - maximum(start, lower), 1)

    def get_static_divisor(self, output: int) -> int:
        divisor = self.get_divisor(output)
        assert isinstance(divisor, int)
        return divisor

    def get_input_range(self, outputs: Range) -> Range:
        start = self.get_window_start(outputs.start)
        return _clip_range(start, start + (outputs.length - 1) * self.stride + self.span, self.input_size)

    def get_output_range(self, inputs: Range) -> Range:
        stop = ceil_div(maximum(inputs.start + inputs.length + self.low_padding, 0), self.stride)
        return _clip_range(self._get_first_output(inputs.start), stop, self.output_size)

    def get_max_input_count(self, output_count: int) -> int:
        return min((output_count - 1) * self.stride + self.span, self.input_size)

    def get_max_output_count(self, input_count: int) -> int:
        return min(ceil_div(input_count + self.span - 1, self.stride), self.output_size)


def make_axes(pool: PoolDescriptor) -> list[Axis]:
    low_padding, bounds = [low for low, _ in pool.padding], pool.divisor_bounds or [None] * len(pool.image)
    settings = zip(pool.image, pool.output, pool.window, pool.stride, pool.dilation, low_padding, bounds, strict=True)
    return [Axis(f"axis {index}", *fields) for index, fields in enumerate(settings)]


def has_low_overlap(axes: Sequence[Axis]) -> bool:
    return math.prod(ceil_div(axis.window, axis.stride) for axis in axes) <= _MAX_LOW_OVERLAP


def encode_argmax_index(axes: Sequence[Axis], offsets: Position) -> Vector:
    """Returns the row-major index of `offsets` in a window. It starts at 1, so that its sign can carry a flag."""
    strides = compute_strides({axis.name: axis.span for axis in axes})
    terms = [offsets[name] * stride for name, stride in strides.items()]
    constant = 1 + sum(term for term in terms if isinstance(term, int))
    # Int-to-float conversion is slow. Converting each term separately lets the taps of a row share one.
    return sum((splat(term) for term in terms if not isinstance(term, int)), splat(constant))


def _clip_range(start: Int, stop: Int, size: int) -> Range:
    """Clips [start, stop) to [0, size), but keeps at least one element, which clamped loads can read."""
    start = clamp(start, 0, size - 1)
    return Range(start, clamp(stop, start + 1, size) - start)
