"""Trains AlexNet, with its groups and LRN, for a few steps on synthetic images."""

from typing import Any

import jax
import numpy as np
from common import cli, training
from common.training import Params
from jax import Array
from tqdm import trange

import jaxlayers as jl

IMAGE_SIZE, CLASS_COUNT, DROPOUT_RATE = 227, 1000, 0.5
# The paper's alpha is 1e-4, but jl.lrn divides alpha by the size.
LRN_KWARGS: dict[str, Any] = {"size": 5, "alpha": 5e-4, "k": 2.0}


def init_params(key: Array) -> Params:
    keys = jax.random.split(key, 8)
    return {
        "conv1": jl.init_conv(keys[0], 3, 96, (11, 11)),
        "conv2": jl.init_conv(keys[1], 96, 256, (5, 5), groups=2),
        "conv3": jl.init_conv(keys[2], 256, 384, (3, 3)),
        "conv4": jl.init_conv(keys[3], 384, 384, (3, 3), groups=2),
        "conv5": jl.init_conv(keys[4], 384, 256, (3, 3), groups=2),
        "dense1": jl.init_dense(keys[5], 6 * 6 * 256, 4096),
        "dense2": jl.init_dense(keys[6], 4096, 4096),
        "dense3": jl.init_dense(keys[7], 4096, CLASS_COUNT),
    }


def compute_logits(params: Params, images: Array, key: Array | None = None) -> Array:
    """Returns the logits for `images` of shape (batch, 227, 227, 3). `key` enables dropout."""
    x = jax.nn.relu(jl.conv(images, **params["conv1"], stride=4))
    x = jl.max_pool(jl.lrn(x, **LRN_KWARGS), 3, stride=2)
    x = jax.nn.relu(jl.conv(x, **params["conv2"], padding="SAME", groups=2))
    x = jl.max_pool(jl.lrn(x, **LRN_KWARGS), 3, stride=2)
    x = jax.nn.relu(jl.conv(x, **params["conv3"], padding="SAME"))
    x = jax.nn.relu(jl.conv(x, **params["conv4"], padding="SAME", groups=2))
    x = jax.nn.relu(jl.conv(x, **params["conv5"], padding="SAME", groups=2))
    x = jl.max_pool(x, 3, stride=2).reshape(len(x), -1)
    for index, name in enumerate(["dense1", "dense2"]):
        x = jl.dense(x, **params[name], activation="relu")
        if key is not None:
            x = jl.dropout(jax.random.fold_in(key, index), x, DROPOUT_RATE)
    return jl.dense(x, **params["dense3"])


def main(argv: list[str] | None = None) -> None:
    parser = cli.ArgumentParser(description=__doc__)
    parser.add_integer_option("--steps", 10, "training steps, all on one batch")
    parser.add_integer_option("--batch-size", 16, "images in the batch")
    options = parser.parse_args(argv)

    rng, batch_size = np.random.default_rng(0), options.batch_size
    images = rng.standard_normal((batch_size, IMAGE_SIZE, IMAGE_SIZE, 3), np.float32)
    batch = training.Dataset(images, rng.integers(CLASS_COUNT, size=batch_size, dtype=np.int32))
    optimizer = jl.scaled_sgd(0.01, batch_size)
    state, losses = training.init_state(init_params, optimizer, seed=0), []
    for _ in trange(options.steps, desc="training", unit=" images", unit_scale=batch_size):
        state, loss = training.run_train_step(compute_logits, optimizer, state, batch)
        losses.append(float(loss))
    print(f"loss: {losses[0]:.4f} at the first step, {losses[-1]:.4f} at the last")


if __name__ == "__main__":
    main()
