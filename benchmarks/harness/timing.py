"""Times candidate implementations in interleaved rounds, and checks that their results agree."""

import os
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Call = Callable[[], Any]
Candidates = dict[str, Call]
Row = dict[str, Any]

_ROUND_COUNT = 6
_SPIN_WAIT_SECONDS = 0.02  # a candidate's threads spin for this long after its last call
# A first call that exceeds both this time and this multiple of the fastest is not explained by warm-up.
_SLOW_THRESHOLD_MS, _SLOW_THRESHOLD_RATIO = 500, 5
# "auto" is measured without the user's autotune cache.
_empty_cache_directory = tempfile.TemporaryDirectory()
os.environ["JAXLAYERS_CACHE_DIR"] = _empty_cache_directory.name
_rng = np.random.default_rng(0)


def sample_normal(*shape: int, dtype: Any = jnp.float32) -> Array:
    """Samples standard normal values with no exact zero.

    One zero weight would make its channel fall back from Winograd to direct convolution.
    """
    values = _rng.standard_normal(shape, np.float32)
    return jnp.asarray(np.where(values == 0, np.float32(1), values), dtype)


def make_blocking_call(function: Callable[..., Any], *args: Any) -> Call:
    return lambda: jax.block_until_ready(function(*args))


def compile_call(function: Callable[..., Any], *args: Any) -> Call:
    """Compiles `function` for `args` ahead of time, so that the first call's time excludes compilation."""
    return make_blocking_call(jax.jit(function).lower(*args).compile(), *args)


def make_stateful_call(step: Callable[..., Any], state: Any, *args: Any) -> Call:
    """Returns a call that passes `step` its previous result. `state` is copied first, so `step` may donate it."""
    states = [jax.tree.map(jnp.copy, state)]

    def advance_state() -> Any:
        states.append(jax.block_until_ready(step(states.pop(), *args)))
        return states[-1]

    return advance_state


def make_forward_backward(function: Callable[..., Array]) -> Callable[..., Any]:
    """Returns a function of `(dy, *args)` that computes `function(*args)` and its VJP for the cotangent `dy`."""

    def run_forward_backward(dy: Array, *args: Any) -> Any:
        y, vjp = jax.vjp(function, *args)
        return y, vjp(dy)

    return run_forward_backward


def make_scan_call(function: Callable[..., Any], repeat_count: int, *args: Any) -> Call:
    """Returns a call that runs `function` `repeat_count` times in `lax.scan`. XLA cannot hoist or eliminate it."""

    def run_iteration(carry: Any, _: None) -> tuple[Any, None]:
        args, _ = lax.optimization_barrier(carry)  # makes the arguments depend on the previous results
        return (args, function(*args)), None

    # The carry is donated so that copying it is not timed.
    run_scan = jax.jit(lambda carry: lax.scan(run_iteration, carry, length=repeat_count)[0], donate_argnums=0)
    return make_stateful_call(run_scan, (args, function(*args)))


def _time_call(call: Call) -> tuple[Any, float]:
    start_time = time.perf_counter()
    result = call()
    return result, 1e3 * (time.perf_counter() - start_time)


def measure_min_time(call: Call, round_seconds: float) -> float:
    """Repeats `call` for `round_seconds`, and returns its minimum time in ms."""
    time.sleep(_SPIN_WAIT_SECONDS)
    min_ms, deadline = float("inf"), time.perf_counter() + round_seconds
    while time.perf_counter() < deadline:
        min_ms = min(min_ms, _time_call(call)[1])
    return min_ms


def _run_rounds(candidates: Mapping[str, Call], round_seconds: float) -> dict[str, float]:
    rounds = [
        {name: measure_min_time(call, round_seconds) for name, call in candidates.items()} for _ in range(_ROUND_COUNT)
    ]
    return {name: min(times[name] for times in rounds) for name in candidates}


def run_benchmark(candidates: Mapping[str, Call], round_seconds: float = 0.15) -> dict[str, float]:
    """Returns each candidate's minimum time in ms. Rounds are interleaved, so that machine noise affects all alike."""
    for call in candidates.values():
        call()
    return _run_rounds(candidates, round_seconds)


def run_checked_benchmark(
    candidates: Mapping[str, Call], check_results: Callable[[Row], None], round_seconds: float
) -> dict[str, float]:
    """Times precompiled `candidates` after passing their first results to `check_results`. Very slow ones run once."""
    results, first_times = {}, {}
    for name, call in candidates.items():
        results[name], first_times[name] = _time_call(call)
    check_results(results)
    results.clear()
    threshold_ms = max(_SLOW_THRESHOLD_MS, _SLOW_THRESHOLD_RATIO * min(first_times.values()))
    fast_candidates = {name: call for name, call in candidates.items() if first_times[name] < threshold_ms}
    return first_times | _run_rounds(fast_candidates, round_seconds)


def select_fastest_variants(times: Mapping[str, float]) -> dict[str, float]:
    """Reduces `times` keyed by "name: variant", such as "PyTorch: channels last", to the minimum for each name."""
    min_times: dict[str, float] = {}
    for variant, ms in times.items():
        name = variant.partition(":")[0]
        min_times[name] = min(ms, min_times.get(name, ms))
    return min_times


def assert_close(name: str, actual: Any, expected: Any, tolerance: float = 1e-4) -> None:
    for actual_leaf, expected_leaf in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        actual_leaf, expected_leaf = np.asarray(actual_leaf, np.float32), np.asarray(expected_leaf, np.float32)
        error = np.abs(actual_leaf - expected_leaf).max() / np.abs(expected_leaf).max()
        if not error <= tolerance:
            raise AssertionError(f"{name}: the error relative to the largest value is {error:.1e}, above {tolerance=}")


def compute_speedups(times: Mapping[str, float]) -> dict[str, float]:
    fastest_baseline_ms = min(ms for name, ms in times.items() if name != "jaxlayers")
    return {
        "x plain JAX": times["plain JAX"] / times["jaxlayers"],
        "x fastest baseline": fastest_baseline_ms / times["jaxlayers"],
    }


def compare_with_baseline(
    name: str, candidates: Mapping[str, Call], tolerance: float = 1e-4, round_seconds: float = 0.15
) -> Row:
    """Checks that the "jaxlayers" and "plain JAX" candidates agree within `tolerance`, and returns a row of times."""

    def check_results(results: Row) -> None:
        assert_close(name, results["jaxlayers"], results["plain JAX"], tolerance)

    times = run_checked_benchmark(candidates, check_results, round_seconds)
    return {"Case": name, **times, "x plain JAX": compute_speedups(times)["x plain JAX"]}


def measure_compilation(function: Callable[..., Any], *args: Any, **jit_options: Any) -> tuple[Any, float, float]:
    """Returns `function` compiled for `args`, the seconds to trace and compile it, and its temporary memory in MB."""
    start_time = time.perf_counter()
    compiled = jax.jit(function, **jit_options).lower(*args).compile()
    memory_stats: Any = compiled.memory_analysis()
    return compiled, time.perf_counter() - start_time, memory_stats.temp_size_in_bytes / 1e6
