"""The description of one pass of one layer, which dispatch, partitioning and autotuning share."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxlayers._core.integers import is_static

# An accelerator loads 16 bytes at a time, so it is slower on rows that are not a multiple of eight 16-bit elements.
ROW_ALIGNMENT = 8


class ArrayType(NamedTuple):
    """The type of an operand or result. An op's axes with the same name have the same sharding."""

    shape: tuple[int, ...]
    dtype: np.dtype
    axes: tuple[str, ...]
    # The caller's layout: the last axis is split into `last_axis_splits` parts, then axes are listed major to minor.
    last_axis_splits: int = 1
    memory_order: tuple[int, ...] | None = None

    @property
    def _split_shape(self) -> tuple[int, ...]:
        splits = self.last_axis_splits
        return self.shape if splits == 1 else (*self.shape[:-1], splits, self.shape[-1] // splits)

    @property
    def memory_type(self) -> ShapeDtypeStruct:
        order = self.memory_order or range(len(self.shape))
        return ShapeDtypeStruct([self._split_shape[axis] for axis in order], self.dtype)

    def to_memory_order(self, array: Array) -> Array:
        """Transposes `array` back to the caller's layout. XLA cancels this against the caller's transpose."""
        return array if self.memory_order is None else array.reshape(self._split_shape).transpose(self.memory_order)

    def from_memory_order(self, array: Array) -> Array:
        if self.memory_order is None:
            return array
        return array.transpose(np.argsort(self.memory_order).tolist()).reshape(self.shape)

    def get_shard_shape(self, shards: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(size // shards.get(axis, 1) for size, axis in zip(self.shape, self.axes, strict=True))


@dataclasses.dataclass(frozen=True, kw_only=True)
class OpDescriptor(abc.ABC):
    """The static description of an op, which is the only parameter of its primitive."""

    api_name: str  # the public function's name, for error messages
    implementation: str  # the requested implementation's name, or "auto"

    @property
    @abc.abstractmethod
    def layer_name(self) -> str:
        """The layer and its sizes, for logs and reports."""

    @property
    @abc.abstractmethod
    def pass_name(self) -> str:
        """The name of the pass, such as "forward"."""

    @property
    @abc.abstractmethod
    def cache_key(self) -> str:
        """The autotune cache key, which covers every field that affects which implementation is fastest."""

    @property
    def kind(self) -> str:
        """The class of ops to which one shipped measurement applies. By default it contains only this op."""
        return self.cache_key

    @property
    def sizes(self) -> dict[str, int]:
        """The sizes that vary among ops of the same `kind`."""
        return {}

    @property
    @abc.abstractmethod
    def operands(self) -> list[ArrayType]: ...

    @property
    @abc.abstractmethod
    def results(self) -> list[ArrayType]: ...

    @abc.abstractmethod
    def get_shard(self, shards: Mapping[str, int]) -> Self | None:
        """Returns the per-device op, or None if it needs data from other shards.

        `shards` maps axis names to shard counts. A result that lacks a sharded axis is summed over the devices.
        """

    @property
    def is_empty(self) -> bool:
        """Whether the results are zeros, so that no implementation has to run."""
        return all(0 in result.shape for result in self.results)

    @property
    def is_static(self) -> bool:
        return all(is_static(*array.shape) for array in (*self.operands, *self.results))

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)
