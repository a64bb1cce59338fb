"""Prints the results files of `benchmarks.kernels` as tables, and what "auto" would select for each kind of layer."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.gpu.results import Results
from jaxlayers._dispatch.shipped_results import MIN_SPEEDUP, Measurement, find_winning_variant

# Each column is a baseline's time divided by the fastest variant's. The copy moves as many bytes as LRN does.
_RATIO_HEADERS = {"xla": "x XLA", "pytorch": "x PyTorch", "copy": "Fraction of copy bandwidth"}


def _format_table(measurements: Sequence[Measurement]) -> Iterator[str]:
    """Yields `measurements` as Markdown rows. It avoids tabulate, which an offline machine may not have."""
    variants = list(dict.fromkeys(name for entry in measurements for name in entry.variants))
    baselines = [name for name in _RATIO_HEADERS if any(name in entry.rivals for entry in measurements)]
    rows = [["Case", "XLA, ms", *(f"{name}, ms" for name in variants), *(_RATIO_HEADERS[name] for name in baselines)]]
    for entry in measurements:
        times_ms = [entry.rivals.get("xla"), *map(entry.variants.get, variants)]
        min_ms = min(entry.variants.values(), default=None)
        ratios = [
            f"{entry.rivals[name] / min_ms:.2f}" if min_ms and name in entry.rivals else "-" for name in baselines
        ]
        rows.append([entry.case, *("-" if ms is None else f"{ms:.4f}" for ms in times_ms), *ratios])
    rows.insert(1, ["---"] * len(rows[0]))
    width = max(len(row[0]) for row in rows)
    for case, *cells in rows:
        yield f"| {case:{width}} | {' | '.join(cells)} |"


def _describe_selection(measurements: Sequence[Measurement], tests_passed: bool) -> str:
    if not tests_passed:
        return "XLA, since the tests did not pass"
    if any(entry.wrong for entry in measurements):
        return "XLA, since a result was incorrect"
    if untimed_count := sum(not entry.variants for entry in measurements):
        return f"XLA, since {untimed_count} of {len(measurements)} cases were not timed"
    if variant := find_winning_variant(measurements, measurements[0].variants):
        min_speedup = min(entry.compute_speedup(variant) for entry in measurements)
        return f'the kernel with "{variant}" blocks, at least {min_speedup:.2f}x XLA'
    return f"XLA, since no block size reached a speedup of {MIN_SPEEDUP}x on every case"


def _format_errors(measurements: Sequence[Measurement]) -> Iterator[str]:
    """Yields each distinct error in `measurements` once, since after a device fault all later programs repeat it."""
    programs_by_message: dict[str, list[str]] = {}
    for entry in measurements:
        for name, message in (entry.wrong | entry.errors).items():
            programs_by_message.setdefault(message, []).append(f"{entry.case}, {name}")
    for message, (first, *others) in programs_by_message.items():
        yield f"- FAILED {first}{f' and {len(others)} more' if others else ''}: {message}"


def format_report(results: Results) -> str:
    lines = [f"## {results.family} on {results.device}, JAX {results.versions['jax']}", ""]
    if results.measurements:
        lines += [*_format_table(results.measurements), ""]
    lines += [f"- FAILED: {failure}" for failure in results.failures]
    lines += _format_errors(results.measurements)
    for kind, measurements in results.group_by_kind().items():
        lines.append(f"- {kind}: {_describe_selection(measurements, results.tests_passed)}")
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    for path in parser.parse_args().files:
        print(format_report(Results.read_json(path)))
