"""Defines the convnets of `benchmarks.step` once, for jaxlayers, plain JAX and PyTorch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import jaxlayers as jl

Params = dict[str, dict[str, Array]]


class ConvBlock(NamedTuple):
    """A conv and a ReLU, followed by an optional LRN and an optional max pool."""

    out_channels: int
    kernel_size: int
    padding: int
    stride: int = 1
    groups: int = 1
    has_lrn: bool = True
    pool: tuple[int, int] | None = (2, 2)  # (window, stride)


class Network(NamedTuple):
    input_shape: tuple[int, int, int, int]
    blocks: tuple[ConvBlock, ...]
    dense_widths: tuple[int, ...]  # dropout follows every dense layer but the last
    lrn_args: tuple[int, float, float, float] = (5, 1.0, 0.75, 1.0)  # (size, alpha, beta, k)
    dropout_rate: float = 0.5


NETWORKS = {
    "example": Network((128, 28, 28, 1), (ConvBlock(32, 5, 2), ConvBlock(64, 5, 2)), (256, 10)),
    "colour32": Network(
        (64, 32, 32, 3), (ConvBlock(64, 5, 2, pool=(3, 2)), ConvBlock(64, 5, 2, pool=(3, 2))), (384, 192, 10)
    ),
    "colour64": Network((32, 64, 64, 3), (ConvBlock(32, 5, 2), ConvBlock(64, 3, 1), ConvBlock(128, 3, 1)), (256, 100)),
    "alexnet": Network(
        (16, 227, 227, 3),
        (
            ConvBlock(96, 11, 0, stride=4, pool=(3, 2)),
            ConvBlock(256, 5, 2, groups=2, pool=(3, 2)),
            ConvBlock(384, 3, 1, has_lrn=False, pool=None),
            ConvBlock(384, 3, 1, groups=2, has_lrn=False, pool=None),
            ConvBlock(256, 3, 1, groups=2, has_lrn=False, pool=(3, 2)),
        ),
        (4096, 4096, 1000),
        lrn_args=(5, 5e-4, 0.75, 2.0),
    ),
}


def extract_features(network: Network, layers: Any, params: Params, x: Array) -> Array:
    for index, block in enumerate(network.blocks, start=1):
        conv_kwargs = {"stride": block.stride, "padding": block.padding, "groups": block.groups}
        x = jax.nn.relu(layers.conv(x, **params[f"conv{index}"], **conv_kwargs))
        x = layers.lrn(x, *network.lrn_args) if block.has_lrn else x
        x = layers.max_pool(x, block.pool[0], stride=block.pool[1]) if block.pool else x
    return x.reshape(len(x), -1)


def compute_logits(network: Network, layers: Any, params: Params, x: Array, key: Array | None = None) -> Array:
    """Applies `network` to `x`. `layers` is jaxlayers or a module with the same functions; `key` enables dropout."""
    x = extract_features(network, layers, params, x)
    for index in range(1, len(network.dense_widths)):
        x = layers.dense(x, **params[f"dense{index}"], activation="relu")
        x = x if key is None else layers.dropout(jax.random.fold_in(key, index), x, network.dropout_rate)
    return layers.dense(x, **params[f"dense{len(network.dense_widths)}"])


def init_params(network: Network) -> Params:
    keys, params, in_features = iter(jax.random.split(jax.random.key(0), 16)), {}, network.input_shape[-1]
    for index, block in enumerate(network.blocks, start=1):
        kernel_shape = (block.kernel_size, block.kernel_size)
        params[f"conv{index}"] = jl.init_conv(
            next(keys), in_features, block.out_channels, kernel_shape, groups=block.groups
        )
        in_features = block.out_channels
    in_features = jax.eval_shape(lambda: extract_features(network, jl, params, jnp.zeros(network.input_shape))).shape[1]
    for index, width in enumerate(network.dense_widths, start=1):
        params[f"dense{index}"], in_features = jl.init_dense(next(keys), in_features, width), width
    return params
