"""Times dense, dropout, split, concat and adagrad against plain JAX and optax, and each layer's eager overhead."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxlayers as jl
from benchmarks.harness import cli, jax_baseline, timing

KEY = jax.random.key(0)
# Each entry is (function, shapes). The function takes jaxlayers or jax_baseline, then arrays of those shapes.
LAYERS: dict[str, tuple[Callable[..., Any], list[tuple[int, ...]]]] = {
    "dense_relu": (lambda module, *args: module.dense(*args, activation="relu"), [(128, 3136), (3136, 256), (256,)]),
    "dense_tanh": (lambda module, *args: module.dense(*args, activation="tanh"), [(64, 32, 256), (256, 512), (512,)]),
    "dropout": (lambda module, x: module.dropout(KEY, x, 0.5), [(512, 1024)]),
    "split": (lambda module, x: tuple(module.split(x, 4, axis=1)), [(1024, 1024)]),
    "concat": (lambda module, *parts: module.concat(parts, axis=1), [(1024, 256)] * 4),
}


def _make_layer_candidates(name: str) -> timing.Candidates:
    layer, shapes = LAYERS[name]
    arrays = [timing.sample_normal(*shape) for shape in shapes]
    outputs = jax.eval_shape(functools.partial(layer, jax_baseline), *arrays)
    dy = jax.tree.map(lambda y: timing.sample_normal(*y.shape), outputs)
    modules = {"jaxlayers": jl, "plain JAX": jax_baseline}
    return {
        candidate: timing.compile_call(timing.make_forward_backward(functools.partial(layer, module)), dy, *arrays)
        for candidate, module in modules.items()
    }


def _make_adagrad_candidates() -> timing.Candidates:
    grads = [timing.sample_normal(1024, 1024), timing.sample_normal(1024)]
    optimizers = {"jaxlayers": jl.adagrad(0.1), "plain JAX": optax.adagrad(0.1, 0.0, 1e-8)}
    return {
        name: timing.compile_call(optimizer.update, grads, optimizer.init(grads))
        for name, optimizer in optimizers.items()
    }


def _make_eager_calls() -> dict[str, Callable[[], Any]]:
    x, w, b = jnp.ones((1, 4, 4, 2)), jnp.ones((1, 1, 2, 2)), jnp.ones(2)
    matrix, dimension_numbers = w[0, 0], ("NHWC", "HWIO", "NHWC")
    return {
        "conv": lambda: jl.conv(x, w, b, padding="SAME"),
        "conv_weight_grad": lambda: jl.conv_weight_grad(x, x, 1),
        "conv_general_dilated": lambda: jl.conv_general_dilated(x, w, (1, 1), "SAME", None, None, dimension_numbers),
        "lrn": lambda: jl.lrn(x),
        "max_pool": lambda: jl.max_pool(x, 2),
        "avg_pool": lambda: jl.avg_pool(x, 2),
        "dense": lambda: jl.dense(x, matrix, b, activation="relu"),
        "dropout": lambda: jl.dropout(KEY, x, 0.5),
        "split": lambda: jl.split(x, 2, axis=1),
        "concat": lambda: jl.concat([x, x], axis=1),
    }


def main() -> None:
    names = cli.parse_and_configure_malloc(cli.create_parser(__doc__, [*LAYERS, "adagrad"])).only
    rows = []
    for name in names:
        candidates = _make_adagrad_candidates() if name == "adagrad" else _make_layer_candidates(name)
        rows.append(timing.compare_with_baseline(name, candidates))
    cli.print_table("Forward and backward, ms", rows)
    times = timing.run_benchmark({name: timing.make_blocking_call(call) for name, call in _make_eager_calls().items()})
    cli.print_table("One eager call, µs", [{"Function": name, "Time": 1e3 * ms} for name, ms in times.items()])


if __name__ == "__main__":
    main()
