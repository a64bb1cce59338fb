"""Generated kernels under each of JAX's execution modes, and the environment variables that configure them."""

import json
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from unittest import mock

import jax
import numpy as np
import pytest
from cpu_cases import CASES
from cpu_harness import make_subprocess_options, parse_kernel_names
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from small_model import MANY_THREADS, SHAPES, apply_model
from support import oracles
from support.arrays import assert_close, draw_normals, jit_unoptimized, lower_to_text
from support.cpu_configs import override_cpu_config, requires_kernels

import jaxlayers as jl

pytestmark = requires_kernels


@pytest.fixture(autouse=True)
def plan_for_many_threads():
    with override_cpu_config(MANY_THREADS):
        yield


@cache
def compute_expected():
    return jit_unoptimized(partial(apply_model, library=oracles))(*draw_normals(*SHAPES))


def copy_function(function):
    """Returns a new function object, so that JAX lowers it again and the environment is read again."""
    return partial(function)


def test_concurrent_calls_are_bitwise_reproducible():
    case, thread_count = CASES["winograd"], 8  # multi-phase kernels, with partial sums for dw
    arguments, barrier = case.make_arguments(), threading.Barrier(thread_count)

    def compile_and_run(index):
        function, device_arguments = programs[index % 2], jax.device_put(arguments, jax.devices()[index % 2])
        barrier.wait(timeout=60)
        return [jax.tree.map(np.asarray, function(*device_arguments)) for _ in range(20)]

    programs = [jit_unoptimized(case.make_function()) for _ in range(2)]
    with case.override_environment(), ThreadPoolExecutor(thread_count) as pool:
        first, *others = (run for runs in pool.map(compile_and_run, range(thread_count)) for run in runs)
    assert_close(first, jit_unoptimized(case.make_function(oracles))(*arguments))
    for other in others:
        assert jax.tree.map(np.ndarray.tobytes, other) == jax.tree.map(np.ndarray.tobytes, first)


@pytest.mark.parametrize("kind", ["shard_map", "explicit"])
def test_each_device_runs_kernels_on_its_shard(kind):
    mesh, specs = jax.make_mesh((4,), ("batch",), (AxisType.Explicit,), devices=jax.devices()[:4]), (P("batch"), P())
    function = apply_model
    if kind == "shard_map":
        function = jax.shard_map(apply_model, mesh=mesh, in_specs=specs, out_specs=specs[0])
    with jax.set_mesh(mesh):
        arguments = list(map(jax.device_put, draw_normals(*SHAPES), specs))
        program = jit_unoptimized(copy_function(function)).lower(*arguments)
        y = program.compile()(*arguments)
    assert len(parse_kernel_names(program.as_text())) == 3
    assert_close(y, compute_expected())


def test_kernels_run_without_jit():
    x, w = draw_normals(*SHAPES)
    with jax.disable_jit():
        y = jl.lrn(jl.conv(x, w, padding=1, implementation="cpu"), implementation="cpu")
        assert_close(jl.max_pool(y, 2, implementation="cpu"), compute_expected())


def test_single_core_process_runs_kernels_from_persistent_cache(tmp_path):
    assert len(parse_kernel_names(lower_to_text(copy_function(apply_model), *draw_normals(*SHAPES)))) == 3
    options = make_subprocess_options("small_model.py", tmp_path)
    first, second = (json.loads(subprocess.run(**options, check=True, timeout=120).stdout) for _ in range(2))
    assert (first["was_cached"], second["was_cached"]) == (False, True)
    assert first["y"] == second["y"]
    assert_close(np.array(second["y"], np.float32), compute_expected())


def test_export_contains_no_generated_kernel():
    function, arguments = jax.jit(copy_function(apply_model)), draw_normals(*SHAPES)
    assert parse_kernel_names(function.lower(*arguments).as_text())  # the export must not reuse this lowering
    exported = jax.export.export(function)(*arguments)
    # The module text includes Python function names, so the name of this test must not contain the searched string.
    assert "custom_call" not in exported.mlir_module()
    assert_close(jit_unoptimized(exported.call)(*arguments), compute_expected())


NAMED_KERNELS = {
    "conv": lambda x, w: jl.conv(x, w, implementation="cpu"),
    "winograd": lambda x, w: jl.conv(x, w, implementation="cpu_winograd"),
    "lrn": lambda x, w: jl.lrn(x, implementation="cpu"),
    "max_pool": lambda x, w: jl.max_pool(x, 2, implementation="cpu"),
    "avg_pool": lambda x, w: jl.avg_pool(x, 2, implementation="cpu"),
}


@pytest.mark.parametrize("name", NAMED_KERNELS)
def test_named_kernel_rejects_export(name):
    with pytest.raises(ValueError, match=r'cannot be exported.*These can: "auto", "xla"'):
        jax.export.export(jax.jit(NAMED_KERNELS[name]))(*draw_normals(*SHAPES))


def test_environment_variable_disables_kernels(monkeypatch):
    monkeypatch.setenv("JAXLAYERS_CPU_KERNELS", "0")
    arguments = draw_normals(*SHAPES)
    program = jit_unoptimized(copy_function(apply_model)).lower(*arguments)
    assert parse_kernel_names(program.as_text()) == []
    assert_close(program.compile()(*arguments), compute_expected())
    for function in NAMED_KERNELS.values():
        with pytest.raises(ValueError, match="JAXLAYERS_CPU_KERNELS"):
            lower_to_text(copy_function(function), *arguments)


@pytest.mark.parametrize(
    ("setting", "value"), [("LANES", "5"), ("LANES", "wide"), ("THREADS", "0"), ("THREADS", "-2"), ("THREADS", "1.5")]
)
def test_invalid_environment_variable_is_named_in_error(setting, value):
    name = f"JAXLAYERS_CPU_{setting}"
    with (
        mock.patch.dict(os.environ, {name: value}),
        pytest.raises(ValueError, match=f"{name} must be .* but it is '?{value}"),
    ):
        lower_to_text(copy_function(apply_model), *draw_normals(*SHAPES))
