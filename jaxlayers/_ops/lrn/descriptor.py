"""The op descriptor for LRN."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Self

from jaxlayers._dispatch.descriptor import ROW_ALIGNMENT, ArrayType
from jaxlayers._dispatch.unary import UnaryDescriptor
from jaxlayers._ops.lrn.formula import Formula


@dataclasses.dataclass(frozen=True, kw_only=True)
class LrnDescriptor(UnaryDescriptor):
    """One pass of LRN. Every operand and result has `shape`, with the channels on `axis`."""

    formula: Formula
    shape: tuple[int, ...]
    axis: int

    @property
    def layer_name(self) -> str:
        size = self.formula.size
        return f"lrn x{self.shape} axis={self.axis} size={size} beta={self.formula.beta:g}".replace(", ", ",")

    @property
    def collapsed_shape(self) -> tuple[int, int, int]:
        """The shape as (outer, channels, inner)."""
        return math.prod(self.shape[: self.axis]), self.shape[self.axis], math.prod(self.shape[self.axis + 1 :])

    @property
    def kind(self) -> str:
        (_, channels, inner), formula = self.collapsed_shape, self.formula
        layout, row_size = ("channels_last", channels) if inner == 1 else ("channels_first", inner)
        layout += " unaligned" if row_size % ROW_ALIGNMENT else ""
        window = f"{formula.below}+1+{formula.above}"
        return f"lrn {self.pass_name} {self.dtype} window={window} beta={formula.beta:g} {layout}"

    @property
    def sizes(self) -> dict[str, int]:
        _, channels, inner = self.collapsed_shape
        return {"elements": math.prod(self.shape), "channels": channels, "inner": inner}

    @property
    def x(self) -> ArrayType:
        return self.make_array_type(self.shape)

    @property
    def y(self) -> ArrayType:
        return self.x

    def get_shard(self, shards: Mapping[str, int]) -> Self | None:
        shape = self.x.get_shard_shape(shards)
        return self.replace(shape=shape) if shape[self.axis] == self.shape[self.axis] else None

    def add_leading_axis(self, size: int) -> Self:
        return self.replace(shape=(size, *self.shape), axis=self.axis + 1)
