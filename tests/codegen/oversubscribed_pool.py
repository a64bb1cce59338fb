"""Runs multi-phase kernels on 8 threads that share one core, until threads have slept at the end of a phase.

Prints as JSON the number of sleeps and of distinct results.
"""

import ctypes
import json
import os

import jax
import numpy as np
from cpu_cases import make_winograd_case
from llvmlite import binding
from support import oracles
from support.arrays import assert_close, jit_unoptimized

THREAD_COUNT, MIN_SLEEP_COUNT, MAX_RUN_COUNT = 8, 50, 2000
# A task must be long enough for the scheduler to preempt its thread.
CASE = make_winograd_case((8, 16, 16, 128), (3, 3), 128, "y dw", padding=1, threads=THREAD_COUNT)

_WAIT_TYPE = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
_pthread_cond_wait = _WAIT_TYPE(("pthread_cond_wait", ctypes.CDLL(None)))
_sleeps = []


@_WAIT_TYPE
def record_sleep(condition, mutex):
    _sleeps.append(condition)
    return _pthread_cond_wait(condition, mutex)


def main():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    os.environ["PJRT_NPROC"] = str(THREAD_COUNT)
    jax.config.update("jax_platforms", "cpu")
    binding.add_symbol("pthread_cond_wait", ctypes.cast(record_sleep, ctypes.c_void_p).value)  # for generated code only
    arguments, distinct_results = CASE.make_arguments(), set()
    with CASE.override_environment():
        executable = jit_unoptimized(CASE.make_function()).lower(*arguments).compile()
    for run_index in range(MAX_RUN_COUNT):
        results = jax.tree.map(np.asarray, executable(*arguments))
        distinct_results.add(tuple(array.tobytes() for array in jax.tree.leaves(results)))
        if run_index > 0 and len(_sleeps) >= MIN_SLEEP_COUNT:
            break
    assert_close(results, jit_unoptimized(CASE.make_function(oracles))(*arguments))
    print(json.dumps({"sleep_count": len(_sleeps), "distinct_result_count": len(distinct_results)}))


if __name__ == "__main__":
    main()
