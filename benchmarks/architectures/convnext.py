"""The stem and first stage of ConvNeXt-T (Liu et al., 2022), in Flax. Stochastic depth is omitted."""

import flax.linen as nn
from jax import Array

CHANNELS, BLOCK_COUNT, PATCH_SIZE, EXPANSION, EPSILON = 96, 3, 4, 4, 1e-6


class _Block(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = nn.Conv(CHANNELS, (7, 7), padding=3, feature_group_count=CHANNELS)(x)
        y = nn.Dense(EXPANSION * CHANNELS)(nn.LayerNorm(EPSILON)(y))
        y = nn.Dense(CHANNELS)(nn.gelu(y, approximate=False))
        return x + self.param("scale", nn.initializers.ones, (CHANNELS,)) * y


class ConvNeXtStage(nn.Module):
    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = nn.LayerNorm(EPSILON)(nn.Conv(CHANNELS, (PATCH_SIZE, PATCH_SIZE), PATCH_SIZE, padding="VALID")(x))
        for _ in range(BLOCK_COUNT):
            x = _Block()(x)
        return x
