"""The number of threads for which kernels are planned, and how those threads wait for each other."""

import json
import os
import re
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from cpu_harness import make_subprocess_options
from support.cpu_configs import override_cpu_config, requires_kernels

import jaxlayers as jl

pytestmark = requires_kernels

CORE_COUNT = 4
IMAGE_SHAPE = (64, 64, 64, 32)
LARGE_LAYERS = {
    "conv": (jl.conv, IMAGE_SHAPE, (1, 1, 32, 32)),
    "lrn": (jl.lrn, IMAGE_SHAPE),
    "max_pool": (partial(jl.max_pool, window=2), IMAGE_SHAPE),
    "dense": (jl.dense, (65_536, 64), (64, 64)),
}
SMALL_CONV = (partial(jl.conv, padding="SAME"), (1, 8, 8, 16), (3, 3, 16, 16))


@pytest.fixture
def mock_host(monkeypatch):
    """Simulates a host with CORE_COUNT cores and no thread settings."""
    jax.devices()  # XLA must size its pool before a test sets NPROC
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(CORE_COUNT)), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: CORE_COUNT)
    for name in ("NPROC", "PJRT_NPROC", "JAXLAYERS_CPU_THREADS"):
        monkeypatch.delenv(name, raising=False)


def count_planned_threads(layer, *shapes):
    """Returns the row count of the last result of the layer's one kernel, which has a scratch row for each thread."""
    operands = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    text = jax.jit(partial(layer)).lower(*operands).as_text()  # a new function object is lowered again
    (row_count,) = re.findall(r"custom_call @jaxlayers_.*tensor<(\d+)x\d+xf32>\)$", text, re.MULTILINE)
    return int(row_count)


@pytest.mark.usefixtures("mock_host")
@pytest.mark.parametrize("name", LARGE_LAYERS)
@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, CORE_COUNT),
        ({"NPROC": "1"}, 1),
        ({"PJRT_NPROC": "1"}, 1),
        ({"PJRT_NPROC": "1", "NPROC": "3"}, 1),
        ({"PJRT_NPROC": "many", "NPROC": "1"}, 1),
        ({"NPROC": "16"}, CORE_COUNT),
        ({"JAXLAYERS_CPU_THREADS": "1"}, 1),
        ({"JAXLAYERS_CPU_THREADS": "16"}, CORE_COUNT),
        ({"JAXLAYERS_CPU_THREADS": "16", "NPROC": "1"}, 1),
    ],
    ids=str,
)
def test_thread_count_is_limited_by_cores_and_environment(name, variables, expected, monkeypatch):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    assert count_planned_threads(*LARGE_LAYERS[name]) == expected


@pytest.mark.usefixtures("mock_host")
def test_small_conv_is_planned_for_one_thread():
    assert count_planned_threads(*SMALL_CONV) == 1


@pytest.mark.usefixtures("mock_host")
def test_override_cpu_config_lifts_core_and_work_limits():
    with override_cpu_config((8, 64)):
        assert count_planned_threads(*LARGE_LAYERS["conv"]) == 64
        assert count_planned_threads(*SMALL_CONV) > 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_setaffinity")
def test_threads_that_sleep_between_phases_give_identical_results():
    options = make_subprocess_options("oversubscribed_pool.py")
    output = json.loads(subprocess.run(**options, check=True, timeout=300).stdout)  # a missed wake-up never returns
    assert output["sleep_count"] > 0
    assert output["distinct_result_count"] == 1
