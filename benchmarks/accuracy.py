"""Measures each conv algorithm's error in float32, against float64, on standard normal inputs."""

import functools
import math
from collections.abc import Callable
from typing import Any, get_args

import jax
import numpy as np
from jax import Array, lax

import jaxlayers as jl
from benchmarks.harness import cli, timing
from benchmarks.harness.conv_layers import ConvLayer
from jaxlayers._ops.conv.primitive import ConvImplementation

IMPLEMENTATIONS = [name for name in get_args(ConvImplementation) if not name.startswith("pallas")]
LAYERS = {
    "3x3": ConvLayer(16, (14, 14), 256, 256, 3, 1),
    "5x5": ConvLayer(64, (16, 16), 64, 64, 5, 2),
    "6x6": ConvLayer(8, (33, 33), 32, 32, 6),
    "11x11_stride4": ConvLayer(8, (227, 227), 3, 32, 11, stride=4),
    "3x3x3": ConvLayer(2, (16, 24, 24), 32, 32, 3, 1),
    "31_long": ConvLayer(16, (65536,), 4, 4, 31, 15),
    "3x3_long": ConvLayer(256, (64, 64), 8, 8, 3, 1),
    "5x5_long": ConvLayer(256, (64, 64), 8, 8, 5, 2),
    "depthwise_long": ConvLayer(256, (64, 64), 8, 8, 3, 1, groups=8),
}


def _run_passes(conv: Callable[..., Array], *arrays: Any) -> list[np.ndarray]:
    return [np.asarray(leaf) for leaf in jax.tree.leaves(jax.jit(timing.make_forward_backward(conv))(*arrays))]


def measure_errors(layer_name: str) -> dict[str, Any]:
    """Returns the maximum error over y, dx, dw and db of `layer_name`, each relative to its own largest magnitude."""
    layer = LAYERS[layer_name]
    arrays = [timing.sample_normal(*shape) for shape in layer.operand_shapes]
    lax_conv = functools.partial(layer.apply_general_conv, lax.conv_general_dilated)
    with jax.enable_x64(True):
        references = _run_passes(lax_conv, *(np.asarray(array, np.float64) for array in arrays))
    row: dict[str, Any] = {"Layer": layer_name, "dw reduction size": math.prod(arrays[0].shape[:-1])}
    jaxlayers_convs = {
        name: functools.partial(jl.conv, **layer.conv_kwargs, implementation=name) for name in IMPLEMENTATIONS
    }
    for candidate, function in {"lax": lax_conv, **jaxlayers_convs}.items():
        try:
            results = _run_passes(function, *arrays)
        except ValueError:  # the algorithm does not support this layer
            continue
        pairs = zip(results, references, strict=True)
        errors = [np.abs(actual - expected).max() / np.abs(expected).max() for actual, expected in pairs]
        row[candidate] = 1e6 * max(errors)
    return row


def main() -> None:
    names = cli.create_parser(__doc__, LAYERS).parse_args().only
    cli.print_table("Relative error, in units of 1e-6", [measure_errors(name) for name in cli.track_progress(names)])


if __name__ == "__main__":
    main()
