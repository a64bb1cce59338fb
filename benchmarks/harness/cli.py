"""The options, progress bar and result tables that the benchmark commands share."""

import argparse
import importlib.metadata
import os
import platform
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
from tabulate import tabulate
from tqdm import tqdm

from benchmarks.harness import malloc


def create_parser(description: str | None, cases: Collection[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=list(cases), default=list(cases), help="the cases to run")
    return parser


def parse_and_configure_malloc(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parses the options. Without `--default-malloc`, it re-executes the process with a malloc that retains pages."""
    parser.add_argument("--default-malloc", action="store_true", help="let malloc return freed pages to the OS")
    options = parser.parse_args()
    if not options.default_malloc:
        malloc.enable_page_retention()
    return options


def format_mean_and_range(values: Collection[float]) -> str:
    return f"{statistics.geometric_mean(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def print_table(title: str, rows: Sequence[Mapping[str, Any]], averaged_columns: Iterable[str] = ()) -> None:
    """Prints `rows` as a Markdown table, then the geometric mean and the range of each of `averaged_columns`."""
    environment = f"JAX {jax.__version__}, {platform.machine()}, {os.cpu_count()} cores"
    if any("PyTorch" in column for column in rows[0]):
        environment += f", PyTorch {importlib.metadata.version('torch')}"
    environment += ", malloc retains pages" if malloc.is_page_retention_enabled() else ", default malloc"
    print(f"\n{title} ({environment})\n\n{tabulate(rows, 'keys', 'github', floatfmt='.2f')}\n", flush=True)
    for column in averaged_columns:
        if values := [row[column] for row in rows if row.get(column)]:
            print(f"{column}: {format_mean_and_range(values)}")


def track_progress(names: Collection[str]) -> Iterable[str]:
    """Yields `names`, and shows the current one in a progress bar if stderr is a terminal."""
    bar = tqdm(names, leave=False, disable=None)
    for name in bar:
        bar.set_description(name)
        yield name
