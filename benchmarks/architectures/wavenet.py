"""One stack of WaveNet (van den Oord et al., 2016), in Equinox. Its input is one channels-first example."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

RESIDUAL_CHANNELS, SKIP_CHANNELS, QUANTIZATION_LEVELS = 64, 128, 256
DILATIONS = tuple(2**power for power in range(10))


def _build_causal_conv(in_channels: int, out_channels: int, dilation: int, key: Array) -> eqx.nn.Conv1d:
    return eqx.nn.Conv1d(in_channels, out_channels, 2, padding=((dilation, 0),), dilation=dilation, key=key)


class WaveNet(eqx.Module):
    stem: eqx.nn.Conv1d
    dilated: list[eqx.nn.Conv1d]
    skips: list[eqx.nn.Conv1d]
    residuals: list[eqx.nn.Conv1d]  # omitted in the last layer, whose residual output is unused
    head: list[eqx.nn.Conv1d]

    def __init__(self, key: Array) -> None:
        keys = iter(jax.random.split(key, 3 * len(DILATIONS) + 2))
        self.stem = _build_causal_conv(1, RESIDUAL_CHANNELS, 1, next(keys))
        self.dilated = [
            _build_causal_conv(RESIDUAL_CHANNELS, 2 * RESIDUAL_CHANNELS, dilation, next(keys)) for dilation in DILATIONS
        ]
        self.skips = [eqx.nn.Conv1d(RESIDUAL_CHANNELS, SKIP_CHANNELS, 1, key=next(keys)) for _ in DILATIONS]
        self.residuals = [
            eqx.nn.Conv1d(RESIDUAL_CHANNELS, RESIDUAL_CHANNELS, 1, key=next(keys)) for _ in DILATIONS[:-1]
        ]
        self.head = [
            eqx.nn.Conv1d(SKIP_CHANNELS, out_channels, 1, key=next(keys))
            for out_channels in (SKIP_CHANNELS, QUANTIZATION_LEVELS)
        ]

    def __call__(self, x: Array) -> Array:
        x, skip_sum = self.stem(x), jnp.zeros(())
        for index, (dilated, skip) in enumerate(zip(self.dilated, self.skips, strict=True)):
            filtered, gate = jnp.split(dilated(x), 2)
            gated = jnp.tanh(filtered) * jax.nn.sigmoid(gate)
            skip_sum = skip_sum + skip(gated)
            if index < len(self.residuals):
                x = x + self.residuals[index](gated)
        for conv in self.head:
            skip_sum = conv(jax.nn.relu(skip_sum))
        return skip_sum
