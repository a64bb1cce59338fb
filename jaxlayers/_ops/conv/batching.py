"""The conv primitive's batching rule: the `vmap` axis becomes the major part of one of the conv's own dimensions."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxlayers._core.bias import add_bias
from jaxlayers._core.integers import is_static
from jaxlayers._core.sharding import get_explicit_sharding, wrap_in_auto_axes
from jaxlayers._dispatch.partitioning import infer_result_types
from jaxlayers._ops.conv.descriptor import ArrayName, ConvDescriptor
from jaxlayers._ops.conv.xla import im2col
from jaxlayers._ops.conv.xla.decomposition import run_with_bias, use_accumulator_dtype

Arrays = Mapping[ArrayName, Array]
BindConv = Callable[[ConvDescriptor, Arrays], list[Array]]
_Sizes = tuple[int, ...]
Dimension = Literal["batch_size", "group_count", "group_inputs", "group_outputs"]

# The arrays that have each dimension. The vmap axis joins the one that only the batched operands and the result have.
_ARRAYS_BY_DIMENSION: dict[Dimension, set[ArrayName]] = {
    "batch_size": {"x", "y"},
    "group_inputs": {"x", "w"},
    "group_outputs": {"w", "y", "b"},
    "group_count": {"x", "w", "y", "b"},
}


def batch_conv(
    bind: BindConv, operands: Sequence[Array], axes: Sequence[int | None], *, op: ConvDescriptor
) -> tuple[list[Array], list[int]]:
    arrays = dict(zip(op.operand_names, operands, strict=True))
    batch_axes = {name: axis for name, axis in zip(op.operand_names, axes, strict=True) if axis is not None}
    arrays |= {name: jnp.moveaxis(arrays[name], axis, 0) for name, axis in batch_axes.items()}
    batched = set(batch_axes)
    if op.result_role == "w" and batched == {"x", "y"} and _has_smaller_windows_than_weights(op):
        results = _compute_per_example_weight_grad(op, arrays)
    elif "b" in batched and "w" not in batched:  # the members share one conv, and add their biases afterwards
        unbiased = op.replace(has_bias=False)
        (y,) = _bind_merged(bind, unbiased, arrays, {"x"}) if "x" in batched else bind(unbiased, arrays)
        results = [jax.vmap(add_bias, (0 if "x" in batched else None, 0))(y, arrays["b"])]
    else:
        results = _bind_merged(bind, op, arrays, batched)
    return results, [0] * len(results)


def _bind_merged(bind: BindConv, conv: ConvDescriptor, arrays: Arrays, batched: set[ArrayName]) -> list[Array]:
    """Runs one larger conv. The `batched` arrays and the results have the vmap axis first."""
    involved = {*batched, conv.result_role} - {"b"}
    dimension = next(dimension for dimension, names in _ARRAYS_BY_DIMENSION.items() if names - {"b"} == involved)
    size, merged_names = next(arrays[name].shape[0] for name in batched), _ARRAYS_BY_DIMENSION[dimension]
    merged = conv.replace(**{dimension: size * getattr(conv, dimension)})
    if dimension == "group_count":
        merged = merged.replace(member_count=conv.member_count * size)
    elif dimension == "group_outputs":
        merged = merged.replace(member_outputs=conv.member_outputs or conv.group_outputs)
    elif dimension == "group_inputs":
        merged = merged.replace(has_input_members=True)

    def merge_operand(name: ArrayName) -> Array:
        if name not in merged_names:
            return arrays[name]
        operand = arrays[name] if name in batched else lax.broadcast(arrays[name], (size,))
        axis, outer, inner = _split_shape_at(conv, name, dimension)

        def merge_axis(array: Array) -> list[Array]:
            return [jnp.moveaxis(array.reshape(size, *outer, *inner), 0, len(outer)).reshape(merged.get_shape(name))]

        return wrap_in_auto_axes(merge_axis, [_infer_merged_sharding(operand, axis)])(operand)[0]

    def split_result(name: ArrayName, result: Array, sharding: NamedSharding | None) -> Array:
        def split_axis(array: Array) -> list[Array]:
            if name not in merged_names:
                return [lax.broadcast(array, (size,))]
            _, outer, inner = _split_shape_at(conv, name, dimension)
            by_member = jnp.moveaxis(array.reshape(*outer, size, *inner), len(outer), 0)
            return [by_member.reshape(size, *conv.get_shape(name))]

        return wrap_in_auto_axes(split_axis, [sharding])(result)[0]

    results = bind(merged, {name: merge_operand(name) for name in conv.operand_names})
    return list(map(split_result, conv.result_names, results, _infer_result_shardings(conv, arrays, batched)))


def _split_shape_at(conv: ConvDescriptor, name: ArrayName, dimension: Dimension) -> tuple[int, _Sizes, _Sizes]:
    """Returns the axis of array `name` that holds `dimension`, the sizes before it, and the sizes from it on."""
    if dimension == "batch_size":
        return 0, (), conv.get_shape(name)
    leading = conv.get_shape(name)[:-1]
    if name == "w" and dimension == "group_inputs":
        return conv.rank, conv.kernel_shape, (conv.group_inputs, conv.output_channels)
    group_channels = conv.group_inputs if name == "x" else conv.group_outputs
    if dimension == "group_count":
        return len(leading), leading, (conv.group_count, group_channels)
    return len(leading), (*leading, conv.group_count), (group_channels,)


def _infer_merged_sharding(array: Array, axis: int) -> NamedSharding | None:
    """On an explicit mesh, the `axis` that absorbs the vmap axis also takes its sharding."""
    sharding = get_explicit_sharding(array)
    if sharding is None:
        return None
    vmap_entry, *entries = sharding.spec
    entries[axis] = vmap_entry or entries[axis]
    return NamedSharding(sharding.mesh, PartitionSpec(*entries))


def _infer_result_shardings(
    conv: ConvDescriptor, arrays: Arrays, batched: set[ArrayName]
) -> list[NamedSharding | None]:
    """On an explicit mesh, prepends the vmap axis's sharding to that of each unbatched result."""
    if not any(map(get_explicit_sharding, arrays.values())):
        return [None] * len(conv.result_names)
    from jax.extend.core import mapped_aval

    types = {name: jax.typeof(arrays[name]) for name in conv.operand_names}
    vmap_entry = next(aval.sharding.spec[0] for name, aval in types.items() if name in batched)
    unbatched: list[Any] = [
        mapped_aval(aval.shape[0], 0, aval) if name in batched else aval for name, aval in types.items()
    ]
    shardings = [result.sharding for result in infer_result_types(*unbatched, op=conv)]
    return [NamedSharding(sharding.mesh, PartitionSpec(vmap_entry, *sharding.spec)) for sharding in shardings]


def _has_smaller_windows_than_weights(conv: ConvDescriptor) -> bool:
    if conv.implementation != "auto" or not is_static(*conv.get_shape("x"), *conv.get_shape("w")) or conv.is_empty:
        return False
    return conv.pixel_count <= conv.group_outputs


def _compute_per_example_weight_grad(conv: ConvDescriptor, arrays: Arrays) -> list[Array]:
    """Uses one matmul with no loop. XLA folds a sum over the examples into it, so `grad(vmap)` holds no copies of w."""
    run = functools.partial(run_with_bias, conv, use_accumulator_dtype(im2col.multiply_windows))
    return wrap_in_auto_axes(jax.vmap(run), _infer_result_shardings(conv, arrays, {"x", "y"}))(arrays["x"], arrays["y"])
