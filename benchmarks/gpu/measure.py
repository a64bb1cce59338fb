"""Checks, tunes and times one kernel family, and fills in the results file that `benchmarks.kernels` created."""

import contextlib
import functools
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.gpu import timer
from benchmarks.gpu.cases import LrnCase, Trial, make_trials
from benchmarks.gpu.results import Results
from jaxlayers._dispatch import shipped_results
from jaxlayers._dispatch.implementation import Implementation, Run
from jaxlayers._dispatch.measurement import wrap_in_memory_order
from jaxlayers._dispatch.registry import record_selections

# A data race that the interpreter cannot detect would make the results differ between runs.
REPEAT_COUNT = 3
_PLATFORMS = {"pallas_gpu": "cuda", "pallas_tpu": "tpu"}
_COMPILER_THREAD_COUNT = 8
_MAX_MESSAGE_LENGTH = 300
# The reference runs once, so autotuning its matmuls would take longer than it saves.
_NO_AUTOTUNE_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


class TrialRunner:
    """Compiles, checks and times the candidates for the op that "auto" dispatches in one trial."""

    def __init__(self, name: str, trial: Trial, implementation: str) -> None:
        self.trial, self.operand_types = trial, trial.case.get_operand_types(trial.dtype)
        with record_selections() as dispatches:
            traced = jax.jit(functools.partial(trial.case.run_pass, "auto")).trace(*self.operand_types)
            traced.lower(lowering_platforms=(_PLATFORMS[implementation],))
        ((registry, self.op, self.target),) = dispatches
        self.xla, self.pallas = registry.by_name["xla"], registry.by_name[implementation]
        self.variants = list(self.pallas.get_variants(self.op))
        kernel = self.pallas.get_kernel_name(self.op)
        self.measurement = shipped_results.Measurement(case=name, kind=self.op.kind, kernel=kernel, sizes=self.op.sizes)
        self._compilations: dict[str, Future[Any]] = {}

    def make_program(self, variant: str) -> Run:
        """Returns the function that "auto" runs when a results file selects `variant`."""
        return self._wrap_in_caller_layout(self.pallas.select_variant(self.op, variant))

    def start_compilation(self, executor: Executor) -> None:
        """Lowers each program and compiles it on `executor`. Compilation releases the GIL, so it overlaps lowering."""

        def submit_program(name: str, function: Callable[..., Any], *types: Any, options: Any = None) -> None:
            with self._record_errors(name):
                self._compilations[name] = executor.submit(jax.jit(function).lower(*types).compile, options)

        if reason := self.pallas.get_unsupported_reason(self.op, self.target):
            self.measurement.errors[self.pallas.name] = reason
            return
        result_types = [result.memory_type for result in self.op.results]
        reference_types = [result_type.update(dtype=jnp.float32) for result_type in result_types]
        submit_program("operands", self._make_operands, jax.eval_shape(jax.random.key, 0))
        submit_program("reference", self._compute_reference, *self.operand_types, options=_NO_AUTOTUNE_OPTIONS)
        submit_program("check", _compare_results, reference_types, result_types, result_types)
        submit_program("xla", self._wrap_in_caller_layout(self.xla), *self.operand_types)
        if isinstance(self.trial.case, LrnCase):
            submit_program("copy", lambda x, *_: -x, *self.operand_types)
        for variant in self.variants:
            submit_program(variant, self.make_program(variant), *self.operand_types)

    def wait_for_compilation(self) -> None:
        for name, future in list(self._compilations.items()):
            with self._record_errors(name):
                future.result()

    def measure_programs(self) -> None:
        programs = {name: future.result() for name, future in self._compilations.items() if not future.exception()}
        self._compilations.clear()
        if not programs.keys() >= {"operands", "reference", "check"}:
            return
        with self._record_errors("timing"):
            operands = programs.pop("operands")(jax.random.key(0))
            compare = functools.partial(programs.pop("check"), programs.pop("reference")(*operands))
            candidates = {}
            for name, program in programs.items():
                with self._record_errors(name):
                    call = functools.partial(program, *operands)
                    compare_with_first = functools.partial(compare, jax.block_until_ready(call()))
                    if name in self.variants and (mismatch := self._find_mismatch(compare_with_first, call)):
                        self.measurement.wrong[name] = mismatch
                    else:
                        candidates[name] = program
            self._record_times(timer.time_programs(candidates, operands))

    def _record_times(self, times_ms: dict[str, float]) -> None:
        if "copy" in times_ms:  # a copy moves two arrays, and a backward pass moves three
            times_ms["copy"] *= (len(self.operand_types) + 1) / 2
        for name, time_ms in times_ms.items():
            (self.measurement.variants if name in self.variants else self.measurement.rivals)[name] = time_ms

    def _wrap_in_caller_layout(self, implementation: Implementation[Any]) -> Run:
        return wrap_in_memory_order(implementation, self.op, self.target)

    def _make_operands(self, key: Array) -> list[Array]:
        keys = jax.random.split(key, len(self.operand_types))
        return [jax.random.normal(keys[i], aval.shape).astype(aval.dtype) for i, aval in enumerate(self.operand_types)]

    def _compute_reference(self, *operands: Array) -> list[Array]:
        case, float32_operands = self.trial.case, (operand.astype(jnp.float32) for operand in operands)
        return case.run_pass(case.reference_implementation, *float32_operands, precision="highest")

    def _find_mismatch(self, compare: Callable[[Any], tuple[Array, Array]], call: Callable[[], Any]) -> str | None:
        for _ in range(REPEAT_COUNT):
            error, is_deterministic = compare(call())
            if not float(error) <= self._get_tolerance():
                return f"error of {float(error):.1e} relative to the largest reference value"
            if not is_deterministic:
                return "results are not bitwise identical between runs"
        return None

    def _get_tolerance(self) -> float:
        """Returns the relative error bound. By default XLA multiplies float32 as tf32 on GPU and bfloat16 on TPU."""
        if self.trial.dtype == "float32" and isinstance(self.trial.case, LrnCase):
            return 2e-5
        return 1e-3 if self.trial.dtype == "float32" and self.target.platform == "cuda" else 1e-2

    @contextlib.contextmanager
    def _record_errors(self, name: str) -> Iterator[None]:
        """Records an exception under `name` and suppresses it, so that the other programs are still measured."""
        try:
            yield
        except Exception as error:  # compilers and devices raise many exception types
            traceback.print_exc()
            self.measurement.errors[name] = " ".join(f"{type(error).__name__}: {error}".split())[:_MAX_MESSAGE_LENGTH]


def _compare_results(
    reference: Sequence[Array], first: Sequence[Array], repeat: Sequence[Array]
) -> tuple[Array, Array]:
    """Returns the error of `first`, relative to the largest value of `reference`, and whether `repeat` equals it."""
    errors = [jnp.abs(a.astype(b.dtype) - b).max() / jnp.abs(b).max() for a, b in zip(first, reference, strict=True)]
    # NaN != NaN, so the equality check fails even on a device whose `max` ignores NaN.
    return jnp.stack(errors).max(), jnp.stack(list(map(jnp.array_equal, first, repeat))).all()


def measure_family(path: Path) -> None:
    """Fills in the results file at `path`. All trials are listed first, so an interrupted kind is never selected."""
    start_time, results = time.monotonic(), Results.read_json(path)
    trials = make_trials(results.family)
    runners = {name: TrialRunner(name, trial, results.implementation) for name, trial in trials.items()}
    results.measurements = [runner.measurement for runner in runners.values()]
    results.write_json(path)
    groups = list(results.group_by_kind().values())
    group_by_case = {measurement.case: group for group in groups for measurement in group}
    with ThreadPoolExecutor(_COMPILER_THREAD_COUNT) as executor:
        for group in groups:
            group_runners = [runners[measurement.case] for measurement in group]
            for runner in group_runners:
                if runner.trial.tuned_by:
                    runner.variants = [_choose_best_variant(group_by_case[runner.trial.tuned_by], runner.variants)]
                runner.start_compilation(executor)
            # XLA autotunes on the device while it compiles, so timing waits until all compilations finish.
            for runner in group_runners:
                runner.wait_for_compilation()
            for runner in group_runners:
                runner.measure_programs()
                results.write_json(path)
                print(f"{time.monotonic() - start_time:5.1f} s: {runner.measurement.case}")


def _choose_best_variant(measurements: Sequence[shipped_results.Measurement], variants: Sequence[str]) -> str:
    selected = shipped_results.find_winning_variant(measurements, variants)
    return selected or shipped_results.find_fastest_variant(measurements, variants) or variants[0]


if __name__ == "__main__":
    measure_family(Path(sys.argv[1]))
