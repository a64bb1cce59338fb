"""Summarises the results of `benchmarks.conv`."""

from collections.abc import Callable, Mapping, Sequence

from benchmarks.harness import cli, timing
from benchmarks.harness.conv_layers import ConvLayer

_BASELINES = ("PyTorch", "plain JAX")
_WORST_LAYER_COUNT = 10


def _is_wide_dense_layer(layer: ConvLayer) -> bool:
    is_dense = layer.groups == 1 and layer.stride == 1 and not layer.transposed
    is_wide = min(layer.in_channels, layer.out_channels) >= 32
    return is_dense and len(layer.input_spatial) > 1 and layer.kernel_size >= 3 and is_wide


# Each entry is (title, pass name, layer predicate).
_SUMMARY_GROUPS: list[tuple[str, str, Callable[[ConvLayer], bool]]] = [
    ("Dense 3x3 and larger, stride 1, 32 channels or more, all passes", "all", _is_wide_dense_layer),
    ("All layers, all passes", "all", lambda layer: True),
    ("All layers, weight and bias gradient", "weights", lambda layer: True),
    ("All layers, forward", "forward", lambda layer: True),
    ("Transposed convs, all passes", "all", lambda layer: layer.transposed),
]


def _get_min_speedup(row: timing.Row, pass_name: str) -> float:
    return min(row[f"{pass_name} x {baseline}"] for baseline in _BASELINES if f"{pass_name} x {baseline}" in row)


def _has_baseline(rows: Sequence[timing.Row]) -> bool:
    return any(column.endswith(_BASELINES) for column in rows[0])


def print_summary(rows: Sequence[timing.Row], layers: Mapping[str, ConvLayer], pass_names: Sequence[str]) -> None:
    for title, pass_name, predicate in _SUMMARY_GROUPS:
        group = [row for row in rows if predicate(layers[row["Layer"]])]
        speedups = {
            baseline: [row[f"{pass_name} x {baseline}"] for row in group if f"{pass_name} x {baseline}" in row]
            for baseline in _BASELINES
        }
        if means := [f"{cli.format_mean_and_range(values)} x {name}" for name, values in speedups.items() if values]:
            print(f"{title}: {', '.join(means)}")
    for pass_name in pass_names if _has_baseline(rows) else ():
        speedup, name = min((_get_min_speedup(row, pass_name), row["Layer"]) for row in rows)
        print(f"Lowest speedup, {pass_name}: {speedup:.2f} x the faster baseline ({name})")
    fraction, name = max((row["workspace / bound"], row["Layer"]) for row in rows)
    print(f"Largest workspace: {fraction:.2f} of the bound, 64 MB plus twice the weights ({name})")


def print_worst_layers(rows: Sequence[timing.Row], layers: Mapping[str, ConvLayer], pass_names: Sequence[str]) -> None:
    if not _has_baseline(rows):
        return
    print(f"\nThe {_WORST_LAYER_COUNT} layers with the lowest speedup over the faster baseline, in any pass:")
    worst_passes = [
        min((_get_min_speedup(row, pass_name), pass_name, row["Layer"]) for pass_name in pass_names) for row in rows
    ]
    for speedup, pass_name, name in sorted(worst_passes)[:_WORST_LAYER_COUNT]:
        print(f"{speedup:.2f} {pass_name} {name}: {layers[name]}")
