"""A U-Net (Ronneberger et al., 2015) at half width, with padded convs and batch normalisation, in Flax."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from benchmarks.architectures.flax_layers import apply_conv_norm

LEVEL_CHANNELS, BOTTLENECK_CHANNELS, CLASS_COUNT = (32, 64, 128, 256), 512, 2


def _apply_double_conv(x: Array, out_channels: int, train: bool) -> Array:
    x = nn.relu(apply_conv_norm(x, out_channels, 3, train))
    return nn.relu(apply_conv_norm(x, out_channels, 3, train))


class UNet(nn.Module):
    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        skips = []
        for out_channels in LEVEL_CHANNELS:
            skips.append(_apply_double_conv(x, out_channels, train))
            x = nn.max_pool(skips[-1], (2, 2), (2, 2))
        x = _apply_double_conv(x, BOTTLENECK_CHANNELS, train)
        for out_channels in reversed(LEVEL_CHANNELS):
            x = nn.ConvTranspose(out_channels, (2, 2), (2, 2))(x)
            x = _apply_double_conv(jnp.concatenate([x, skips.pop()], axis=-1), out_channels, train)
        return nn.Conv(CLASS_COUNT, (1, 1))(x)
