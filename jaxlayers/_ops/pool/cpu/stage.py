"""One stage of the blocked pool: a reduction over some adjacent axes, or its gradient."""

import functools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jaxlayers._codegen.control_flow import Variable, loop, switch_cases
from jaxlayers._codegen.copies import VectorRefs, loop_vector_groups
from jaxlayers._codegen.memory import Ref
from jaxlayers._codegen.prefetch import Prefetcher, advance_prefetchers
from jaxlayers._codegen.tiling import BlockSlice, loop_positions
from jaxlayers._codegen.values import Bool, Position, Vector, is_nan, minimum, splat, where
from jaxlayers._ops.pool.cpu.argmax import ArgmaxState, max_with_nan
from jaxlayers._ops.pool.cpu.axis import Axis, Range, encode_argmax_index

Region = Mapping[str, Range]  # outermost axis first
VectorGroup = list[VectorRefs]

# Longer sums are split into partial sums, because rounding error can grow linearly with length.
_MAX_SUM_LENGTH = 256


class PoolStage:
    """Computes `region` of one array by pooling another along `axes`. Both are indexed in whole-image coordinates."""

    def __init__(self, axes: Sequence[Axis], region: Region, x_region: Region, prefetchers: list[Prefetcher]) -> None:
        self._axes, self._x_region, self._prefetchers = axes, x_region, prefetchers
        names = list(region)
        first, stop = names.index(axes[0].name), names.index(axes[-1].name) + 1
        self._outer, self._pooled, self._inner = (
            {name: region[name] for name in part} for part in (names[:first], names[first:stop], names[stop:])
        )

    def _loop_positions(self) -> Iterator[tuple[Position, Position]]:
        for outer in loop_positions(self._outer):
            for position in loop_positions(self._pooled):
                advance_prefetchers(self._prefetchers)
                yield outer, position

    def _loop_groups(self, *arrays: Ref) -> Iterator[VectorGroup]:
        origin, size = to_block_slice(self._inner)
        return loop_vector_groups(size, *(array.at(origin) for array in arrays))

    def _loop_windows(self, targets: list[Ref], sources: list[Ref]) -> Iterator[tuple[Position, bool, VectorGroup]]:
        """Yields (output, is_border, group). Border windows overlap padding, and get separate bounds-checked code."""
        for outer, output in self._loop_positions():
            has_padding = [axis.has_padding_at(output[axis.name]) for axis in self._axes]
            for is_border in switch_cases(where(functools.reduce(operator.or_, has_padding), 1, 0), [False, True]):
                refs = [array.at({**outer, **output}) for array in targets] + [array.at(outer) for array in sources]
                for group in self._loop_groups(*refs):
                    yield output, is_border, group

    def _loop_taps(self, output: Position, taps: Region, is_border: bool) -> Iterator[tuple[Position, Position]]:
        """Yields the window offsets and the input position of each of `taps`, in row-major order."""
        for tap in loop_positions(taps, unrolled=not is_border):
            offsets = {axis.name: tap[axis.name] * axis.dilation for axis in self._axes}
            yield offsets, {a.name: a.get_window_start(output[a.name]) + offsets[a.name] for a in self._axes}

    def _get_taps(self, output: Position, skip_padding: bool) -> Region:
        return {a.name: a.get_valid_taps(output[a.name]) if skip_padding else Range(0, a.window) for a in self._axes}

    def emit_max(self, target: Ref, source: Ref) -> None:
        for output, is_border, group in self._loop_windows([target], [source]):
            maxima = [Variable(splat(-math.inf)) for _ in group]
            for _, position in self._loop_taps(output, self._get_taps(output, is_border), is_border):
                for accumulator, ((_, values), count) in zip(maxima, group, strict=True):
                    accumulator.value = max_with_nan(values.at(position).load(count), accumulator.value)
            _store_group(group, 0, (accumulator.value for accumulator in maxima))

    def emit_sum(self, target: Ref, source: Ref) -> None:
        last_axis = self._axes[-1].name
        for output, is_border, group in self._loop_windows([target], [source]):
            totals = [Variable(splat(0)) for _ in group]
            taps = self._get_taps(output, is_border)
            start, length = taps[last_axis]
            for offset in loop(length, step=_MAX_SUM_LENGTH):
                partial_sums = [Variable(splat(0)) for _ in group]
                chunk = {**taps, last_axis: Range(start + offset, minimum(length - offset, _MAX_SUM_LENGTH))}
                for _, position in self._loop_taps(output, chunk, is_border):
                    for partial_sum, ((_, values), count) in zip(partial_sums, group, strict=True):
                        partial_sum.value += values.at(position).load(count)
                for total, partial_sum in zip(totals, partial_sums, strict=True):
                    total.value += partial_sum.value
            _store_group(group, 0, self._apply_divisor(output, [total.value for total in totals]))

    def _apply_divisor(self, output: Position, values: list[Vector]) -> list[Vector]:
        if self._axes[0].divisor_bounds is None:
            return values
        scale = splat(1) / splat(math.prod(axis.get_divisor(output[axis.name]) for axis in self._axes))
        return [value * scale for value in values]

    def emit_argmax(self, indices: Ref, source: Ref, source_indices: Ref | None, values: Ref | None) -> None:
        """Stores each window's argmax in `indices` and, if another stage follows, the selected element in `values`.

        A NaN also resets the next stage's argmax. A negative index flags it, and arrives there in `source_indices`.
        """
        targets, sources = [indices, values or indices], [source, source_indices or source]
        for output, is_border, group in self._loop_windows(targets, sources):
            states, signs = [ArgmaxState() for _ in group], [Variable(splat(1)) for _ in group]
            for offsets, position in self._loop_taps(output, self._get_taps(output, skip_padding=False), is_border):
                is_valid: Bool = True
                for axis in self._axes if is_border else ():
                    is_valid &= (position[axis.name] > -1) & (position[axis.name] < axis.input_size)
                    position = {**position, axis.name: self._x_region[axis.name].clamp_position(position[axis.name])}
                index = encode_argmax_index(self._axes, offsets)
                for state, sign, ((*_, value_ref, index_ref), count) in zip(states, signs, group, strict=True):
                    value = where(is_valid, value_ref.at(position).load(count), splat(-math.inf))
                    if source_indices is None:
                        has_nan = is_nan(value)
                    else:
                        has_nan = where(is_valid, index_ref.at(position).load(count), splat(0)) < 0
                        state.best.value = where(has_nan, splat(math.nan), state.best.value)
                    state.add_candidate(value, index)
                    if values is not None:
                        sign.value = where(has_nan, splat(-1), sign.value)
            _store_group(group, 0, (state.index.value * sign.value for state, sign in zip(states, signs, strict=True)))
            if values is not None:
                _store_group(group, 1, (state.best.value for state in states))

    def emit_gradient(self, target: Ref, grads: Ref, indices: Ref | None) -> None:
        """Sums `grads` over the windows that cover each position. With `indices`, only the argmax receives them."""
        for outer, position in self._loop_positions():
            outputs = {axis.name: axis.get_covering_outputs(position[axis.name]) for axis in self._axes}
            arrays = [target.at({**outer, **position}), grads.at(outer)]
            if indices is not None:  # a row that no window reads has no indices, but its gradient is zero
                arrays.append(indices.at({name: self._x_region[name].clamp_position(i) for name, i in outer.items()}))
            for group in self._loop_groups(*arrays):
                totals = [Variable(splat(0)) for _ in group]
                for output in loop_positions(outputs):
                    for total, grad in zip(totals, self._load_gradients(group, position, output), strict=True):
                        total.value += grad
                _store_group(group, 0, (total.value for total in totals))

    def _load_gradients(self, group: VectorGroup, position: Position, output: Position) -> list[Vector]:
        """Returns the gradient that the window at `output` contributes to the input `position`."""
        grads = [refs[1].at(output).load(count) for refs, count in group]
        indices = [abs(ref.at(output).load(count)) for refs, count in group for ref in refs[2:]]
        if not indices:
            return self._apply_divisor(output, grads)
        offsets = {axis.name: position[axis.name] - axis.get_window_start(output[axis.name]) for axis in self._axes}
        index = encode_argmax_index(self._axes, offsets)
        return [where(argmax.equals(index), grad, splat(0)) for argmax, grad in zip(indices, grads, strict=True)]


def to_block_slice(region: Region) -> BlockSlice:
    return BlockSlice({name: r.start for name, r in region.items()}, {name: r.length for name, r in region.items()})


def _store_group(group: VectorGroup, array_index: int, values: Iterable[Vector]) -> None:
    for (refs, count), value in zip(group, values, strict=True):
        refs[array_index].store(value, count)
