"""Trains one model three ways, as SINGA's slice layer allows: unpartitioned, by batch and by feature."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from common import cli, idx, training
from common.training import Params
from jax import Array
from tqdm import trange

import jaxlayers as jl

HIDDEN_SIZE, BATCH_SIZE = 128, 128
OPTIMIZER = jl.scaled_sgd(0.005, BATCH_SIZE)
Shard = tuple[Array, Params]  # one worker's inputs and parameters
Partition = Callable[[Any, Params, int], list[Shard]]


def skip_partitioning(x: Any, layer: Params, part_count: int) -> list[Shard]:
    return [(x, layer)]


def partition_by_batch(x: Any, layer: Params, part_count: int) -> list[Shard]:
    """Gives each of `part_count` workers a slice of the batch `x` and all of `layer`."""
    return [(rows, layer) for rows in jl.split(x, part_count, axis=0)]


def partition_by_feature(x: Any, layer: Params, part_count: int) -> list[Shard]:
    """Gives each of `part_count` workers all of `x` and a slice of the output features of `layer`."""
    columns = zip(jl.split(layer["w"], part_count, axis=1), jl.split(layer["b"], part_count, axis=0), strict=True)
    return [(x, {"w": w, "b": b}) for w, b in columns]


# Each entry is (partition function, the axis along which the workers' outputs are concatenated).
PARTITIONS: dict[str, tuple[Partition, int]] = {
    "whole": (skip_partitioning, 0),
    "by batch": (partition_by_batch, 0),
    "by feature": (partition_by_feature, 1),
}


def init_params(key: Array) -> Params:
    keys = jax.random.split(key)
    return {
        "dense1": jl.init_dense(keys[0], idx.IMAGE_SIZE**2, HIDDEN_SIZE),
        "dense2": jl.init_dense(keys[1], HIDDEN_SIZE, idx.CLASS_COUNT),
    }


def compute_hidden_shards(partition: Partition, part_count: int, params: Params, images: np.ndarray) -> list[Array]:
    """Runs the first layer's shards on the local devices, round-robin, and copies the outputs to the first device."""
    devices, outputs = jax.local_devices(), []
    for index, shard in enumerate(partition(images.reshape(len(images), -1), params["dense1"], part_count)):
        main_device, worker_device = devices[0], devices[index % len(devices)]
        # With `src`, the backward pass transfers the gradient to the source device.
        x, layer = jax.device_put(shard, worker_device, src=main_device)
        outputs.append(jax.device_put(jl.dense(x, **layer, activation="relu"), main_device, src=worker_device))
    return outputs


@functools.partial(jax.jit, static_argnums=3)
def compute_head_loss(params: Params, hidden_shards: list[Array], labels: Array, axis: int) -> Array:
    logits = jl.dense(jl.concat(hidden_shards, axis=axis), **params["dense2"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).sum()


@jax.jit
def apply_gradients(params: Params, optimizer_state: optax.OptState, grads: Params) -> tuple[Params, optax.OptState]:
    updates, optimizer_state = OPTIMIZER.update(grads, optimizer_state)
    return optax.apply_updates(params, updates), optimizer_state


def train_model(name: str, part_count: int, step_count: int, dataset: training.Dataset) -> float:
    """Trains with partition `name`, prints each shard's last output and gradient, and returns the last mean loss."""
    partition, axis = PARTITIONS[name]

    def compute_loss(params: Params, batch: training.Dataset) -> Array:
        hidden_shards = compute_hidden_shards(partition, part_count, params, batch.inputs)
        return compute_head_loss(params, hidden_shards, batch.labels, axis)

    params = init_params(jax.random.key(0))
    optimizer_state = OPTIMIZER.init(params)
    for step in trange(step_count, desc=name, unit=" images", unit_scale=BATCH_SIZE):
        start = step % (len(dataset.labels) // BATCH_SIZE) * BATCH_SIZE
        batch = dataset.select_rows(slice(start, start + BATCH_SIZE))
        params, optimizer_state = apply_gradients(params, optimizer_state, jax.grad(compute_loss)(params, batch))

    outputs = compute_hidden_shards(partition, part_count, params, batch.inputs)
    summed_loss, grads = jax.value_and_grad(compute_head_loss, argnums=1)(params, outputs, batch.labels, axis)
    print(f"{name}\n{jl.describe({'data': outputs, 'grad': grads})}\n", flush=True)
    return float(summed_loss) / BATCH_SIZE


def main(argv: list[str] | None = None) -> None:
    parser = cli.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", type=int, choices=[2, 4, 8], default=2, help="workers (default: 2)")
    parser.add_integer_option("--steps", 100, "training steps of each partition")
    options = parser.parse_args(argv)

    dataset, _ = idx.load_datasets(idx.SUBSET_DIRECTORY)
    losses = {name: train_model(name, options.parts, options.steps, dataset) for name in PARTITIONS}
    for name, loss in losses.items():
        print(f"final loss, {name}: {loss:.4f}")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)  # provides several devices on a machine without accelerators
    main()
