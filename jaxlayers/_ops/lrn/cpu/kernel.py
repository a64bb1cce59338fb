"""The LRN kernel. Each pass reads memory once, and keeps the operands of its window sums in per-thread scratch."""

import functools
import math
import operator
from collections.abc import Mapping

from jax import ShapeDtypeStruct

from jaxlayers._codegen.control_flow import Variable, loop
from jaxlayers._codegen.copies import VECTORS_PER_GROUP, fill_zeros, loop_vector_groups
from jaxlayers._codegen.cpu_info import CpuInfo
from jaxlayers._codegen.kernel import Kernel
from jaxlayers._codegen.memory import Ref, allocate_scratch
from jaxlayers._codegen.partition import Task, partition_blocks
from jaxlayers._codegen.prefetch import Prefetcher, advance_prefetchers
from jaxlayers._codegen.shapes import FLOATS_PER_LINE, Shape, compute_strides
from jaxlayers._codegen.tiling import Grid
from jaxlayers._codegen.values import Int, Vector, splat
from jaxlayers._core.integers import balance_tile_size
from jaxlayers._ops.lrn.cpu.expression import FUNCTIONS, Expression, sum_window
from jaxlayers._ops.lrn.descriptor import LrnDescriptor

OUTER, CHANNEL, INNER = "outer", "channel", "inner"
_TARGET_BLOCK_SIZE = 1024  # elements per array, so that all of a block's arrays fit in the L1 cache
# Short contiguous reads are slow, so a block with many channels may exceed the target to keep this inner size.
_MIN_INNER_SIZE, _MAX_BLOCK_SIZE = 8 * FLOATS_PER_LINE, 16384
_MAX_UNROLLED_WINDOW = 11  # the largest default size of any convention


def _choose_block_shape(outer: int, channels: int, inner: int) -> Shape:
    max_inner = max(_TARGET_BLOCK_SIZE // channels, min(_MIN_INNER_SIZE, _MAX_BLOCK_SIZE // channels))
    max_line_count = max(max_inner // FLOATS_PER_LINE, 1)
    block_inner = min(inner, balance_tile_size(inner, max_line_count * FLOATS_PER_LINE, FLOATS_PER_LINE))
    block_outer = balance_tile_size(outer, max(_TARGET_BLOCK_SIZE // (channels * block_inner), 1))
    return {OUTER: block_outer, CHANNEL: channels, INNER: block_inner}


def build_kernel(lrn: LrnDescriptor, cpu: CpuInfo) -> Kernel:
    shape = dict(zip((OUTER, CHANNEL, INNER), lrn.collapsed_shape, strict=True))
    grid, inputs = Grid(shape, _choose_block_shape(*lrn.collapsed_shape), shape), [Expression() for _ in lrn.operands]
    # With beta=0 the forward formula returns x. Multiplying by 1 makes the result a distinct node.
    result = lrn.formula.apply(sum_window, *inputs, functions=FUNCTIONS) * 1.0
    group_count = max(math.prod(grid.block_shape.values()) // (VECTORS_PER_GROUP * cpu.lane_count), 1)

    def emit_task(task: Task, *buffers: Ref) -> None:
        arrays = [buffer.view(compute_strides(shape)) for buffer in buffers[: len(inputs) + 1]]
        scratch = {node: _allocate_with_halo(grid.block_shape, lrn.formula.size - 1) for node in _list_spills(result)}
        for block, next_block in task.loop_blocks():
            prefetchers = [Prefetcher(array.at(next_block.origin), grid.block_shape, group_count) for array in arrays]
            storage = dict(zip([*inputs, result], [array.at(block.origin) for array in arrays], strict=True)) | scratch
            for stage in range(result.stage + 1):
                for group in loop_vector_groups(block.size, *storage.values()):
                    advance_prefetchers(prefetchers if stage == 1 else ())  # stage 1 computes the power: the most work
                    for refs, count in group:
                        _emit_stage(stage, dict(zip(storage, refs, strict=True)), count)

    phase = partition_blocks(grid, cpu.thread_count).make_phase(emit_task)
    return Kernel([phase], [ShapeDtypeStruct(lrn.shape, lrn.dtype)])


def _list_spills(result: Expression) -> list[Expression]:
    """Returns the nodes of `result` that need scratch: window sum operands, and values used after their stage."""
    edges = [(node, child) for node in result.list_nodes() for child in node.children]
    return list(dict.fromkeys(child for node, child in edges if node.window or 0 < child.stage < node.stage))


def _allocate_with_halo(block_shape: Shape, halo: int) -> Ref:
    """Returns scratch for `block_shape`, with `halo` zero channels before, between and after its outer rows."""
    shape = {**block_shape, OUTER: block_shape[OUTER] + 1, CHANNEL: block_shape[CHANNEL] + halo}
    array = allocate_scratch(shape)
    fill_zeros(array, {**shape, CHANNEL: halo})
    return array.at({CHANNEL: halo})


def _emit_stage(stage: int, refs: Mapping[Expression, Ref], count: Int) -> None:
    """Computes and stores one vector of `count` elements for each node in `refs` that belongs to `stage`."""
    outputs = [node for node in refs if node.operands and node.stage == stage]
    values: dict[Expression, Vector] = {}

    def get_value(node: Expression | float) -> Vector | float:
        if not isinstance(node, Expression):
            return node
        if node not in values:
            values[node] = refs[node].load(count) if node in refs and node not in outputs else compute_node(node)
        return values[node]

    def compute_node(node: Expression) -> Vector:
        if node.window is not None:
            return _emit_window_sum(refs[node.children[0]], *node.window)
        assert node.function is not None, "every input must be in refs"
        return node.function(*map(get_value, node.operands))

    for node in outputs:
        refs[node].store(splat(get_value(node)), count)


def _emit_window_sum(values: Ref, below: int, above: int) -> Vector:
    if below + 1 + above <= _MAX_UNROLLED_WINDOW:
        return functools.reduce(operator.add, (values.at({CHANNEL: i}).load() for i in range(-below, above + 1)))
    total = Variable(values.at({CHANNEL: -below}).load())
    for offset in loop(above + 1, start=1 - below):
        total.value += values.at({CHANNEL: offset}).load()
    return total.value
