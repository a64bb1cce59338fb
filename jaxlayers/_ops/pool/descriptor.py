"""The op descriptor for pooling."""

import dataclasses
from collections.abc import Mapping
from typing import Literal, Self

from jaxlayers._core.windows import PaddingPairs, count_windows, dilate_shape
from jaxlayers._dispatch.descriptor import ArrayType
from jaxlayers._dispatch.unary import UnaryDescriptor


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolDescriptor(UnaryDescriptor):
    """One pass of a pool whose x has the shape (*batch, *image, channels)."""

    reduction: Literal["max", "sum"]
    divisor_bounds: PaddingPairs | None = None  # for a mean, the [start, stop) of the counted positions on each axis
    batch: tuple[int, ...]
    image: tuple[int, ...]
    channels: int
    window: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]  # all 1 for a sum
    padding: PaddingPairs  # never negative
    channels_first: bool = False  # a hint that the caller's memory layout is (*batch, channels, *image)

    @property
    def is_dilated(self) -> bool:
        return any(step > 1 for step in self.dilation)

    @property
    def output(self) -> tuple[int, ...]:
        span = dilate_shape(self.window, self.dilation)
        return tuple(map(count_windows, self.image, span, self.stride, self.padding))

    @property
    def x(self) -> ArrayType:
        return self._make_image_type(self.image)

    @property
    def y(self) -> ArrayType:
        return self._make_image_type(self.output)

    def _make_image_type(self, spatial: tuple[int, ...]) -> ArrayType:
        array = self.make_array_type((*self.batch, *spatial, self.channels))
        *order, channel_axis = range(len(array.shape))
        order.insert(len(self.batch), channel_axis)
        return array._replace(memory_order=tuple(order)) if self.channels_first else array

    @property
    def layer_name(self) -> str:
        parts = {
            f"{self.api_name} x{self.x.shape} window={self.window} stride={self.stride}": True,
            f"dilation={self.dilation}": self.is_dilated,
            f"padding={self.padding}": any(map(any, self.padding)),
            "channels_first": self.channels_first,
        }
        return " ".join(part for part, is_shown in parts.items() if is_shown).replace(", ", ",")

    @property
    def is_linear(self) -> bool:
        return self.reduction == "sum"

    def get_shard(self, shards: Mapping[str, int]) -> Self | None:
        if not shards.keys().isdisjoint(self.x.axes[len(self.batch) : -1]):
            return None
        shape = self.x.get_shard_shape(shards)
        return self.replace(batch=shape[: len(self.batch)], channels=shape[-1])

    def add_leading_axis(self, size: int) -> Self:
        return self.replace(batch=(size, *self.batch))
