"""Times conv layers under "auto", without autotuning, against PyTorch and plain JAX."""

import argparse
import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from benchmarks.harness import cli, conv_passes, conv_summary, timing
from benchmarks.harness.conv_layers import LAYERS, TRANSPOSED_LAYERS, ConvLayer
from benchmarks.harness.conv_passes import PASS_OUTPUTS
from benchmarks.harness.random_layers import sample_layers

_ROUND_SECONDS = 0.02
_SCAN_LENGTH = 3
_TOLERANCE = 5e-4  # the baselines' long float32 reductions are less accurate than jaxlayers'
_OTHER_LAYOUT = {"channels_last": "channels_first", "channels_first": "channels_last"}
_BFLOAT16_COLUMN, _SCAN_COLUMN = "bfloat16 / float32", "in scan / outside"


def _make_baselines(
    layer: ConvLayer, pass_name: str, arrays: Sequence[Array], options: argparse.Namespace
) -> timing.Candidates:
    baselines: timing.Candidates = {}
    if not options.no_torch:
        from benchmarks.harness import torch_conv

        baselines |= torch_conv.make_candidates(layer, pass_name, arrays)
    if not options.no_plain:
        baselines["plain JAX"] = timing.compile_call(conv_passes.make_baseline_pass(layer, pass_name), *arrays)
    return baselines


def _check_results(layer: ConvLayer, results: timing.Row) -> None:
    jaxlayers_result = results.pop("jaxlayers")
    for baseline, baseline_result in results.items():
        actual = jaxlayers_result
        if baseline.startswith("PyTorch"):
            from benchmarks.harness.torch_conv import convert_to_torch_layout

            actual = {name: convert_to_torch_layout(layer, name, array) for name, array in jaxlayers_result.items()}
        timing.assert_close(f"{layer} against {baseline}", actual, baseline_result, _TOLERANCE)


def measure_against_baselines(name: str, layer: ConvLayer, options: argparse.Namespace) -> timing.Row:
    arrays = [timing.sample_normal(*shape) for shape in layer.operand_shapes]
    row: timing.Row = {"Layer": name}
    workspaces_mb = []
    for pass_name in options.passes:
        run_pass = conv_passes.make_jaxlayers_pass(layer, pass_name)
        compiled, _, workspace_mb = timing.measure_compilation(run_pass, *arrays)
        workspaces_mb.append(workspace_mb)
        candidates = {
            "jaxlayers": timing.make_blocking_call(compiled, *arrays),
            **_make_baselines(layer, pass_name, arrays, options),
        }
        check_results = functools.partial(_check_results, layer)
        times = timing.select_fastest_variants(timing.run_checked_benchmark(candidates, check_results, _ROUND_SECONDS))
        row[pass_name] = times.pop("jaxlayers")
        row |= {f"{pass_name} x {baseline}": ms / row[pass_name] for baseline, ms in times.items()}
    return row | {"workspace / bound": max(workspaces_mb) / layer.workspace_bound_mb}


def measure_variants(name: str, layer: ConvLayer, options: argparse.Namespace) -> timing.Row:
    """Times all passes of `layer` in bfloat16 or inside `lax.scan`, relative to float32 outside a scan."""
    arrays = [timing.sample_normal(*shape) for shape in layer.operand_shapes]
    run_passes = conv_passes.make_jaxlayers_pass(layer, "all")
    candidates = {"float32": timing.compile_call(run_passes, *arrays)}
    if options.bfloat16:
        candidates["bfloat16"] = timing.compile_call(run_passes, *(array.astype(jnp.bfloat16) for array in arrays))
    if options.scan:
        candidates["scan"] = timing.make_scan_call(run_passes, _SCAN_LENGTH, *arrays)
    times = timing.run_benchmark(candidates, _ROUND_SECONDS)
    row: timing.Row = {"Layer": name, "all": times["float32"]}
    if options.bfloat16:
        row[_BFLOAT16_COLUMN] = times["bfloat16"] / times["float32"]
    if options.scan:
        row[_SCAN_COLUMN] = times["scan"] / _SCAN_LENGTH / times["float32"]
    return row


def _parse_options() -> argparse.Namespace:
    parser = cli.create_parser(__doc__, LAYERS | TRANSPOSED_LAYERS)
    parser.add_argument(
        "--passes", nargs="+", choices=list(PASS_OUTPUTS), default=list(PASS_OUTPUTS), help="the passes to time"
    )
    parser.add_argument("--layout", choices=[*_OTHER_LAYOUT, "other"], help='override each layout; "other" swaps it')
    parser.add_argument("--no-torch", action="store_true", help="skip PyTorch")
    parser.add_argument("--no-plain", action="store_true", help="skip plain JAX")
    parser.add_argument("--bfloat16", action="store_true", help="compare bfloat16 with float32, without baselines")
    parser.add_argument("--scan", action="store_true", help="compare inside and outside lax.scan, without baselines")
    parser.add_argument("--random", type=int, metavar="N", help="time N random layers, and list the worst")
    parser.add_argument("--seed", type=int, default=0, help="the seed for --random")
    return cli.parse_and_configure_malloc(parser)


def _select_layers(options: argparse.Namespace) -> dict[str, ConvLayer]:
    if options.random:
        layers = sample_layers(options.random, options.seed)
    else:
        layers = {name: (LAYERS | TRANSPOSED_LAYERS)[name] for name in options.only}
    for name, layer in layers.items():
        layout = _OTHER_LAYOUT[layer.layout] if options.layout == "other" else options.layout or layer.layout
        layers[name] = layer._replace(layout=layout)
    return layers


def main() -> None:
    options = _parse_options()
    layers = _select_layers(options)
    measure_layer = measure_variants if options.bfloat16 or options.scan else measure_against_baselines
    rows = [measure_layer(name, layers[name], options) for name in cli.track_progress(layers)]
    title = f"Conv layers in {options.layout or 'their default'} layout, ms"
    cli.print_table(title, rows, [_BFLOAT16_COLUMN, _SCAN_COLUMN])
    if measure_layer is measure_against_baselines:
        conv_summary.print_summary(rows, layers, options.passes)
        if options.random:
            conv_summary.print_worst_layers(rows, layers, options.passes)


if __name__ == "__main__":
    main()
