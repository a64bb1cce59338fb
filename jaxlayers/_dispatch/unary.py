"""The descriptor and primitive of layers with one input, such as LRN and the pools."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, batching

from jaxlayers._core.custom_vjp import call_with_vjp
from jaxlayers._core.sharding import apply_sharding, get_explicit_sharding, wrap_in_auto_axes
from jaxlayers._dispatch.descriptor import ArrayType, OpDescriptor
from jaxlayers._dispatch.primitive import OpPrimitive
from jaxlayers._dispatch.registry import Registry


@dataclasses.dataclass(frozen=True, kw_only=True)
class UnaryDescriptor(OpDescriptor):
    """An op whose forward pass maps x to y, and whose backward pass maps x and dy to dx. Their axes correspond."""

    dtype: np.dtype
    is_gradient: bool = False

    @property
    @abc.abstractmethod
    def x(self) -> ArrayType: ...

    @property
    @abc.abstractmethod
    def y(self) -> ArrayType: ...

    @abc.abstractmethod
    def add_leading_axis(self, size: int) -> Self:
        """Returns the same op with an additional leading axis of length `size`."""

    @property
    def is_linear(self) -> bool:
        """Whether the backward pass takes dy alone."""
        return False

    @property
    def pass_name(self) -> str:
        return "backward" if self.is_gradient else "forward"

    @property
    def cache_key(self) -> str:
        return f"{self.layer_name} {self.pass_name} {self.dtype}"

    @property
    def operands(self) -> list[ArrayType]:
        if not self.is_gradient:
            return [self.x]
        return [self.y] if self.is_linear else [self.x, self.y]

    @property
    def results(self) -> list[ArrayType]:
        return [self.x] if self.is_gradient else [self.y]

    def make_array_type(self, shape: tuple[int, ...]) -> ArrayType:
        return ArrayType(shape, self.dtype, tuple(f"axis {index}" for index in range(len(shape))))


class UnaryPrimitive[U: UnaryDescriptor](OpPrimitive[U]):
    """A primitive with JVP and batching rules. The JVP is that of `run_lax(op, *operands)`, a lax implementation."""

    def __init__(self, name: str, registry: Registry[U], run_lax: Callable[..., list[Array]]) -> None:
        super().__init__(name, registry)
        self._run_lax = run_lax
        ad.primitive_jvps[self.primitive] = self._compute_jvp
        batching.primitive_batchers[self.primitive] = self._batch_op

    def apply(self, op: U, x: Array, *, use_custom_vjp: bool) -> Array:
        """Runs the forward pass on `x`, with the backward pass as its VJP if `use_custom_vjp`."""
        sharding = get_explicit_sharding(x)

        def run_forward(x: Array) -> tuple[Array, list[Array]]:
            return self(op, x)[0], [] if op.is_linear else [x]

        def run_backward(residuals: list[Array], dy: Array) -> tuple[Array]:
            (dx,) = self(op.replace(is_gradient=True), *residuals, dy)
            return (apply_sharding(dx, sharding),)

        return call_with_vjp(op.api_name, run_forward, run_backward, x, use_custom_vjp=use_custom_vjp)

    def _compute_jvp(self, primals: Sequence[Array], tangents: Sequence[Array], *, op: U) -> tuple[list[Array], Any]:
        results = self(op, *primals)
        run_lax = wrap_in_auto_axes(functools.partial(self._run_lax, op), list(map(get_explicit_sharding, results)))
        return results, jax.jvp(run_lax, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))[1]

    def _batch_op(self, operands: Sequence[Array], axes: Sequence[int | None], *, op: U) -> tuple[Any, list[int]]:
        pairs = list(zip(operands, axes, strict=True))
        size = next(operand.shape[axis] for operand, axis in pairs if axis is not None)
        batched = [lax.broadcast(x, (size,)) if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
        return self(op.add_leading_axis(size), *batched), [0]
