"""Compares the implementation that the "auto" heuristic selects with the fastest that autotuning finds."""

import functools
from typing import Any

import jax

import jaxlayers as jl
from benchmarks.harness import cli, timing
from benchmarks.harness.conv_layers import LAYERS, TRANSPOSED_LAYERS


def measure_layer(name: str) -> dict[str, Any]:
    layer = (LAYERS | TRANSPOSED_LAYERS)[name]
    run_passes = timing.make_forward_backward(functools.partial(layer.apply_general_conv, jl.conv_general_dilated))
    rows = jl.autotune(run_passes, *(jax.ShapeDtypeStruct(shape, "float32") for shape in layer.operand_shapes)).rows
    heuristic_seconds = sum(row.seconds[row.rule] for row in rows)
    best_seconds = sum(min(row.seconds.values()) for row in rows)
    choices = ", ".join(row.rule if row.rule == row.choice else f"{row.rule} -> {row.choice}" for row in rows)
    return {
        "Layer": name,
        "Choices": choices,
        "heuristic": 1e3 * heuristic_seconds,
        "best": 1e3 * best_seconds,
        "heuristic / best": heuristic_seconds / best_seconds,
    }


def main() -> None:
    rows = [measure_layer(name) for name in cli.create_parser(__doc__, LAYERS | TRANSPOSED_LAYERS).parse_args().only]
    cli.print_table("Sum of the three passes, ms", rows, ["heuristic / best"])


if __name__ == "__main__":
    main()
