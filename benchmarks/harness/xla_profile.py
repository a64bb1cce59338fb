"""Profiles a program to measure the fraction of its time that is spent in XLA's own operations."""

import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax

from benchmarks.harness import timing

_CALL_COUNT = 3  # only the fastest call is analysed
_ANNOTATION = "profiled call"
_KERNEL_CALL_PATTERN = re.compile(r'([\w.-]+) = .* custom-call\(.*custom_call_target="jaxlayers_')


def _record_events(call: timing.Call) -> list[tuple[str, float, float]]:
    """Profiles `call`, and returns `(name, start_ns, end_ns)` for each trace event."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as trace_directory:
        with jax.profiler.trace(trace_directory, profiler_options=options):
            for _ in range(_CALL_COUNT):
                with jax.profiler.TraceAnnotation(_ANNOTATION):
                    call()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(trace_directory).rglob("*.xplane.pb"))))
    lines = [line for plane in profile.planes for line in plane.lines]
    return [(event.name, event.start_ns, event.end_ns) for line in lines for event in line.events]


def _compute_union_length(intervals: Iterable[tuple[float, float]]) -> float:
    """Returns the length of the union of `intervals`, which overlap when XLA runs operations concurrently."""
    length, max_end = 0.0, 0.0
    for start, end in sorted(intervals):
        length += max(0, end - max(start, max_end))
        max_end = max(max_end, end)
    return length


def measure_xla_fraction(compiled: Any, call: timing.Call) -> float:
    """Returns the fraction of `call`, which runs the executable `compiled`, during which no jaxlayers kernel runs."""
    kernel_names, events = set(_KERNEL_CALL_PATTERN.findall(compiled.as_text())), _record_events(call)
    call_intervals = [(start, end) for name, start, end in events if name == _ANNOTATION]
    call_start, call_end = min(call_intervals, key=lambda interval: interval[1] - interval[0])
    intervals = [(start, end) for name, start, end in events if name in kernel_names and call_start <= start < call_end]
    return 1 - _compute_union_length(intervals) / (call_end - call_start)
