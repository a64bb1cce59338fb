"""Times programs on an accelerator, where launch overhead can exceed the run time."""

import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.experimental.mosaic.gpu.profiler import Cupti

ROUND_COUNT, CALLS_PER_ROUND = 7, 16


def time_programs(programs: Mapping[str, jax.stages.Compiled], operands: Sequence[Any]) -> dict[str, float]:
    """Returns the median time in ms of each of `programs`. They are interleaved, so clock drift affects all equally."""
    measure_ms = _measure_kernel_ms if jax.default_backend() == "gpu" else _measure_wall_clock_ms
    rounds = [{name: measure_ms(program, operands) for name, program in programs.items()} for _ in range(ROUND_COUNT)]
    return {name: statistics.median(times[name] for times in rounds) for name in programs}


def _measure_kernel_ms(program: jax.stages.Compiled, operands: Sequence[Any]) -> float:
    """Returns the total device time of the kernels of `program`, as CUPTI measures it."""
    _, elapsed_ms = Cupti(finalize=False).measure(program)(*operands)
    return elapsed_ms


def _measure_wall_clock_ms(program: jax.stages.Compiled, operands: Sequence[Any]) -> float:
    """Returns the mean time of asynchronous calls of `program`, so launch overhead counts only if it dominates."""
    start_time = time.perf_counter()
    for _ in range(CALLS_PER_ROUND):
        result = program(*operands)
    jax.block_until_ready(result)
    return 1e3 * (time.perf_counter() - start_time) / CALLS_PER_ROUND
