"""MobileNetV2 (Sandler et al., 2018), in Flax. The classifier's dropout is omitted."""

import flax.linen as nn
from jax import Array

from benchmarks.architectures.flax_layers import apply_conv_norm

STEM_CHANNELS, HEAD_CHANNELS, CLASS_COUNT = 32, 1280, 1000
# Each stage is (expansion, out_channels, block_count, stride of the first block).
_STAGES = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))
BLOCKS = [
    (expansion, out_channels, stride if index == 0 else 1)
    for expansion, out_channels, block_count, stride in _STAGES
    for index in range(block_count)
]


def _apply_block(x: Array, expansion: int, out_channels: int, stride: int, train: bool) -> Array:
    hidden_channels = expansion * x.shape[-1]
    y = x if expansion == 1 else nn.relu6(apply_conv_norm(x, hidden_channels, 1, train))
    y = nn.relu6(apply_conv_norm(y, hidden_channels, 3, train, stride, groups=hidden_channels))
    y = apply_conv_norm(y, out_channels, 1, train)
    return x + y if x.shape == y.shape else y


class MobileNetV2(nn.Module):
    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = nn.relu6(apply_conv_norm(x, STEM_CHANNELS, 3, train, stride=2))
        for expansion, out_channels, stride in BLOCKS:
            x = _apply_block(x, expansion, out_channels, stride, train)
        x = nn.relu6(apply_conv_norm(x, HEAD_CHANNELS, 1, train))
        return nn.Dense(CLASS_COUNT)(x.mean((1, 2)))
