"""Draws docs/speed.svg from the table of training-step times in docs/performance.md."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
_FIRST_COLUMN = "Training step"  # must match the heading in `benchmarks.models`
_COLORS = {"plain JAX": "#9a9996", "PyTorch": "#ffbe6f", "torch.compile": "#e66100", "jaxlayers": "#1a5fb4"}
_BAR_WIDTH = 0.22  # as a fraction of the distance between models


def _split_cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip().strip("|").split("|")]


def parse_training_times(markdown: str) -> list[dict[str, str]]:
    for paragraph in markdown.split("\n\n"):
        lines = [_split_cells(line) for line in paragraph.splitlines() if line.startswith("|")]
        if lines and lines[0][0] == _FIRST_COLUMN:
            header, _, *rows = lines
            return [dict(zip(header, row, strict=True)) for row in rows]
    raise SystemExit(f'performance.md has no "{_FIRST_COLUMN}" table. Paste it from the output of benchmarks.models.')


def draw_chart(rows: list[dict[str, str]]) -> Figure:
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    axes, positions = figure.subplots(), np.arange(len(rows))
    center_index = (len(_COLORS) - 1) / 2
    for index, (candidate, color) in enumerate(_COLORS.items()):
        speedups = [float(row["plain JAX"]) / float(row[candidate]) for row in rows]
        bars = axes.bar(
            positions + (index - center_index) * _BAR_WIDTH, speedups, _BAR_WIDTH, color=color, label=candidate
        )
        axes.bar_label(
            bars, [f"{speedup:.1f}" if speedup < 10 else f"{speedup:.0f}" for speedup in speedups], fontsize=8
        )
    axes.set_xticks(positions, [row[_FIRST_COLUMN] for row in rows])
    axes.set(title="Speed of a training step on CPU, as a multiple of plain JAX's", yticks=[])
    axes.spines[["top", "left", "right"]].set_visible(False)
    axes.margins(x=0.01, y=0.1)
    figure.legend(ncols=len(_COLORS), frameon=False, loc="outside lower center")
    return figure


def main() -> None:
    figure = draw_chart(parse_training_times((DOCS_DIRECTORY / "performance.md").read_text("utf-8")))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(DOCS_DIRECTORY / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
