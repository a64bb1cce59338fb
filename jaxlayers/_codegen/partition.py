"""Partitions a kernel's blocks among threads."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxlayers._codegen.control_flow import loop
from jaxlayers._codegen.cpu_info import CpuInfo
from jaxlayers._codegen.kernel import Phase
from jaxlayers._codegen.memory import Ref
from jaxlayers._codegen.tiling import BlockSlice, Grid
from jaxlayers._codegen.values import Int
from jaxlayers._core.integers import ceil_div

# Enough tasks that a thread which starts late, or is preempted, delays the others little.
TASKS_PER_THREAD = 8
_SINGLE_BLOCK = Grid({}, {}, ())


class Task(NamedTuple):
    """One outer block, with the inner blocks from `start` to `stop`. They are consecutive, to allow prefetching."""

    task_index: Int
    outer: BlockSlice
    inner_grid: Grid
    start: Int
    stop: Int

    def get_block(self, index: Int) -> BlockSlice:
        return self.inner_grid.get_block(index) | self.outer

    def loop_blocks(self) -> Iterator[tuple[BlockSlice, BlockSlice]]:
        """Yields each block and the next one. The last block's successor may lie outside the arrays."""
        for index in loop(self.stop, start=self.start):
            yield self.get_block(index), self.get_block(index + 1)


class Partition(NamedTuple):
    """Splits the blocks of `inner_grid` into `range_count` ranges, with a task for each range and outer block."""

    inner_grid: Grid
    outer_grid: Grid
    range_count: int
    step: int = 1  # each range starts at a multiple of this block index

    def make_phase(self, emit_task: Callable[..., None]) -> Phase:
        """Returns the phase that runs `emit_task` on each task and the kernel's buffers."""
        outer_count, inner_count = self.outer_grid.block_count, self.inner_grid.block_count
        step_count = ceil_div(inner_count, self.step)

        def emit_indexed_task(task_index: Int, *buffers: Ref) -> None:
            range_index, outer = task_index // outer_count, self.outer_grid.get_block(task_index % outer_count)
            start, stop = ((range_index + side) * step_count // self.range_count * self.step for side in (0, 1))
            emit_task(Task(task_index, outer, self.inner_grid, start, stop), *buffers)

        return Phase(outer_count * self.range_count, emit_indexed_task)


def partition_blocks(inner_grid: Grid, thread_count: int, outer_grid: Grid = _SINGLE_BLOCK, step: int = 1) -> Partition:
    """Returns a partition with about `TASKS_PER_THREAD` tasks for each thread, if there are that many blocks."""
    range_count = ceil_div(TASKS_PER_THREAD * thread_count, outer_grid.block_count)
    return Partition(inner_grid, outer_grid, min(range_count, ceil_div(inner_grid.block_count, step)), step)


def make_block_phase(grid: Grid, cpu: CpuInfo, emit_block: Callable[..., None], *, with_next: bool = False) -> Phase:
    """Returns a phase that calls `emit_block` with each block, the next if `with_next`, and the kernel's arrays."""

    def emit_task(task: Task, *buffers: Ref) -> None:
        for blocks in task.loop_blocks():
            emit_block(*blocks[: 1 + with_next], *buffers[:-1])

    return partition_blocks(grid, cpu.thread_count).make_phase(emit_task)
