"""A sum over some axes of a small formula of arrays."""

import dataclasses
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxlayers._dispatch.descriptor import ArrayType, OpDescriptor

OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": lambda values: values * -1.0,
    "square": lambda values: values * values,
}


class Formula(NamedTuple):
    operation: str
    arguments: tuple["Term", ...]

    def __str__(self) -> str:
        return f"{self.operation}({','.join(map(str, self.arguments))})"


Term = Formula | int  # the number of an operand


def evaluate[Values: Any](term: Term, operands: Sequence[Values]) -> Values:
    """The operands are arrays, or whatever else has +, - and *."""
    if isinstance(term, int):
        return operands[term]
    return OPERATIONS[term.operation](*(evaluate(argument, operands) for argument in term.arguments))


@dataclasses.dataclass(frozen=True, kw_only=True)
class SumDescriptor(OpDescriptor):
    """The operands have the terms' rank, and a size of 1 where they are broadcast. All arithmetic is in float32."""

    term: Term
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]
    summed: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the terms."""
        return np.broadcast_shapes(*self.shapes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def layer_name(self) -> str:
        return f"sum x{self.shape} axes={self.summed} of {self.term}".replace(", ", ",")

    @property
    def pass_name(self) -> str:
        return "forward"

    @property
    def cache_key(self) -> str:
        return f"{self.layer_name} {self.shapes} {' '.join(map(str, self.dtypes))}"

    @property
    def operands(self) -> list[ArrayType]:
        axes = tuple(f"axis {axis}" for axis in range(len(self.shape)))
        return [ArrayType(shape, dtype, axes) for shape, dtype in zip(self.shapes, self.dtypes, strict=True)]

    @property
    def results(self) -> list[ArrayType]:
        kept = {f"axis {axis}": size for axis, size in enumerate(self.shape) if axis not in self.summed}
        return [ArrayType(tuple(kept.values()), np.dtype(np.float32), tuple(kept))]

    def get_shard(self, shards: Mapping[str, int]) -> Self | None:
        return None if shards else self
