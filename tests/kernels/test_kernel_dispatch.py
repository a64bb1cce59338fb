"""Tests when shipped measurements make "auto" select a Pallas kernel, and with which block sizes."""

import dataclasses
import re
from functools import partial
from types import SimpleNamespace

import jax
import pytest
from kernel_harness import IMPLEMENTATIONS, lower_for_cuda, trace_for_tpu

from benchmarks.gpu.cases import CASES, ConvCase, LrnCase, Trial
from benchmarks.gpu.measure import TrialRunner
from benchmarks.gpu.results import Results
from jaxlayers._dispatch import autotune_cache, shipped_results
from jaxlayers._dispatch.pallas import load_kernel
from jaxlayers._dispatch.report import Row

SMALL_CASES = {
    "lrn": LrnCase(image_size=2, channels=8, axis=-1, backward=True, batch_size=2),
    "conv": ConvCase(2, 3, 4, 2, batch_size=2),
}
parametrize_implementation = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)


def lowers_to_kernel(implementation, function, *operands):
    if implementation == "pallas_gpu":
        return "@mosaic_gpu" in lower_for_cuda(partial(function), *operands)
    return "@tpu_custom_call" in trace_for_tpu("TPU v5 lite", partial(function), *operands)[1]


def mock_local_devices(monkeypatch, device_kind):
    """Makes `jax.local_devices` return one device of `device_kind` for each accelerator backend."""
    get_devices = jax.local_devices
    fakes = [SimpleNamespace(device_kind=device_kind)]
    monkeypatch.setattr(
        jax, "local_devices", lambda backend=None: fakes if backend in ("cuda", "tpu") else get_devices()
    )


def make_runner(case, implementation="pallas_tpu"):
    return TrialRunner("a case", Trial(case, "float32"), implementation)


def make_measurement(case, implementation="pallas_tpu", speedups=(2,), **overrides):
    """Returns a synthetic measurement of `case`, in which the kernel's first variants have `speedups` over XLA."""
    runner = make_runner(case, implementation)
    times = {variant: 1 / speedup for variant, speedup in zip(runner.variants, speedups, strict=False)}
    return dataclasses.replace(runner.measurement, **{"rivals": {"xla": 1}, "variants": times} | overrides)


@pytest.fixture
def results_writer(tmp_path, monkeypatch):
    """A function that writes a shipped results file for a mocked device."""
    monkeypatch.setattr(shipped_results, "RESULTS_DIRECTORY", tmp_path)
    mock_local_devices(monkeypatch, "this device")

    def write_results(*measurements, implementation="pallas_tpu", **overrides):
        fields = {"platform": "any", "device": "this device", "versions": {"jax": jax.__version__}, "family": "any"}
        fields |= {"implementation": implementation, "tests_passed": True, "measurements": measurements}
        Results(**fields | overrides).write_json(tmp_path / f"{len(list(tmp_path.iterdir()))}.json")

    return write_results


def is_kernel_selected(case, dtype="float32", **options):
    return lowers_to_kernel("pallas_tpu", partial(case.run_pass, "auto", **options), *case.get_operand_types(dtype))


def test_conv_result_applies_to_same_kind_within_measured_sizes(results_writer):
    small, large = ConvCase(4, 16, 8, 2, batch_size=2), ConvCase(8, 32, 24, 4, batch_size=8)
    medium = ConvCase(6, 24, 16, 3, batch_size=5)
    assert not is_kernel_selected(medium)
    results_writer(make_measurement(small), make_measurement(large))
    assert all(map(is_kernel_selected, [small, medium, large]))
    out_of_range = [
        {"batch_size": 1},
        {"batch_size": 9},
        {"image_size": 20},
        {"in_channels": 40},
        {"out_channels": 32},
        {"image_size": 9, "stride": 2},
    ]
    other_kinds = [{"bias": False}, {"in_channels": 20}, {"out_channels": 9}, {"groups": 2}]
    assert [
        override for override in out_of_range + other_kinds if is_kernel_selected(medium._replace(**override))
    ] == []
    assert not is_kernel_selected(medium, "bfloat16")
    assert not is_kernel_selected(medium, precision="highest")


def test_lrn_result_applies_to_same_kind_within_measured_sizes(results_writer):
    medium = LrnCase(3, 16, -1, backward=True, batch_size=2)
    results_writer(
        make_measurement(medium._replace(image_size=2, channels=8)),
        make_measurement(medium._replace(image_size=4, channels=24)),
    )
    assert is_kernel_selected(medium)
    overrides = [{"batch_size": 9}, {"channels": 32}, {"channels": 12}, {"axis": 1}, {"backward": False}]
    assert [override for override in overrides if is_kernel_selected(medium._replace(**override))] == []


def test_result_applies_only_to_measured_kernel(results_writer):
    few_channels, dense = ConvCase(4, 8, 8, 2, batch_size=2), ConvCase(4, 16, 8, 2, batch_size=2)
    results_writer(make_measurement(few_channels), make_measurement(dense, speedups=[0.5]))
    assert is_kernel_selected(few_channels)
    assert not is_kernel_selected(dense)


@pytest.mark.parametrize(
    ("measurement_overrides", "file_overrides", "is_selected"),
    [
        ({"speedups": [1.06]}, {}, True),
        ({"speedups": [1.04]}, {}, False),
        ({"speedups": [1, 2]}, {}, False),  # no single variant is faster on both cases
        ({"speedups": []}, {}, False),  # the run timed out
        ({"rivals": {}}, {}, False),
        ({"wrong": {"another variant": "error of 1"}}, {}, False),
        ({}, {"tests_passed": False}, False),
        ({}, {"device": "other"}, False),
        ({}, {"versions": {"jax": "0.9.0"}}, False),
    ],
    ids=str,
)
def test_selection_requires_correctness_and_speedup_on_every_case(
    measurement_overrides, file_overrides, is_selected, results_writer
):
    case = SMALL_CASES["conv"]
    results_writer(
        make_measurement(case), make_measurement(case._replace(batch_size=4), **measurement_overrides), **file_overrides
    )
    assert is_kernel_selected(case) == is_selected


def test_slower_second_measurement_deselects_kernel(results_writer):
    case = SMALL_CASES["conv"]
    results_writer(make_measurement(case))
    results_writer(make_measurement(case, speedups=[0.9]))
    assert not is_kernel_selected(case)


def test_removed_variant_is_not_selected(results_writer):
    results_writer(make_measurement(SMALL_CASES["conv"], variants={"removed": 0.1}))
    assert not is_kernel_selected(SMALL_CASES["conv"])


def list_lowered_ops(implementation, function, *operands):
    """Returns the StableHLO ops of `function` and their types. Kernel bodies are omitted: they embed call stacks."""
    platform = "cuda" if implementation == "pallas_gpu" else "tpu"
    text = jax.jit(partial(function)).trace(*operands).lower(lowering_platforms=(platform,)).as_text()
    return sorted(re.findall(r"(stablehlo\.\w+).* : (.*)", text))


@parametrize_implementation
@pytest.mark.parametrize("name", ["lrn27_last_backward", "depthwise112", "res14"])
def test_auto_runs_benchmarked_program_with_fastest_blocks(implementation, name, results_writer, monkeypatch):
    case = CASES[name]._replace(bias=False) if name == "res14" else CASES[name]
    runner, calls = make_runner(case, implementation), []
    kernel = load_kernel(implementation.removeprefix("pallas_"), runner.measurement.kernel)
    entry_point = "compute_lrn" if isinstance(case, LrnCase) else "compute_weight_grad"
    original = getattr(kernel, entry_point)
    monkeypatch.setattr(
        kernel, entry_point, lambda *args, **options: calls.append(options) or original(*args, **options)
    )
    results_writer(make_measurement(case, implementation, speedups=[2, 3]), implementation=implementation)
    best_variant = runner.variants[1]
    timed_ops = list_lowered_ops(implementation, runner.make_program(best_variant), *runner.operand_types)
    assert list_lowered_ops(implementation, partial(case.run_pass, "auto"), *runner.operand_types) == timed_ops
    assert calls[0] == calls[-1]
    assert (calls[-1]["blocks"], calls[-1].get("bias", False)) == (best_variant, getattr(case, "bias", False))


def test_autotune_cache_entry_uses_fastest_shipped_blocks(results_writer, monkeypatch):
    case = SMALL_CASES["conv"]
    results_writer(make_measurement(case, speedups=[2, 3]))
    monkeypatch.setattr(autotune_cache, "load_result", lambda op, target: Row("", "", {}, {}, "xla", "pallas_tpu"))
    runner = make_runner(case)
    programs = [partial(case.run_pass, "auto"), *map(runner.make_program, runner.variants[:2])]
    auto_ops, default_ops, best_ops = (
        list_lowered_ops("pallas_tpu", program, *runner.operand_types) for program in programs
    )
    assert auto_ops == best_ops != default_ops


@pytest.mark.parametrize("case", SMALL_CASES.values(), ids=SMALL_CASES)
def test_auto_mesh_selects_kernel_only_inside_shard_map(case, results_writer):
    global_case = case._replace(batch_size=2 * case.batch_size)
    results_writer(
        make_measurement(case, "pallas_gpu"), make_measurement(global_case, "pallas_gpu"), implementation="pallas_gpu"
    )
    mesh = jax.sharding.AbstractMesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
    function = partial(case.run_pass, "auto")
    sharded_types = [
        aval.update(sharding=jax.NamedSharding(mesh, jax.P("batch")))
        for aval in global_case.get_operand_types("float32")
    ]
    assert not lowers_to_kernel("pallas_gpu", function, *sharded_types)
    assert lowers_to_kernel(
        "pallas_gpu",
        jax.shard_map(function, mesh=mesh, out_specs=jax.P("batch"), in_specs=jax.P("batch")),
        *sharded_types,
    )
