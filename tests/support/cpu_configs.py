"""The vector widths and thread counts for which tests generate kernels, regardless of the host CPU."""

import contextlib
import os
from unittest import mock

import jax
import pytest

from jaxlayers._codegen.cpu_info import detect_cpu_info

LANE_COUNTS, THREAD_COUNTS = (8, 4, 16), (1, 3, 64)
CPU_CONFIGS = [(lanes, threads) for threads in THREAD_COUNTS for lanes in LANE_COUNTS]

requires_kernels = pytest.mark.skipif(
    jax.default_backend() != "cpu" or detect_cpu_info() is None,
    reason="generated kernels need a supported CPU back end",
)


@contextlib.contextmanager
def override_cpu_config(cpu_config):
    """Lowers programs for `cpu_config`: (lanes, threads), or None for no override.

    Lifts the limits that the core count and a layer's work put on a plan's threads. At run time, a kernel still uses no
    more threads than XLA's pool has.
    """
    if cpu_config is None:
        yield
        return
    lane_count, thread_count = cpu_config
    with (
        mock.patch.dict(os.environ, JAXLAYERS_CPU_LANES=str(lane_count), JAXLAYERS_CPU_THREADS=str(thread_count)),
        mock.patch("jaxlayers._codegen.cpu_info.count_pool_threads", return_value=thread_count),
        mock.patch("jaxlayers._dispatch.cpu._MIN_WORK_PER_THREAD", 1),
    ):
        yield
