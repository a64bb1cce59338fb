"""Samples conv layers of every kind, with realistic sizes."""

import math
import random

from benchmarks.harness.conv_layers import ConvLayer

_MIN_GFLOP, _MAX_GFLOP = 0.05, 2
_MAX_OPERAND_ELEMENTS = 6_000_000
# A value that is listed twice is twice as likely.
_SPATIAL_RANKS = (1, 2, 2, 2, 3)
_KINDS = ("dense", "dense", "dense", "few_inputs", "pointwise", "grouped", "depthwise", "transposed")
_SPATIAL_SIZES = {
    1: (100, 256, 500, 1024, 4000, 16000),
    2: (7, 8, 14, 19, 28, 32, 45, 56, 64, 112, 224),
    3: (6, 8, 16, 24, 32),
}
_KERNEL_SIZES = {1: (2, 3, 3, 5, 7, 9, 15, 31), 2: (2, 3, 3, 3, 3, 4, 5, 5, 7), 3: (2, 3, 3, 3, 5)}
_CHANNEL_COUNTS = (8, 16, 24, 32, 32, 48, 64, 64, 80, 96, 100, 128, 128, 192, 256, 384, 512)
_BATCH_SIZES = (1, 1, 2, 4, 8, 16, 32, 64)


def _sample_channels(rng: random.Random, kind: str) -> tuple[int, int, int]:
    """Returns `(in_channels, out_channels, groups)` for a layer of the given `kind`."""
    in_channels = rng.choice(_CHANNEL_COUNTS)
    if kind == "few_inputs":
        return rng.choice((1, 2, 3, 3, 4)), rng.choice((16, 32, 64, 96)), 1
    if kind == "depthwise":
        return in_channels, in_channels * rng.choice((1, 1, 1, 2)), in_channels
    if kind == "grouped":
        groups, group_size = rng.choice((2, 4, 8, 16, 32)), rng.choice((4, 8, 16, 24, 32))
        return groups * group_size, groups * group_size * rng.choice((1, 1, 2)), groups
    similar_counts = [count for count in _CHANNEL_COUNTS if in_channels / 4 <= count <= in_channels * 4]
    return in_channels, rng.choice((in_channels, rng.choice(similar_counts))), 1


def _sample_layer(rng: random.Random, kind: str, rank: int) -> ConvLayer:
    in_channels, out_channels, groups = _sample_channels(rng, kind)
    kernel_size = 1 if kind == "pointwise" else rng.choice(_KERNEL_SIZES[rank])
    stride = rng.choice((1, 1, 1, 2))
    dilation = rng.choice((1, 1, 1, 1, 2, 4)) if stride == 1 and kernel_size > 1 else 1
    padding = rng.choice((0, 1, 1)) * ((kernel_size - 1) * dilation // 2)
    if kind == "transposed":
        stride, dilation = rng.choice((2, 4, 8) if rank == 1 else (2,)), 1
        kernel_size = rng.choice((stride, stride + 1, 2 * stride))
        padding = (kernel_size - stride + 1) // 2
    batch_size, input_spatial = rng.choice(_BATCH_SIZES), (rng.choice(_SPATIAL_SIZES[rank]),) * rank
    layout = rng.choice(("channels_last", "channels_first"))
    sizes = batch_size, input_spatial, in_channels, out_channels, kernel_size
    return ConvLayer(*sizes, padding, stride, dilation, groups, layout, kind == "transposed")


def _has_realistic_size(layer: ConvLayer) -> bool:
    return (
        layer.dilated_kernel_size <= min(layer.input_spatial)
        and max(map(math.prod, layer.operand_shapes)) <= _MAX_OPERAND_ELEMENTS
        and _MIN_GFLOP <= layer.gflop_per_pass <= _MAX_GFLOP
    )


def sample_layers(layer_count: int, seed: int) -> dict[str, ConvLayer]:
    rng, layers = random.Random(seed), {}
    for index in range(layer_count):
        # The kind is fixed before rejection sampling, or kinds that are often rejected would be under-represented.
        kind, rank = rng.choice(_KINDS), rng.choice(_SPATIAL_RANKS)
        layer = _sample_layer(rng, kind, rank)
        while not _has_realistic_size(layer):
            layer = _sample_layer(rng, kind, rank)
        layers[f"{kind}_{index}"] = layer
    return layers
