"""Speeds up a Flax autoencoder with one line, and times its gradient before and after."""

import timeit
from typing import Any

import jax
import optax
from common import cli, idx
from jax import Array
from tqdm import trange

import jaxlayers as jl

cli.require_module("flax", "This example")
import flax.linen as nn  # noqa: E402


class Autoencoder(nn.Module):
    """An unmodified Flax model. Convs and pools downsample the image by 4, and transposed convs upsample it again."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for features in (32, 64):
            x = nn.max_pool(nn.relu(nn.Conv(features, (3, 3))(x)), (2, 2), strides=(2, 2))
        x = nn.relu(nn.ConvTranspose(32, (4, 4), strides=(2, 2))(x))
        return nn.ConvTranspose(1, (4, 4), strides=(2, 2))(x)


@jax.jit
@jax.grad
def compute_gradient(params: Any, images: Array) -> Any:
    return ((Autoencoder().apply(params, images) - images) ** 2).mean()


def time_gradient(label: str, params: Any, images: Array, repeat_count: int) -> tuple[float, Any]:
    """Returns the minimum time in seconds over `repeat_count` calls, excluding compilation, and the gradient."""
    grads = jax.block_until_ready(compute_gradient(params, images))
    timer = timeit.Timer(lambda: jax.block_until_ready(compute_gradient(params, images)))
    seconds = min(timer.timeit(1) for _ in trange(repeat_count, desc=label))
    print(f"{label}: {1000 * seconds:.1f} ms")
    return seconds, grads


def main(argv: list[str] | None = None) -> None:
    parser = cli.ArgumentParser(description=__doc__)
    parser.add_integer_option("--batch-size", 128, "images in the batch")
    parser.add_integer_option("--repeats", 20, "timed calls before and after; the minimum is reported")
    options = parser.parse_args(argv)

    images = jax.device_put(idx.load_datasets(idx.SUBSET_DIRECTORY)[0].inputs[: options.batch_size])
    params = jax.jit(Autoencoder().init)(jax.random.key(0), images)
    seconds_before, baseline_grads = time_gradient("before", params, images, options.repeats)
    jl.accelerate()  # the only change that the model needs
    seconds_after, grads = time_gradient("after", params, images, options.repeats)
    difference = jax.jit(compute_relative_difference)(grads, baseline_grads)
    print(f"relative difference of the gradients: {difference:.1e}")
    print(f"speed-up: {seconds_before / seconds_after:.1f}x")


def compute_relative_difference(actual: Any, expected: Any) -> Array:
    return optax.tree.norm(optax.tree.sub(actual, expected)) / optax.tree.norm(expected)


if __name__ == "__main__":
    main()
