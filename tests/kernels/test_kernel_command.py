"""Tests `benchmarks.kernels` without an accelerator. `rehearsal.py` runs it end to end, which is too slow for CI."""

import re
import subprocess
import sys

import pytest
import rehearsal
from kernel_harness import use_kernel_backend

import jaxlayers as jl
from benchmarks import kernel_report, kernels
from benchmarks.gpu import cases, measure, timer
from benchmarks.gpu.results import Results
from pallas_kernels.tpu import lrn
from pallas_kernels.tpu.weight_grad import depthwise

DEVICE_INFO = {"platform": "tpu", "device": "A device", "versions": {"jax": "1.2.3"}}
# This script replaces each subprocess: the lrn tests fail, depthwise crashes after one case, and few_channel hangs.
FAKE_SUBPROCESS_SCRIPT = """
import json, os, signal, sys, time
module, arguments = sys.argv[1], " ".join(sys.argv[2:])
if "and few_channel" in arguments or arguments.endswith("few_channel.json"):
    time.sleep(600)
if module == "pytest":
    sys.exit("pallas_tpu and lrn" in arguments)
with open(arguments) as file:
    results = json.load(file)
row = {"case": "a case", "kind": "a kind", "kernel": "k", "sizes": {}, "rivals": {"xla": 3}, "variants": {"b": 2}}
with open(arguments, "w") as file:
    json.dump(results | {"measurements": [row]}, file)
if results["family"] == "depthwise":
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_failure_crash_and_timeout_do_not_affect_other_families(tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "LAUNCHER", [sys.executable, "-S", "-c", FAKE_SUBPROCESS_SCRIPT])
    weights = {"lrn": 1000, "depthwise": 1000, "few_channel": 1, "dense": 1000}
    paths = kernels.run_steps(DEVICE_INFO, weights, tmp_path, timeout=500)
    assert paths == [tmp_path / f"a-device-jax-1.2.3-{family}.json" for family in weights]
    failed, crashed, hung, successful = all_results = list(map(Results.read_json, paths))
    assert [results.is_successful for results in all_results] == [False, False, False, True]
    assert [results.tests_passed for results in all_results] == [False, True, False, True]
    assert [len(results.measurements) for results in all_results] == [1, 1, 0, 1]
    assert "XLA, since the tests did not pass" in kernel_report.format_report(failed)
    assert "The measurement process exited with status -9" in kernel_report.format_report(crashed)
    assert kernel_report.format_report(hung).count("process timed out") == 2
    assert 'the kernel with "b" blocks, at least 1.50x XLA' in kernel_report.format_report(successful)


def test_each_hardware_test_matches_exactly_one_family():
    command = [sys.executable, "-m", "pytest", "-q", "--collect-only", "-p", "no:cacheprovider", *kernels.TEST_FILES]
    names = re.findall(r"::(.*pallas_.*)", subprocess.check_output(command, cwd=kernels.ROOT, text=True))
    families = {name: [family for family in cases.FAMILIES if family in name] for name in names}
    assert [name for name, matches in families.items() if len(matches) != 1 and "random" not in name] == []
    assert {family for matches in families.values() for family in matches} == set(cases.FAMILIES)


@pytest.fixture
def family_runner(tmp_path, monkeypatch):
    """A function that measures the tiny cases of a family and returns their results."""
    for override in [*rehearsal.OVERRIDES, (cases, "DTYPES", ["float32"])]:
        monkeypatch.setattr(*override)

    def measure_family(family):
        path = tmp_path / "results.json"
        Results(**DEVICE_INFO, implementation="pallas_tpu", family=family, tests_passed=True).write_json(path)
        measure.measure_family(path)
        return Results.read_json(path)

    return measure_family


def test_times_only_correct_variants_and_reuses_best_without_bias(family_runner, monkeypatch):
    def compute_weight_grad(x, dy, conv, *, bias, blocks):
        if blocks == "failing":
            raise NotImplementedError("no such instruction")
        dw, db = jl.conv_weight_grad(x, dy, conv.kernel_size, groups=conv.groups, implementation="xla")
        return dw, db * (0 if blocks == "incorrect" else 1) if bias else None

    monkeypatch.setattr(depthwise, "compute_weight_grad", compute_weight_grad)
    monkeypatch.setattr(depthwise, "BLOCKS", dict.fromkeys(["failing", "incorrect", "correct"], 512))
    results = family_runner("depthwise")
    with_bias, without_bias = results.measurements
    assert list(with_bias.variants) == list(without_bias.variants) == ["correct"]
    assert with_bias.wrong == {"incorrect": "error of 1.0e+00 relative to the largest reference value"}
    assert with_bias.errors == {"failing": "NotImplementedError: no such instruction"}
    assert not (without_bias.wrong or without_bias.errors or results.is_successful)
    assert without_bias.rivals["xla"] > 0
    assert "bias grouped: XLA, since a result was incorrect" in kernel_report.format_report(results)


def test_reports_lrn_as_fraction_of_copy_bandwidth(family_runner, monkeypatch):
    monkeypatch.setattr(lrn, "BLOCKS", {"only": lrn.BLOCKS["small"]})
    monkeypatch.setattr(timer, "time_programs", lambda *_: {"xla": 8.0, "only": 4.0, "copy": 2.0})
    with use_kernel_backend("pallas_tpu"):
        report = kernel_report.format_report(family_runner("lrn"))
    assert "| x XLA | Fraction of copy bandwidth |" in report
    assert re.findall(r"float32 +\| 8.0000 \| 4.0000 \| 2.00 \| (.*) \|", report) == ["0.50", "0.75"]
