"""Cross-lane operations on vectors."""

from collections.abc import Callable, Iterator, Sequence

from jaxlayers._codegen.control_flow import Variable, loop, when
from jaxlayers._codegen.emitter import get_emitter
from jaxlayers._codegen.memory import Ref
from jaxlayers._codegen.values import Bool, Condition, Int, Vector, make_lane_mask, shuffle_lanes, splat, where


def gather_lanes(row: Ref, length: int, indices: Sequence[int], padding: float) -> Vector:
    """Returns `row[indices]` for ascending `indices`, with `padding` for those outside the row's `length`.

    It loads nothing outside the row, and nothing outside the range of `indices` if they span a whole vector.
    """
    lane_count, result = get_emitter().lane_count, splat(padding)
    pending = {lane: index for lane, index in enumerate(indices) if 0 <= index < length}
    while pending:
        start = max(min(min(pending.values()), max(pending.values()) - lane_count + 1), 0)
        loaded = {lane: pending.pop(lane) - start for lane in list(pending) if pending[lane] < start + lane_count}
        mask = [lane_count + loaded[lane] if lane in loaded else lane for lane in range(lane_count)]
        result = shuffle_lanes(result, row.offset_by(start).load(length - start), mask)
    return result


def interleave_lanes(vectors: Sequence[Vector]) -> list[Vector]:
    """Returns vectors that hold lane 0 of each of `vectors`, then lane 1 of each, and so on."""
    lane_count, results = get_emitter().lane_count, []
    for start in range(0, len(vectors) * lane_count, lane_count):
        result, sources = vectors[0], [divmod(start + lane, len(vectors)) for lane in range(lane_count)]
        for index, vector in enumerate(vectors):
            mask = [lane_count + at if source == index else lane for lane, (at, source) in enumerate(sources)]
            result = shuffle_lanes(result, vector, mask)
        results.append(result)
    return results


def reduce_lanes(value: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
    """Reduces the lanes of `value` with `combine` in a butterfly, which leaves the result in every lane."""
    lane_count = get_emitter().lane_count
    for level in reversed(range(lane_count.bit_length() - 1)):
        value = combine(value, shuffle_lanes(value, value, [lane ^ (1 << level) for lane in range(lane_count)]))
    return value


def has_match(row: Ref, start: Int, stop: Int, predicate: Callable[[Vector], Condition]) -> Bool:
    """Returns whether `predicate` holds for any element of the contiguous `row` from `start` to `stop`."""
    found: Variable[Int] = Variable(0)
    for index in loop(stop, start=start, step=get_emitter().lane_count):
        matches = predicate(row.offset_by(index).load()) & make_lane_mask(stop - index)
        found.value = where(matches.any(), 1, found.value)
    return found.value > 0


def loop_true_lanes(mask: Condition) -> Iterator[Int]:
    with when(mask.any()):
        for lane in loop(get_emitter().lane_count):
            with when((mask & make_lane_mask(lane + 1) & ~make_lane_mask(lane)).any()):
                yield lane
