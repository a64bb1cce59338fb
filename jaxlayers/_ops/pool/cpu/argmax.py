"""Vector max and argmax with lax's handling of ties and NaN."""

import math

from jaxlayers._codegen.control_flow import Variable
from jaxlayers._codegen.values import Vector, is_nan, maximum, splat, where


def max_with_nan(value: Vector, accumulator: Vector) -> Vector:
    """Returns the maximum of `value` and `accumulator`, or NaN if either is NaN."""
    return where(is_nan(value), value, maximum(value, accumulator))


class ArgmaxState:
    """A running argmax. As in lax, a candidate replaces it unless `best >= candidate`, so a NaN resets it."""

    def __init__(self, best: Vector | None = None, index: Vector | None = None) -> None:
        self.best = Variable(splat(math.nan) if best is None else best)
        self.index = Variable(splat(0) if index is None else index)

    def add_candidate(self, value: Vector, index: Vector) -> None:
        self.index.value = where(self.best.value >= value, self.index.value, index)
        self.best.value = maximum(self.best.value, value)
