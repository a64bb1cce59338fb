"""Tests the Pallas kernels on the attached GPU or TPU, tunes their block sizes, and times them against XLA and PyTorch.

It needs no network, and ends within 9 minutes. To ship the results, put the JSON files in jaxlayers/_dispatch/results/.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks import kernel_report
from benchmarks.gpu.cases import FAMILIES
from benchmarks.gpu.results import Results

ROOT = Path(__file__).parent.parent
TEST_FILES = ("tests/kernels/test_kernel_values.py", "tests/kernels/test_kernel_transforms.py")
IMPLEMENTATIONS = {"gpu": "pallas_gpu", "tpu": "pallas_tpu"}
LAUNCHER = [sys.executable, "-m"]

_DEFAULT_TIMEOUT_SECONDS = 520
# Each step's timeout is its weighted fraction of the remaining time, so unused time goes to the later steps.
_STEP_WEIGHTS = {"lrn": 3, "depthwise": 3, "few_channel": 2, "dense": 4, "pytorch": 1}
_TEST_TIMEOUT_FRACTION = 0.6  # of a family's timeout
_DEVICE_QUERY_TIMEOUT_SECONDS = 60
_KILL_TIMEOUT_SECONDS = 2


def query_device_info() -> dict[str, Any]:
    """Returns the platform, device kind and versions. It uses a subprocess, since a process holds a TPU exclusively."""
    command = [sys.executable, "-m", "benchmarks.gpu.results"]
    output = subprocess.check_output(command, cwd=ROOT, text=True, timeout=_DEVICE_QUERY_TIMEOUT_SECONDS)
    return json.loads(output.splitlines()[-1])


def run_subprocess(arguments: Sequence[str], log_path: Path, timeout: float) -> str | None:
    """Runs `python -m` with `arguments` for at most `timeout` seconds. Returns a failure description, or None."""
    with log_path.open("a", encoding="utf-8") as log_file:
        print(f"\n$ python -m {' '.join(arguments)}", file=log_file, flush=True)
        process = subprocess.Popen([*LAUNCHER, *arguments], cwd=ROOT, stdout=log_file, stderr=log_file)
    try:
        status = process.wait(timeout)
    except subprocess.TimeoutExpired:
        return f"timed out after {timeout:.0f} s"
    finally:
        process.kill()
        # A process that is blocked on a hung device may never exit.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_KILL_TIMEOUT_SECONDS)
    return f"exited with status {status}" if status else None


def run_family(results: Results, results_path: Path, log_path: Path, timeout: float) -> None:
    """Tests and measures `results.family` in separate processes, so a device fault in a test does not stop timing."""
    deadline = time.monotonic() + timeout
    results.write_json(results_path)
    selection = f"{results.implementation} and {results.family}"
    tests = ["pytest", "-q", "--tb=short", "--durations=3", "-p", "no:cacheprovider", "-k", selection, *TEST_FILES]
    if failure := run_subprocess(tests, log_path, _TEST_TIMEOUT_FRACTION * timeout):
        results.failures.append(f"The test process {failure}.")
    results.tests_passed = failure is None
    results.write_json(results_path)
    if failure := run_subprocess(["benchmarks.gpu.measure", str(results_path)], log_path, deadline - time.monotonic()):
        results = Results.read_json(results_path)
        results.failures.append(f"The measurement process {failure}.")
        results.write_json(results_path)


def run_steps(
    device_info: Mapping[str, Any], weights: Mapping[str, float], output_directory: Path, timeout: float
) -> list[Path]:
    """Runs the steps in `weights` within `timeout` seconds, and returns the paths of the families' results files.

    Each step has its own processes, because a device fault invalidates the CUDA context of the whole process.
    """
    start_time, pending, paths, log_path = time.monotonic(), dict(weights), [], output_directory / "log.txt"
    for step in weights:
        step_timeout = (start_time + timeout - time.monotonic()) * pending[step] / sum(pending.values())
        del pending[step]
        print(f"{time.monotonic() - start_time:3.0f} s: {step}, timeout {step_timeout:.0f} s", flush=True)
        if step in FAMILIES:
            filename = f"{device_info['device']} jax {device_info['versions']['jax']} {step}.json"
            paths.append(output_directory / re.sub(r"[^\w.]+", "-", filename).lower())
            results = Results(**device_info, implementation=IMPLEMENTATIONS[device_info["platform"]], family=step)
            run_family(results, paths[-1], log_path, step_timeout)
        elif failure := run_subprocess(["benchmarks.gpu.pytorch_baseline", *map(str, paths)], log_path, step_timeout):
            print(f"The PyTorch process {failure}.")
    return paths


def main(arguments: Sequence[str] | None = None) -> None:
    start_time, steps = time.monotonic(), list(_STEP_WEIGHTS)
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument(
        "--output", type=Path, default=Path("build/kernels"), help="the output directory (default: %(default)s)"
    )
    parser.add_argument("--only", nargs="+", choices=steps, default=steps, help="the steps to run")
    parser.add_argument(
        "--seconds", type=float, default=_DEFAULT_TIMEOUT_SECONDS, help="the total timeout (default: %(default)s)"
    )
    options = parser.parse_args(arguments)
    if not FAMILIES.keys() & set(options.only):
        parser.error(f"--only must include at least one of {', '.join(FAMILIES)}")
    if not 0 < options.seconds < float("inf"):
        parser.error(f"--seconds must be a positive number, not {options.seconds}")
    device_info = query_device_info()
    platform = device_info["platform"]
    if platform not in IMPLEMENTATIONS:
        sys.exit(f"A GPU or a TPU is required, but JAX's platform is {platform}. Run instead: pytest tests/kernels")
    output_directory = options.output.resolve()
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--output: {error}")
    weights = {step: weight for step, weight in _STEP_WEIGHTS.items() if step in options.only}
    if platform == "tpu" or not importlib.util.find_spec("torch"):
        weights.pop("pytorch", None)
    with tempfile.TemporaryDirectory() as empty_cache_directory:
        os.environ.update(JAXLAYERS_CACHE_DIR=empty_cache_directory, PYTHONUNBUFFERED="1", PYTHONFAULTHANDLER="1")
        paths = run_steps(device_info, weights, output_directory, start_time + options.seconds - time.monotonic())
    family_results = [Results.read_json(path) for path in paths]
    report = "\n".join(map(kernel_report.format_report, family_results))
    (output_directory / "report.md").write_text(report, "utf-8")
    print(f"\n{report}\nThe results, this report and log.txt are in {output_directory}.")
    sys.exit(0 if all(results.is_successful for results in family_results) else 1)


if __name__ == "__main__":
    main()
