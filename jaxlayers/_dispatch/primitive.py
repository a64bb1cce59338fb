"""The JAX primitive of a layer's passes.

Its lowering rule selects the implementation, because the platform, devices and vmapped sizes are unknown until then.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import mlir, xla

from jaxlayers._core.sharding import unify_varying_axes
from jaxlayers._dispatch.descriptor import OpDescriptor
from jaxlayers._dispatch.implementation import Implementation
from jaxlayers._dispatch.lax_rules import isolate_lowering_cache, use_lax_lowering
from jaxlayers._dispatch.partitioning import Function, Partitioning, get_mesh, infer_result_types, partition_op
from jaxlayers._dispatch.registry import Registry
from jaxlayers._dispatch.target import Platform, Target, get_default_platform

if TYPE_CHECKING:
    from jax.extend.core import Primitive
else:
    Primitive = type(lax.add_p)  # importing `jax.extend` would import Pallas


class OpPrimitive[T: OpDescriptor]:
    """A callable primitive that dispatches over `registry`. Each layer adds its JVP, transpose and batching rules."""

    def __init__(self, name: str, registry: Registry[T]) -> None:
        self.name, self.registry = name, registry
        self.primitive = Primitive(f"jaxlayers_{name}")
        self.primitive.multiple_results = True
        self.primitive.def_abstract_eval(infer_result_types)
        self.primitive.def_impl(functools.partial(xla.apply_primitive, self.primitive))
        mlir.register_lowering(self.primitive, functools.partial(self._lower_op, "other"))
        for platform in ("cpu", "cuda", "rocm", "tpu"):
            mlir.register_lowering(self.primitive, functools.partial(self._lower_op, platform), platform=platform)

    def __call__(self, op: T, *operands: Array) -> list[Array]:
        operands = unify_varying_axes(*operands)
        requested = self.registry.get_named_implementation(op)
        if requested and not op.is_empty:
            # Report errors at trace time where possible. Lowering checks again with the actual target.
            types = [jax.typeof(operand) for operand in operands]
            mesh = get_mesh(types)
            plan = partition_op(op, types, _count_non_manual_devices(mesh.shape, mesh.manual_axes))
            target = Target(requested.platform or get_default_platform(), plan.sharding)
            self.registry.require_support(requested, plan.descriptor, target)
            if requested.runs_while_tracing:
                function = self._make_global_function(requested, plan, target)
                return self._call_while_tracing(function, op, *operands)
        return self.primitive.bind(*operands, op=op)

    def require_support(self, op: T) -> None:
        """Raises if the implementation that `op` requests does not support it on one device."""
        requested = self.registry.get_named_implementation(op)
        if requested and not op.is_empty:
            self.registry.require_support(requested, op, Target(requested.platform or get_default_platform()))

    def _make_global_function(self, selected: Implementation[T], plan: Partitioning[T], target: Target) -> Function:
        """Returns a function that runs the global op, in a named scope that identifies `selected` in profiles."""
        scope = jax.named_scope(f"{self.name}_{plan.descriptor.pass_name}_{selected.name}".replace(" ", "_"))
        return plan.wrap_shard_function(scope(functools.partial(selected.run, plan.descriptor, target)))

    def _call_while_tracing(self, function: Function, op: T, *operands: Array) -> list[Array]:
        """Calls `function`, which computes `op`, at trace time with the primitive's JVP."""

        @jax.custom_jvp
        def run_op(*operands: Array) -> list[Array]:
            # Under shard_map, a GPU kernel's results lack the varying axes of its operands.
            return unify_varying_axes(function(*operands), list(operands))[0]

        run_auto = functools.partial(self, op.replace(implementation="auto"))
        run_op.defjvp(lambda primals, tangents: (run_op(*primals), jax.jvp(run_auto, primals, tangents)[1]))
        return run_op(*operands)

    def _lower_op(self, platform: Platform, ctx: mlir.LoweringRuleContext, *operands: mlir.ir.Value, op: T) -> Any:
        types = strip_manual_axes(ctx.avals_in)
        plan = partition_op(op, types, count_devices(ctx))
        # Under `compute_on`, an operation runs on the host of a program that another back end compiles.
        is_offloaded = platform == "cpu" and "cpu" not in ctx.module_context.platforms
        target = Target(platform, plan.sharding, ctx.module_context.lowering_parameters.for_export or is_offloaded)
        if op.is_empty:
            results = plan.descriptor.results
            function = plan.wrap_shard_function(lambda *_: [jnp.zeros(each.shape, each.dtype) for each in results])
        else:
            selected = self.registry.select_implementation(plan.descriptor, target)
            function = self._make_global_function(selected, plan, target)
        rule = mlir.lower_fun(function, multiple_results=True)
        with use_lax_lowering():
            return rule(isolate_lowering_cache(ctx).replace(avals_in=types), *operands)


def strip_manual_axes(types: Sequence[Any]) -> list[ShapedArray]:
    """Returns `types` without varying manual axes, which lowering ignores but loop carries would have to declare."""
    return [ShapedArray(each.shape, each.dtype, sharding=each.sharding) for each in types]


def count_devices(ctx: mlir.LoweringRuleContext) -> int:
    """Returns the number of devices over which XLA may partition the operation in `ctx`."""
    context: Any = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):  # inside shard_map
        return _count_non_manual_devices(context.mesh.shape, context.manual_axes)
    return context.num_devices


def _count_non_manual_devices(mesh_shape: Mapping[str, int], manual_axes: Collection[str]) -> int:
    return math.prod(size for axis, size in mesh_shape.items() if axis not in manual_axes)
