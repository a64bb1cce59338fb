"""Times a small convnet under `jax.vmap`, against plain JAX and against the batched or `lax.map` equivalent."""

import functools
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxlayers as jl
from benchmarks.harness import cli, jax_baseline, networks, timing
from benchmarks.harness.networks import ConvBlock, Network, Params

NETWORK = Network((64, 28, 28, 1), (ConvBlock(32, 5, 2), ConvBlock(64, 3, 1), ConvBlock(64, 3, 1)), (10,))
_ENSEMBLE_SIZE, _ENSEMBLE_BATCH_SIZE = 4, 16
_DROP_IN_LAYERS = types.SimpleNamespace(
    **vars(jl) | {"conv": functools.partial(jax_baseline.conv, general_conv=jl.conv_general_dilated)}
)


def _predict_batched(layers: Any, params: Params, images: Array) -> Array:
    return networks.compute_logits(NETWORK, layers, params, images)


def _predict_vmapped(layers: Any, params: Params, images: Array) -> Array:
    return jax.vmap(lambda image: _predict_batched(layers, params, image[None])[0])(images)


def _compute_grads(model: Callable[..., Array], layers: Any, params: Params, images: Array) -> Params:
    return jax.grad(lambda params: jnp.square(model(layers, params, images)).sum())(params)


def _compute_per_example_grads(layers: Any, params: Params, images: Array) -> Params:
    return jax.vmap(lambda image: _compute_grads(_predict_batched, layers, params, image[None]))(images)


def _map_with_vmap(function: Callable[[Params], Params], stacked_params: Params) -> Params:
    return jax.vmap(function)(stacked_params)


def _compute_ensemble_grads(mapper: Callable[..., Params], layers: Any, params: Params, images: Array) -> Params:
    stacked_params = jax.tree.map(lambda leaf: jnp.stack([leaf * (1 + i / 10) for i in range(_ENSEMBLE_SIZE)]), params)
    return mapper(
        lambda model_params: _compute_grads(_predict_batched, layers, model_params, images[:_ENSEMBLE_BATCH_SIZE]),
        stacked_params,
    )


_compute_vmapped_grads, _compute_batched_grads = (
    functools.partial(_compute_grads, model) for model in (_predict_vmapped, _predict_batched)
)
# Each entry is (function, layers module, the equivalent function without vmap or None).
CASES: dict[str, tuple[Callable[..., Any], Any, Callable[..., Any] | None]] = {
    "inference": (_predict_vmapped, jl, _predict_batched),
    "gradient_drop_in": (_compute_vmapped_grads, _DROP_IN_LAYERS, _compute_batched_grads),
    "gradient_conv": (_compute_vmapped_grads, jl, _compute_batched_grads),
    "per_example_gradients": (_compute_per_example_grads, jl, None),
    "ensemble_gradients": (
        functools.partial(_compute_ensemble_grads, _map_with_vmap),
        jl,
        functools.partial(_compute_ensemble_grads, lax.map),
    ),
}


def measure_case(name: str) -> dict[str, Any]:
    function, layers, without_vmap = CASES[name]
    arguments = networks.init_params(NETWORK), timing.sample_normal(*NETWORK.input_shape)
    functions = {
        "jaxlayers": functools.partial(function, layers),
        "plain JAX": functools.partial(function, jax_baseline),
    }
    functions |= {"jaxlayers, no vmap": functools.partial(without_vmap, layers)} if without_vmap else {}
    candidates = {candidate: timing.compile_call(run_case, *arguments) for candidate, run_case in functions.items()}
    row = timing.compare_with_baseline(name, candidates, tolerance=2e-2)  # rounding can flip a ReLU or an argmax
    return row | ({"vmap / no vmap": row["jaxlayers"] / row["jaxlayers, no vmap"]} if without_vmap else {})


def main() -> None:
    names = cli.parse_and_configure_malloc(cli.create_parser(__doc__, CASES)).only
    cli.print_table("Under vmap, ms", [measure_case(name) for name in cli.track_progress(names)])


if __name__ == "__main__":
    main()
