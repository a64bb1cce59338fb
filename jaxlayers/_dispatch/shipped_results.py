"""Selects kernels from the measurements in results/, which `benchmarks.kernels` writes."""

import dataclasses
import functools
import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax

from jaxlayers._dispatch.descriptor import OpDescriptor
from jaxlayers._dispatch.implementation import Implementation
from jaxlayers._dispatch.target import Target

RESULTS_DIRECTORY = Path(__file__).with_name("results")
# A smaller speedup is within timing noise.
MIN_SPEEDUP = 1.05


@dataclasses.dataclass(kw_only=True)
class Measurement:
    """One op in a results file. An op that never ran has no times, so no kernel is selected for its kind."""

    case: str
    kind: str
    kernel: str
    sizes: Mapping[str, int]
    rivals: dict[str, float] = dataclasses.field(default_factory=dict)  # baseline times in ms, such as "xla"
    variants: dict[str, float] = dataclasses.field(default_factory=dict)  # times in ms of the correct variants
    wrong: dict[str, str] = dataclasses.field(default_factory=dict)  # the mismatch of each incorrect variant
    errors: dict[str, str] = dataclasses.field(default_factory=dict)  # compile and runtime errors, by program

    def compute_speedup(self, variant: str) -> float:
        """Returns the speedup of `variant` over XLA, or 0 if either was not timed."""
        return self.rivals.get("xla", 0) / self.variants.get(variant, math.inf)


class _Entry(NamedTuple):
    """A measurement, with the file-level fields of its results file."""

    implementation: str
    tests_passed: bool
    measurement: Measurement


def find_measured_best[T: OpDescriptor](
    implementations: Iterable[Implementation[T]], op: T, target: Target
) -> Implementation[T] | None:
    """Returns the implementation and variant that beat XLA for `op.kind` on this device and JAX release, or None."""
    files = tuple(RESULTS_DIRECTORY.glob("*.json"))
    by_kind = _load_entries(files, target.device_kind) if files else {}
    if not by_kind or not op.is_static:
        return None
    for implementation in implementations:
        entries = [each for each in by_kind.get(op.kind, []) if each.implementation == implementation.name]
        is_eligible = entries and implementation.supports(op, target)
        if is_eligible and (variant := _select_variant(implementation, op, entries)):
            return implementation.select_variant(op, variant)
    return None


def find_fastest_variant(measurements: Sequence[Measurement], variants: Collection[str]) -> str | None:
    """Returns the variant with the highest geometric mean speedup among those timed on every case, or None."""
    timed = [variant for variant in variants if all(each.compute_speedup(variant) for each in measurements)]
    return max(timed, key=lambda name: math.prod(each.compute_speedup(name) for each in measurements), default=None)


def find_winning_variant(measurements: Sequence[Measurement], variants: Collection[str]) -> str | None:
    """Returns the fastest of the `variants` that reach `MIN_SPEEDUP` on every case, or None."""
    if any(each.wrong for each in measurements):  # variants share their source, so one mismatch excludes all
        return None
    faster = [name for name in variants if all(each.compute_speedup(name) >= MIN_SPEEDUP for each in measurements)]
    return find_fastest_variant(measurements, faster)


def _select_variant[T: OpDescriptor](implementation: Implementation[T], op: T, entries: Sequence[_Entry]) -> str | None:
    kernel = implementation.get_kernel_name(op)
    entries = [each for each in entries if each.measurement.kernel == kernel]
    measurements = [each.measurement for each in entries]
    if not entries or not all(each.tests_passed for each in entries) or not _is_in_range(op.sizes, measurements):
        return None
    return find_winning_variant(measurements, implementation.get_variants(op))


def _is_in_range(sizes: Mapping[str, int], measurements: Sequence[Measurement]) -> bool:
    measured = {name: [each.sizes[name] for each in measurements] for name in sizes}
    return all(min(measured[name]) <= size <= max(measured[name]) for name, size in sizes.items())


@functools.cache
def _load_entries(files: tuple[Path, ...], device_kind: str | None) -> dict[str, list[_Entry]]:
    by_kind: dict[str, list[_Entry]] = {}
    release = _parse_release(jax.__version__)
    for file in files:
        results = json.loads(file.read_text("utf-8"))
        if results["device"] == device_kind and _parse_release(results["versions"]["jax"]) == release:
            for row in results["measurements"]:
                entry = _Entry(results["implementation"], results["tests_passed"], Measurement(**row))
                by_kind.setdefault(entry.measurement.kind, []).append(entry)
    return by_kind


def _parse_release(version: str) -> list[str]:
    return version.split(".")[:2]
