"""Plots a run's results."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from common import training
from common.checkpoints import History

if TYPE_CHECKING:
    from matplotlib.figure import Figure, SubFigure

_MISCLASSIFIED_COUNT = 16


def plot_convnet(
    file: Path, history: History, model: training.Model, params: training.Params, test: training.Dataset
) -> None:
    """Saves to `file` the learning curves, the first layer's filters and the highest-loss errors on `test`."""
    figure = _create_figure(height=10)
    top, middle, bottom = figure.subfigures(3, 1, squeeze=False, height_ratios=[3.5, 1.8, 4]).flat
    _plot_learning_curves(top, history, "test accuracy", [metrics["accuracy"] for metrics in history])

    filters = np.moveaxis(np.asarray(params["conv1"]["w"])[:, :, 0], -1, 0)
    middle.suptitle("First-layer filters (red is positive, blue is negative)")
    _plot_image_grid(middle, filters, [""] * len(filters), column_count=16, colormap="RdBu_r", is_zero_centered=True)

    losses, predictions = training.evaluate_model(model, params, test)
    worst_rows = [row for row in np.argsort(-losses) if predictions[row] != test.labels[row]][:_MISCLASSIFIED_COUNT]
    bottom.suptitle("Misclassified images with the highest loss" if worst_rows else "No misclassified images")
    captions = [f"label {test.labels[row]}\npredicted {predictions[row]}" for row in worst_rows]
    _plot_image_grid(
        bottom, test.inputs[worst_rows, :, :, 0], captions, column_count=8, colormap="gray_r", is_zero_centered=False
    )
    _save_figure(figure, file)


def plot_language_model(file: Path, history: History, bigram_perplexity: float) -> None:
    """Saves to `file` the learning curves in `history`, with `bigram_perplexity` as the baseline."""
    figure = _create_figure(height=3.8)
    _plot_learning_curves(figure, history, "test perplexity", [np.exp(metrics["test loss"]) for metrics in history])
    figure.axes[-1].axhline(bigram_perplexity, color="grey", linestyle="--", label="bigram model")
    figure.axes[-1].legend()
    _save_figure(figure, file)


def _create_figure(height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(10, height), layout="constrained")


def _plot_learning_curves(panel: "Figure | SubFigure", history: History, metric: str, values: list[float]) -> None:
    loss_axes, metric_axes = panel.subplots(1, 2)
    epochs = range(1, len(history) + 1)
    for name in ("training loss", "test loss"):
        loss_axes.plot(epochs, [metrics[name] for metrics in history], marker="o", label=name)
    loss_axes.legend()
    metric_axes.plot(epochs, values, marker="o", color="C1", label="network")
    for axes, label in ((loss_axes, "cross-entropy"), (metric_axes, metric)):
        axes.set(xlabel="epoch", ylabel=label)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)


def _plot_image_grid(
    panel: "SubFigure",
    images: np.ndarray,
    captions: list[str],
    column_count: int,
    colormap: str,
    is_zero_centered: bool,
) -> None:
    row_count = -(-len(images) // column_count)
    for index, (image, caption) in enumerate(zip(images, captions, strict=True)):
        limits = (-np.abs(image).max(), np.abs(image).max()) if is_zero_centered else None
        axes = panel.add_subplot(row_count, column_count, index + 1, xticks=[], yticks=[])
        axes.imshow(image, cmap=colormap, clim=limits)
        axes.set_title(caption, fontsize=9)


def _save_figure(figure: "Figure", file: Path) -> None:
    try:
        figure.savefig(file)
    except OSError as error:
        sys.exit(f"{file} cannot be written: {error.strerror}.")
