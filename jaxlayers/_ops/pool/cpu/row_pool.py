"""The pooling kernel for small windows with channels first. It vectorizes along rows, so it needs no transpose."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jax import Array

from jaxlayers._codegen import kernel
from jaxlayers._codegen.control_flow import Variable, loop
from jaxlayers._codegen.cost_model import L2_BUDGET_BYTES
from jaxlayers._codegen.cpu_info import CpuInfo
from jaxlayers._codegen.kernel import Kernel
from jaxlayers._codegen.lanes import gather_lanes, interleave_lanes
from jaxlayers._codegen.memory import Ref, allocate_scratch
from jaxlayers._codegen.partition import TASKS_PER_THREAD, make_block_phase
from jaxlayers._codegen.shapes import FLOAT_BYTES, compute_strides
from jaxlayers._codegen.tiling import BlockSlice, Grid, loop_positions
from jaxlayers._codegen.values import Bool, Int, Position, Vector, make_vector, splat, where
from jaxlayers._core.integers import ceil_div
from jaxlayers._ops.pool.cpu.argmax import ArgmaxState, max_with_nan
from jaxlayers._ops.pool.cpu.axis import Range, encode_argmax_index, has_low_overlap, make_axes
from jaxlayers._ops.pool.descriptor import PoolDescriptor

PLANE = "plane"  # one channel of one example
# Each tap costs a load and several shuffles, and a larger stride needs more shuffles.
_MAX_TAPS, _MAX_SPAN, _MAX_STRIDE = 27, 8, 3
_MAX_BLOCK_BYTES = 4 * L2_BUDGET_BYTES


class _Lanes(NamedTuple):
    """A vector's columns: the static `columns`, which determine the boundary handling, plus a run-time `shift`."""

    columns: range
    shift: Int


def is_supported(pool: PoolDescriptor, cpu: CpuInfo) -> bool:
    *outer, row = axes = make_axes(pool)
    is_small = math.prod(pool.window) <= _MAX_TAPS and row.span <= _MAX_SPAN and row.stride <= _MAX_STRIDE
    is_fast = is_small and (pool.reduction == "sum" or has_low_overlap(axes)) and 2 * row.output_size > cpu.lane_count
    has_outside_window = row.low_padding >= row.span or row.get_window_start(row.output_size - 1) >= row.input_size
    inner_size = math.prod(max(axis.input_size, axis.output_size) for axis in axes[1:])
    min_block_bytes = (outer[0].span * inner_size if outer else row.input_size) * FLOAT_BYTES
    return pool.channels_first and is_fast and not has_outside_window and min_block_bytes <= _MAX_BLOCK_BYTES


class RowPool:
    """Each block is a slice of one plane along its first axis. In 1D it is a whole plane."""

    def __init__(self, pool: PoolDescriptor, cpu: CpuInfo) -> None:
        self._pool, self._cpu = pool, cpu
        *self._outer, self._row = self._axes = make_axes(pool)
        planes = math.prod(pool.batch) * pool.channels
        self._x_strides = compute_strides({PLANE: planes, **{axis.name: axis.input_size for axis in self._axes}})
        self._y_strides = compute_strides({PLANE: planes, **{axis.name: axis.output_size for axis in self._axes}})
        rows = {axis.name: axis.input_size if pool.is_gradient else axis.output_size for axis in self._outer}
        task_count = TASKS_PER_THREAD * cpu.thread_count
        plane_bytes = self._x_strides[PLANE] * FLOAT_BYTES
        blocks_per_plane = max(ceil_div(task_count, planes), ceil_div(plane_bytes, L2_BUDGET_BYTES))
        first_axis = {name: ceil_div(rows[name], blocks_per_plane) for name in list(rows)[:1]}
        self._grid = Grid({PLANE: planes, **rows}, {PLANE: 1, **rows, **first_axis}, [PLANE, *rows])

    def call_kernel(self, *operands: Array) -> Array:
        emit_block = self._emit_backward if self._pool.is_gradient else self._emit_forward
        phase = make_block_phase(self._grid, self._cpu, emit_block)
        return kernel.call_kernel(Kernel([phase], [self._pool.results[0].memory_type]), self._cpu, *operands)[0]

    def _loop_vectors(self, length: int, is_border: Callable[[int], Bool]) -> Iterator[_Lanes]:
        """Loops over a row of `length`. Border vectors are peeled, and the last overlaps its predecessor to be full."""
        width = self._cpu.lane_count
        *starts, last = (min(start, max(length - width, 0)) for start in range(0, length, width))
        interior = [start for start in starts if not (is_border(start) or is_border(start + width - 1))]
        for start in sorted({*starts} - {*interior}):
            yield _Lanes(range(start, start + width), 0)
        for shift in loop(len(interior) * width, step=width):
            yield _Lanes(range(interior[0], interior[0] + width), shift)
        yield _Lanes(range(last, last + width), 0)

    def _loop_outputs(self, region: dict[str, Range]) -> Iterator[tuple[Position, _Lanes]]:
        for output in loop_positions(region):
            for lanes in self._loop_vectors(self._row.output_size, self._row.has_padding_at):
                yield output, lanes

    def _loop_taps(self, x: Ref, output: Position, lanes: _Lanes, padding: float) -> Iterator[tuple[Position, Vector]]:
        """Yields the window offsets and the value of each tap, in row-major order."""
        row = self._row
        for tap in loop_positions({axis.name: Range(0, axis.window) for axis in self._outer}, unrolled=True):
            offsets = {axis.name: tap[axis.name] * axis.dilation for axis in self._outer}
            x_row = x.offset_by(lanes.shift * row.stride)
            is_valid: Bool = True
            for axis in self._outer:
                position = axis.get_window_start(output[axis.name]) + offsets[axis.name]
                if axis.is_padded:
                    is_valid &= (position > -1) & (position < axis.input_size)
                    position = Range(0, axis.input_size).clamp_position(position)
                x_row = x_row.at({axis.name: position})
            for offset in range(0, row.span, row.dilation):
                columns = [row.get_window_start(column) + offset for column in lanes.columns]
                value = gather_lanes(x_row, row.input_size, columns, padding)
                yield {**offsets, row.name: offset}, where(is_valid, value, splat(padding))

    def _store_output(self, array: Ref, output: Position, lanes: _Lanes, value: Vector) -> None:
        array.at(output).offset_by(lanes.shift + lanes.columns.start).store(value, self._row.output_size)

    def _apply_divisor(self, value: Vector, output: Position, columns: Iterable[int]) -> Vector:
        if self._row.divisor_bounds is None:
            return value
        row_count = math.prod(axis.get_divisor(output[axis.name]) for axis in self._outer)
        return value * (splat(1) / (splat(row_count) * make_vector(map(self._row.get_static_divisor, columns))))

    def _get_region(self, block: BlockSlice) -> dict[str, Range]:
        return {axis.name: Range(block.origin[axis.name], block.size[axis.name]) for axis in self._outer}

    def _emit_forward(self, block: BlockSlice, x: Ref, y: Ref) -> None:
        plane = {PLANE: block.origin[PLANE]}
        x, y = x.view(self._x_strides).at(plane), y.view(self._y_strides).at(plane)
        identity, reducer = (-math.inf, max_with_nan) if self._pool.reduction == "max" else (0, Vector.__add__)
        for output, lanes in self._loop_outputs(self._get_region(block)):
            accumulator = Variable(splat(identity))
            for _, value in self._loop_taps(x, output, lanes, identity):
                accumulator.value = reducer(value, accumulator.value)
            self._store_output(y, output, lanes, self._apply_divisor(accumulator.value, output, lanes.columns))

    def _emit_argmax(self, x: Ref, region: dict[str, Range]) -> Ref:
        """Returns scratch with the argmax indices of the windows that cover `region` of `x`."""
        outputs = {axis.name: axis.get_output_range(region[axis.name]) for axis in self._outer}
        max_shape = {axis.name: axis.get_max_output_count(self._grid.block_shape[axis.name]) for axis in self._outer}
        indices = allocate_scratch({**max_shape, self._row.name: self._row.output_size})
        indices = indices.at({name: 0 - start for name, (start, _) in outputs.items()})
        for output, lanes in self._loop_outputs(outputs):
            state = ArgmaxState()
            for offsets, value in self._loop_taps(x, output, lanes, -math.inf):
                state.add_candidate(value, encode_argmax_index(self._axes, offsets))
            self._store_output(indices, output, lanes, state.index.value)
        return indices

    def _emit_backward(self, block: BlockSlice, *buffers: Ref) -> None:
        """Splits each row of dx into cells of one stride, accumulates one vector per phase, and interleaves them."""
        *x, dy, dx = buffers
        row, region, plane = self._row, self._get_region(block), {PLANE: block.origin[PLANE]}
        dy, dx = dy.view(self._y_strides).at(plane), dx.view(self._x_strides).at(plane)
        indices = self._emit_argmax(x[0].view(self._x_strides).at(plane), region) if x else None

        def is_border(cell: int) -> Bool:
            columns = [cell + delta for phase in range(row.stride) for delta, _ in row.list_readers(phase)]
            return any(not 0 <= column < row.output_size or row.has_padding_at(column) for column in columns)

        for position in loop_positions(region):
            outputs = {axis.name: axis.get_covering_outputs(position[axis.name]) for axis in self._outer}
            for cells in self._loop_vectors(ceil_div(row.input_size, row.stride), is_border):
                totals = [Variable(splat(0)) for _ in range(row.stride)]
                for output in loop_positions(outputs):
                    for phase, total in enumerate(totals):
                        for grad in self._load_gradients(dy, indices, position, output, cells, phase):
                            total.value += grad
                starts = range(cells.columns.start * row.stride, row.input_size, self._cpu.lane_count)
                for start, value in zip(starts, interleave_lanes([total.value for total in totals]), strict=False):
                    dx.at(position).offset_by(cells.shift * row.stride + start).store(value, row.input_size - start)

    def _load_gradients(
        self, dy: Ref, indices: Ref | None, position: Position, output: Position, cells: _Lanes, phase: int
    ) -> Iterator[Vector]:
        """Yields the gradient that each window in the row `output` contributes to `phase` of `cells`."""
        row = self._row
        offsets = {axis.name: position[axis.name] - axis.get_window_start(output[axis.name]) for axis in self._outer}
        for delta, offset in row.list_readers(phase):
            columns = [cell + delta for cell in cells.columns]
            grad = gather_lanes(dy.at(output).offset_by(cells.shift), row.output_size, columns, 0)
            if indices is None:
                yield self._apply_divisor(grad, output, columns)
            else:
                argmax = gather_lanes(indices.at(output).offset_by(cells.shift), row.output_size, columns, 0)
                index = encode_argmax_index(self._axes, {**offsets, row.name: offset})
                yield where(argmax.equals(index), grad, splat(0))
