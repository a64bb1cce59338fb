"""Partitions an op over the devices of a mesh."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxlayers._core.sharding import apply_sharding, get_explicit_sharding, wrap_in_auto_axes
from jaxlayers._dispatch.descriptor import ArrayType, OpDescriptor
from jaxlayers._dispatch.target import Sharding

Function = Callable[..., list[Array]]
# Maps each named axis of an op to the explicit mesh axes that shard it.
AxisMapping = dict[str, tuple[str, ...]]


class Partitioning[T: OpDescriptor](NamedTuple):
    """The op that an implementation runs, and the wrapper that computes the global op from it."""

    descriptor: T
    sharding: Sharding
    wrap_shard_function: Callable[[Function], Function]


def get_mesh(types: Iterable[ShapedArray]) -> AbstractMesh:
    meshes = [each.sharding.mesh.abstract_mesh for each in types]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def infer_result_types(*types: ShapedArray, op: OpDescriptor) -> list[ShapedArray]:
    """Returns the result types. Each axis is sharded like the operand axes of the same name, if it is divisible."""
    mesh, mapping = get_mesh(types), _infer_axis_mapping(op, types)
    return [
        types[0].update(shape=a.shape, dtype=a.dtype, weak_type=False, sharding=_make_sharding(a, mesh, mapping))
        for a in op.results
    ]


def partition_op[T: OpDescriptor](op: T, types: Sequence[ShapedArray], device_count: int) -> Partitioning[T]:
    """Returns a per-device op if `types` are on a fully explicit mesh, and otherwise leaves partitioning to XLA."""
    mesh, mapping = get_mesh(types), _infer_axis_mapping(op, types)
    if mesh.explicit_axes and mesh.explicit_axes == mesh.axis_names:
        shards = {axis: _count_shards(mesh, mesh_axes) for axis, mesh_axes in mapping.items()}
        if shard_op := op.get_shard({axis: count for axis, count in shards.items() if count > 1}):
            return Partitioning(shard_op, "one_device", functools.partial(_wrap_in_shard_map, op, mesh, mapping))
    shardings = [get_explicit_sharding(result) for result in infer_result_types(*types, op=op)]
    sharding: Sharding = "one_device" if device_count == 1 else "automatic"
    return Partitioning(op, sharding, lambda function: wrap_in_auto_axes(function, shardings))


def _infer_axis_mapping(op: OpDescriptor, types: Sequence[ShapedArray]) -> AxisMapping:
    """Returns the mesh axes of each op axis. Where the operands' shardings conflict, the first takes precedence."""
    mapping: AxisMapping = {}
    used_axes: set[str] = set()
    for operand, aval in zip(op.operands, types, strict=True):
        for axis, entry in zip(operand.axes, aval.sharding.spec, strict=True):
            mesh_axes = tuple(jax.tree.leaves(entry))
            if mesh_axes and axis not in mapping and used_axes.isdisjoint(mesh_axes):
                mapping[axis] = mesh_axes
                used_axes.update(mesh_axes)
    return mapping


def _count_shards(mesh: AbstractMesh, axes: Iterable[str]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _make_sharding(array: ArrayType, mesh: AbstractMesh, mapping: AxisMapping) -> NamedSharding:
    entries = [
        mapping[axis] if axis in mapping and size % _count_shards(mesh, mapping[axis]) == 0 else None
        for axis, size in zip(array.axes, array.shape, strict=True)
    ]
    return NamedSharding(mesh, PartitionSpec(*entries))


def _wrap_in_shard_map(op: OpDescriptor, mesh: AbstractMesh, mapping: AxisMapping, function: Function) -> Function:
    def reduce_partial(partial: Array, result: ArrayType) -> Array:
        reduced_axes = tuple(name for axis in mapping if axis not in result.axes for name in mapping[axis])
        return lax.psum(partial, reduced_axes).astype(result.dtype)

    def run_on_shard(*shards: Array) -> list[Array]:
        return list(map(reduce_partial, function(*shards), op.results))

    def run_on_mesh(*operands: Array) -> list[Array]:
        shardings = [_make_sharding(operand, mesh, mapping) for operand in op.operands]
        in_specs = tuple(sharding.spec for sharding in shardings)
        out_specs = [_make_sharding(result, mesh, mapping).spec for result in op.results]
        with jax.sharding.use_abstract_mesh(mesh):
            mapped = jax.shard_map(run_on_shard, in_specs=in_specs, out_specs=out_specs, check_vma=False)
            return mapped(*map(apply_sharding, operands, shardings))

    return run_on_mesh
