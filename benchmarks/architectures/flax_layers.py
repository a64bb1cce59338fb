"""Layers that the Flax architectures share."""

import flax.linen as nn
from jax import Array


def apply_conv_norm(
    x: Array, out_channels: int, kernel_size: int, train: bool, stride: int = 1, groups: int = 1
) -> Array:
    x = nn.Conv(
        out_channels, (kernel_size, kernel_size), stride, kernel_size // 2, feature_group_count=groups, use_bias=False
    )(x)
    return nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)
