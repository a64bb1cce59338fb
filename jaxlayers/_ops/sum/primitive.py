"""The sum as a primitive, and its implementations. Only lowering rules bind it, so it needs no derivative."""

import jax.numpy as jnp
from jax import Array

from jaxlayers._codegen.cpu_info import CpuInfo
from jaxlayers._core.dtypes import cast_to_accumulator
from jaxlayers._dispatch.cpu import make_cpu_implementation
from jaxlayers._dispatch.implementation import Implementation
from jaxlayers._dispatch.primitive import OpPrimitive
from jaxlayers._dispatch.registry import Registry
from jaxlayers._dispatch.target import Target
from jaxlayers._ops.sum.descriptor import SumDescriptor, evaluate

# An element takes as long as this many multiply-adds.
_WORK_PER_ELEMENT = 16


def _work(task: SumDescriptor) -> int:
    return _WORK_PER_ELEMENT * task.size


def _by_xla(task: SumDescriptor, target: Target, *operands: Array) -> list[Array]:
    return [jnp.sum(evaluate(task.term, list(map(cast_to_accumulator, operands))), task.summed)]


def _by_kernel(task: SumDescriptor, machine: CpuInfo, *operands: Array) -> list[Array]:
    from jaxlayers._ops.sum.cpu import partial_sums

    return [jnp.sum(partial_sums(task, machine, *operands), task.summed)]


_XLA = Implementation[SumDescriptor](name="xla", run=_by_xla, estimate_cost=lambda task, target: _work(task))
SUM = OpPrimitive("sum", Registry(_XLA, make_cpu_implementation("cpu", _by_kernel, estimate_work=_work)))
