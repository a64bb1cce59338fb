"""The parameters that every conv algorithm's kernel has."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Self

from jax import Array

from jaxlayers._codegen import kernel
from jaxlayers._codegen.cost_model import TASK_OVERHEAD_CYCLES, CostEstimate, estimate_wall_cycles, search_block_shape
from jaxlayers._codegen.cpu_info import CpuInfo
from jaxlayers._codegen.kernel import Kernel, Phase
from jaxlayers._codegen.memory import Ref
from jaxlayers._codegen.partition import Partition, Task, partition_blocks
from jaxlayers._codegen.shapes import Shape, compute_strides, select_axes
from jaxlayers._codegen.tiling import Grid
from jaxlayers._core.integers import ceil_div
from jaxlayers._ops.conv.cpu.loop_nest import CHANNELS, PIXELS, LoopNest
from jaxlayers._ops.conv.cpu.microkernel import Microkernel


class Buffers(NamedTuple):
    """A kernel's arrays, with the loop nest's strides. In a weight gradient they are x, dw, dy and db."""

    source: Ref
    weights: Ref
    result: Ref
    bias: Ref | None
    shared: Ref


class ConvPlan(NamedTuple):
    """A loop nest with its blocking. Each algorithm is a subclass."""

    nest: LoopNest
    microkernel: Microkernel
    block: Shape
    thread_count: int

    @classmethod
    def search_block(
        cls, nest: LoopNest, microkernel: Microkernel, thread_count: int, max_block: Shape, multiples: Shape
    ) -> Self:
        """Returns the plan with the fastest block shape, within the limits that `search_block_shape` takes."""
        make_plan = functools.partial(cls, nest, microkernel, thread_count=thread_count)
        return make_plan(search_block_shape(max_block, multiples, lambda block: make_plan(block).estimate_cost()))

    def estimate_cost(self) -> CostEstimate:
        raise NotImplementedError

    def build_kernel(self) -> Kernel:
        raise NotImplementedError

    def make_grid(self, axes: Iterable[str]) -> Grid:
        return Grid(self.nest.sizes, self.block, axes)

    def partition_result(self, step: int = 1) -> Partition:
        """Gives each task one block of channels, and a range of blocks of pixels."""
        return partition_blocks(self.make_grid(PIXELS), self.thread_count, self.make_grid(CHANNELS), step)

    def scale_block_cost(self, cycles: float, oversize: float, step: int = 1) -> CostEstimate:
        """Returns the cost of the whole result, if computing `step` blocks together takes `cycles`."""
        step_count = ceil_div(self.make_grid(PIXELS).block_count, step) * self.make_grid(CHANNELS).block_count
        total_cycles = step_count * (cycles + TASK_OVERHEAD_CYCLES)
        return CostEstimate(total_cycles, estimate_wall_cycles(self.thread_count, step_count, total_cycles), oversize)

    def view_buffers(self, refs: Sequence[Ref]) -> Buffers:
        """Names the buffers that a task receives: the operands, the results and the shared memory."""
        nest, conv = self.nest, self.nest.conv
        arrays = dict(zip((*conv.operand_names, *conv.result_names), refs[:-1], strict=True))
        source, result = (arrays["y"], arrays["x"]) if conv.result_role == "x" else (arrays["x"], arrays["y"])
        bias = arrays["b"].view(compute_strides(select_axes(nest.sizes, CHANNELS))) if "b" in arrays else None
        weights = arrays["w"].view(nest.weight_strides)
        return Buffers(source.view(nest.source_strides), weights, result.view(nest.result_strides), bias, refs[-1])

    def make_phase(self, partition: Partition, emit_task: Callable[[Task, Buffers], None]) -> Phase:
        return partition.make_phase(lambda task, *refs: emit_task(task, self.view_buffers(refs)))

    def make_kernel(self, *phases: Phase, shared_bytes: int = 0) -> Kernel:
        return Kernel(phases, [result.memory_type for result in self.nest.conv.results], shared_bytes)

    def call_kernel(self, cpu: CpuInfo, *operands: Array) -> list[Array]:
        return kernel.call_kernel(self.build_kernel(), cpu, *operands)
