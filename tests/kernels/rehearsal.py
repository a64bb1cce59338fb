"""A dry run of `benchmarks.kernels` on tiny cases in the Pallas interpreter. The reported times are not meaningful.

PYTHONPATH=.:tests python tests/kernels/rehearsal.py pallas_gpu [options of benchmarks.kernels]
"""

import runpy
import sys
from pathlib import Path

import jax
from kernel_harness import use_kernel_backend

from benchmarks import kernels
from benchmarks.gpu import cases, measure, timer
from benchmarks.gpu.cases import ConvCase, LrnCase

TINY_FAMILIES = {
    "lrn": {
        "last": LrnCase(2, 8, -1, backward=False, batch_size=2),
        "first": LrnCase(2, 8, 1, backward=True, batch_size=2),
    },
    "depthwise": {"depthwise": ConvCase(3, 8, 8, 2, groups=8, batch_size=2)},
    "few_channel": {"first_layer": ConvCase(2, 3, 8, 2, batch_size=2)},
    "dense": {"dense": ConvCase(2, 16, 8, 2, batch_size=2), "groups": ConvCase(1, 32, 16, 1, groups=2, batch_size=2)},
}
OVERRIDES = [
    (cases, "FAMILIES", TINY_FAMILIES),
    (timer, "ROUND_COUNT", 1),
    (timer, "CALLS_PER_ROUND", 1),
    (measure, "REPEAT_COUNT", 1),
]


def run_step(implementation, module, *arguments):
    """Runs `module` with `arguments` as `python -m` does, with `OVERRIDES` applied."""
    for override in OVERRIDES:
        setattr(*override)
    if module == "benchmarks.gpu.measure":
        jax.config.update("jax_num_cpu_devices", 8)  # with fewer threads, the interpreters' callbacks can deadlock
        with use_kernel_backend(implementation):
            measure.measure_family(Path(*arguments))
    else:
        sys.argv = [module, *arguments]
        runpy.run_module(module, run_name="__main__", alter_sys=True)


def main(implementation, *arguments):
    if arguments[:1] == ("-m",):
        return run_step(implementation, *arguments[1:])
    kernels.IMPLEMENTATIONS = {"cpu": implementation}
    kernels.LAUNCHER = [sys.executable, str(Path(__file__).resolve()), implementation, "-m"]
    return kernels.main(arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
