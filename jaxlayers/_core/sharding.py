"""Helpers for `shard_map` and explicit meshes."""

from collections.abc import Callable, Sequence

import jax
from jax import Array, lax
from jax.sharding import NamedSharding

ArrayOrType = Array | jax.core.ShapedArray


def unify_varying_axes[T](*arrays: T) -> tuple[T, ...]:
    """Under `shard_map`, casts `arrays` to vary over the same manual axes.

    Call it outside a custom VJP, so that JAX sums a shared parameter's gradient over the devices.
    """

    def get_varying_axes(array: Array) -> frozenset[str]:
        return jax.typeof(array).manual_axis_type.varying

    axes = frozenset[str]().union(*map(get_varying_axes, jax.tree.leaves(arrays)))
    if not axes:
        return arrays
    return jax.tree.map(lambda a: lax.pcast(a, tuple(sorted(axes - get_varying_axes(a))), to="varying"), arrays)


def get_explicit_sharding(array: ArrayOrType) -> NamedSharding | None:
    """Returns the sharding of `array`, or None if its mesh has no explicit axes."""
    sharding = (array if isinstance(array, jax.core.ShapedArray) else jax.typeof(array)).sharding
    return sharding if sharding.mesh.explicit_axes else None


def apply_sharding(array: Array, sharding: NamedSharding | None) -> Array:
    """Reshards `array` to `sharding`. Explicit meshes require a cotangent to be sharded like its primal."""
    if sharding is None or sharding == get_explicit_sharding(array):
        return array
    return jax.sharding.reshard(array, sharding)


def wrap_in_auto_axes(
    function: Callable[..., list[Array]], shardings: Sequence[NamedSharding | None]
) -> Callable[..., list[Array]]:
    """On an explicit mesh, makes XLA partition `function` automatically and gives its results `shardings`."""
    explicit = [sharding for sharding in shardings if sharding is not None]
    if not explicit:
        return function
    mesh, specs = explicit[0].mesh.abstract_mesh, [sharding.spec for sharding in explicit]

    def call_with_auto_axes(*arrays: Array) -> list[Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(*arrays)

    return call_with_auto_axes
