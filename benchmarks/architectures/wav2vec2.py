"""The layers of wav2vec 2.0 Base (Baevski et al., 2020) before the transformer, in Equinox, without dropout or masking.

The input is one channels-first example, and the output has shape (frames, MODEL_DIM).
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

ENCODER_CHANNELS, MODEL_DIM, POS_KERNEL_SIZE, POS_GROUPS = 512, 768, 128, 16
# Each conv is (in_channels, kernel_size, stride).
ENCODER_CONVS = ((1, 10, 5), *[(ENCODER_CHANNELS, 3, 2)] * 4, *[(ENCODER_CHANNELS, 2, 2)] * 2)


def _apply_gelu(x: Array) -> Array:
    return jax.nn.gelu(x, approximate=False)


class FrontEnd(eqx.Module):
    convs: list[eqx.nn.Conv1d]
    group_norm: eqx.nn.GroupNorm
    feature_norm: eqx.nn.LayerNorm
    projection: eqx.nn.Linear
    pos_conv: eqx.nn.Conv1d
    pos_weight_scale: Array
    output_norm: eqx.nn.LayerNorm

    def __init__(self, key: Array) -> None:
        keys = iter(jax.random.split(key, len(ENCODER_CONVS) + 2))
        self.convs = [
            eqx.nn.Conv1d(in_channels, ENCODER_CHANNELS, kernel_size, stride, use_bias=False, key=next(keys))
            for in_channels, kernel_size, stride in ENCODER_CONVS
        ]
        self.group_norm = eqx.nn.GroupNorm(ENCODER_CHANNELS, ENCODER_CHANNELS)
        self.feature_norm = eqx.nn.LayerNorm(ENCODER_CHANNELS)
        self.projection = eqx.nn.Linear(ENCODER_CHANNELS, MODEL_DIM, key=next(keys))
        self.pos_conv = eqx.nn.Conv1d(
            MODEL_DIM, MODEL_DIM, POS_KERNEL_SIZE, padding=POS_KERNEL_SIZE // 2, groups=POS_GROUPS, key=next(keys)
        )
        self.pos_weight_scale = jnp.ones(POS_KERNEL_SIZE)
        self.output_norm = eqx.nn.LayerNorm(MODEL_DIM)

    def _normalize_pos_conv(self) -> eqx.nn.Conv1d:
        weight = self.pos_conv.weight
        normalized = weight * (self.pos_weight_scale / jnp.linalg.norm(weight, axis=(0, 1)))
        return eqx.tree_at(lambda conv: conv.weight, self.pos_conv, normalized)

    def __call__(self, x: Array) -> Array:
        x = _apply_gelu(self.group_norm(self.convs[0](x)))
        for conv in self.convs[1:]:
            x = _apply_gelu(conv(x))
        frames = jax.vmap(self.projection)(jax.vmap(self.feature_norm)(x.T))
        positions = self._normalize_pos_conv()(frames.T)[:, :-1]  # an even kernel size yields one extra frame
        return jax.vmap(self.output_norm)(frames + _apply_gelu(positions).T)
