"""ResNet-18 (He et al., 2015), in Flax."""

import flax.linen as nn
from jax import Array

from benchmarks.architectures.flax_layers import apply_conv_norm

STEM_CHANNELS, CLASS_COUNT = 64, 1000
STAGES = ((64, 1), (128, 2), (256, 2), (512, 2))  # (out_channels, stride) for each stage of two blocks


def _apply_block(x: Array, out_channels: int, stride: int, train: bool) -> Array:
    y = nn.relu(apply_conv_norm(x, out_channels, 3, train, stride))
    y = apply_conv_norm(y, out_channels, 3, train)
    shortcut = x if stride == 1 else apply_conv_norm(x, out_channels, 1, train, stride)
    return nn.relu(y + shortcut)


class ResNet18(nn.Module):
    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = nn.relu(apply_conv_norm(x, STEM_CHANNELS, 7, train, stride=2))
        x = nn.max_pool(x, (3, 3), (2, 2), padding=((1, 1), (1, 1)))
        for out_channels, stride in STAGES:
            x = _apply_block(x, out_channels, stride, train)
            x = _apply_block(x, out_channels, 1, train)
        return nn.Dense(CLASS_COUNT)(x.mean((1, 2)))
