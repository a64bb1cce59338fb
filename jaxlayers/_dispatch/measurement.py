"""Validates and times the candidate implementations of one op."""

import statistics
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array

from jaxlayers._dispatch.descriptor import ArrayType, OpDescriptor
from jaxlayers._dispatch.implementation import Implementation, Run
from jaxlayers._dispatch.lax_rules import use_lax_lowering
from jaxlayers._dispatch.registry import Selection
from jaxlayers._dispatch.report import Row
from jaxlayers._dispatch.shipped_results import MIN_SPEEDUP
from jaxlayers._dispatch.target import Target

Call = Callable[[], list[Array]]

_ROUND_COUNT = 5
_MIN_SECONDS_PER_ROUND = 0.02
# Cost estimates are rough, but a candidate at this multiple of the minimum is not worth timing.
_MAX_COST_RATIO = 20


def list_timed_candidates(selection: Selection) -> list[str]:
    """Returns the names worth timing, in registry order. The first candidate is the reference, so it is always kept."""
    registry, op, target = selection
    costs = registry.estimate_costs(op, target)
    max_cost = _MAX_COST_RATIO * min(costs.values())
    first, *others = (candidate.name for candidate in registry.list_candidates(op, target))
    return [first, *(name for name in others if name not in costs or costs[name] <= max_cost)]


def measure_candidates(selection: Selection) -> Row:
    registry, op, target = selection
    device, rng = jax.local_devices(backend=target.platform)[0], np.random.default_rng(0)
    samples = (rng.standard_normal(each.memory_type.shape, np.float32).astype(each.dtype) for each in op.operands)
    operands = [jax.device_put(sample, device) for sample in samples]
    calls: dict[str, Call] = {}
    dropped: dict[str, str] = {}
    expected = None
    for name in list_timed_candidates(selection):
        try:
            call = _compile_candidate(selection, name, operands)
            results = [np.asarray(result, np.float64) for result in call()]
        except Exception as error:  # compilers and devices raise many exception types
            first_line = str(error).strip().partition("\n")[0]
            dropped[name] = f"{type(error).__name__}: {first_line:.120}"
            continue
        # The first candidate that runs is the reference for the others.
        expected = results if expected is None else expected
        max_error = np.max(list(map(_compute_relative_error, results, expected)))
        if max_error <= _get_tolerance(operands[0].dtype, target):
            calls[name] = call
        else:
            dropped[name] = f"wrong values, with relative error {max_error:.1e}"
    times, heuristic = _time_interleaved(calls), registry.select_by_heuristic(op, target).name
    min_times = {name: min(samples) for name, samples in times.items()}
    return Row(op.layer_name, op.pass_name, min_times, dropped, heuristic, _select_fastest(times, heuristic))


def wrap_in_memory_order[T: OpDescriptor](implementation: Implementation[T], op: T, target: Target) -> Run:
    """Returns `implementation.run` on arrays in the caller's layout, so that timings include any transposes."""

    def run_in_memory_order(*arrays: Array) -> list[Array]:
        results = implementation.run(op, target, *map(ArrayType.from_memory_order, op.operands, arrays))
        return list(map(ArrayType.to_memory_order, op.results, results))

    return run_in_memory_order


def _compile_candidate(selection: Selection, name: str, operands: Sequence[Array]) -> Call:
    registry, op, target = selection
    run = wrap_in_memory_order(registry.get_best_variant(name, op, target), op, target)
    with use_lax_lowering():
        compiled = jax.jit(run).lower(*operands).compile()
    return lambda: jax.block_until_ready(compiled(*operands))


def _compute_relative_error(result: np.ndarray, expected: np.ndarray) -> float:
    """Returns the maximum error relative to the largest finite `expected` value. Equal infinities match."""
    differs = result != expected
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.abs(result[differs] - expected[differs]).max(initial=0) / (largest or 1)


def _get_tolerance(dtype: np.dtype, target: Target) -> float:
    # By default, accelerators multiply float32 with a reduced mantissa.
    return 1e-4 if dtype.itemsize >= 4 and target.platform == "cpu" else 2e-2


def _time_interleaved(calls: dict[str, Call]) -> dict[str, list[float]]:
    """Returns each call's minimum seconds per round. Interleaving spreads transient load over all `calls`."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUND_COUNT):
        for name, call in calls.items():
            samples: list[float] = []
            while len(samples) < 2 or sum(samples) < _MIN_SECONDS_PER_ROUND:
                start = time.perf_counter()
                call()
                samples.append(time.perf_counter() - start)
            times[name].append(min(samples))
    return times


def _select_fastest(times: dict[str, list[float]], heuristic: str) -> str:
    """Returns `heuristic`, unless another candidate's median time beats its minimum time by `MIN_SPEEDUP`."""
    fastest = min(times, key=lambda name: statistics.median(times[name]), default=heuristic)
    if heuristic in times and statistics.median(times[fastest]) * MIN_SPEEDUP > min(times[heuristic]):
        return heuristic
    return fastest
