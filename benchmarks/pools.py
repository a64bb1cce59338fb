"""Times max and average pools, forward and backward, against PyTorch, plain JAX and jaxlayers' XLA implementation."""

import argparse
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxlayers as jl
from benchmarks.harness import cli, timing
from jaxlayers._core.windows import LAYOUTS, Layout

_ROUND_SECONDS = 0.02


class PoolSize(NamedTuple):
    batch_size: int
    image_size: int
    channels: int
    window: int
    stride: int
    padding: int = 0


class PoolCase(NamedTuple):
    kind: str
    size: PoolSize
    layout: Layout

    @property
    def channel_axis(self) -> int:
        return -1 if self.layout == "channels_last" else 1

    def arrange_by_layout(self, batch_value: Any, spatial_value: Any, channel_value: Any) -> list[Any]:
        if self.layout == "channels_last":
            return [batch_value, spatial_value, spatial_value, channel_value]
        return [batch_value, channel_value, spatial_value, spatial_value]


_SIZES = {
    "2x2": PoolSize(64, 28, 32, 2, 2),
    "3x3": PoolSize(8, 55, 96, 3, 2),
    "3x3_stride1": PoolSize(16, 14, 128, 3, 1, 1),
    "5x5": PoolSize(16, 14, 512, 5, 3),
    "9x9_stride1": PoolSize(4, 19, 512, 9, 1, 4),
    "13x13_stride1": PoolSize(4, 19, 512, 13, 1, 6),
    "global7": PoolSize(16, 7, 1024, 7, 7),
    "global56": PoolSize(4, 56, 96, 56, 56),
}
CASES = {
    f"{kind}_{name}_{layout.removeprefix('channels_')}": PoolCase(kind, size, layout)
    for kind in ("max", "avg")
    for layout in LAYOUTS
    for name, size in _SIZES.items()
}


def _apply_jaxlayers(case: PoolCase, implementation: Any, x: Array) -> Array:
    pool: Any = jl.max_pool if case.kind == "max" else jl.avg_pool
    *_, window, stride, padding = case.size
    return pool(x, window, stride=stride, padding=padding, layout=case.layout, implementation=implementation)


def _apply_baseline(case: PoolCase, x: Array) -> Array:
    *_, window, stride, padding = case.size
    pads = case.arrange_by_layout((0, 0), (padding, padding), (0, 0))
    window_args = case.arrange_by_layout(1, window, 1), case.arrange_by_layout(1, stride, 1), pads
    if case.kind == "max":
        return lax.reduce_window(x, -jnp.inf, lax.max, *window_args)
    return lax.reduce_window(x, 0.0, lax.add, *window_args) / window**2


def _make_torch_candidates(case: PoolCase, dy: Array, x: Array) -> timing.Candidates:
    import torch
    import torch.nn.functional as F

    from benchmarks.harness.torch_formats import MEMORY_FORMATS, copy_to_tensor

    *_, window, stride, padding = case.size
    pool = F.max_pool2d if case.kind == "max" else F.avg_pool2d
    pools = {"windowed": lambda x: pool(x, window, stride, padding)}
    if window == case.size.image_size:  # PyTorch has separate operators for global pooling
        adaptive_pool = F.adaptive_max_pool2d if case.kind == "max" else F.adaptive_avg_pool2d
        pools["adaptive"] = lambda x: adaptive_pool(x, 1)

    def run_forward_backward(pool: Any, dy: Any, x: Any) -> Any:
        y = pool(x.requires_grad_())
        return y.detach(), torch.autograd.grad(y, x, dy)

    arrays = [np.moveaxis(np.asarray(array), case.channel_axis, 1) for array in (dy, x)]
    return {
        f"PyTorch: {memory_format}, {variant}": functools.partial(
            run_forward_backward, function, *(copy_to_tensor(array, memory_format) for array in arrays)
        )
        for memory_format in MEMORY_FORMATS
        for variant, function in pools.items()
    }


def measure_case(name: str, options: argparse.Namespace) -> timing.Row:
    case = CASES[name]
    functions = {
        "jaxlayers": functools.partial(_apply_jaxlayers, case, "auto"),
        "jaxlayers XLA": functools.partial(_apply_jaxlayers, case, "xla"),
    }
    if not options.no_plain:
        functions["plain JAX"] = functools.partial(_apply_baseline, case)
    x = timing.sample_normal(*case.arrange_by_layout(*case.size[:3]))
    dy = timing.sample_normal(*jax.eval_shape(functools.partial(_apply_baseline, case), x).shape)
    candidates = {
        candidate: timing.compile_call(timing.make_forward_backward(function), dy, x)
        for candidate, function in functions.items()
    }
    if not options.no_torch:
        candidates |= _make_torch_candidates(case, dy, x)

    def check_results(results: timing.Row) -> None:
        actual = results.pop("jaxlayers")
        channels_first = [np.moveaxis(np.asarray(array), case.channel_axis, 1) for array in jax.tree.leaves(actual)]
        for candidate, expected in results.items():
            timing.assert_close(
                f"{name} against {candidate}", channels_first if "PyTorch" in candidate else actual, expected
            )

    times = timing.select_fastest_variants(timing.run_checked_benchmark(candidates, check_results, _ROUND_SECONDS))
    speedups = {
        f"x {candidate}": ms / times["jaxlayers"] for candidate, ms in times.items() if candidate != "jaxlayers"
    }
    return {"Case": name, **times, **speedups}


def main() -> None:
    parser = cli.create_parser(__doc__, CASES)
    parser.add_argument("--no-torch", action="store_true", help="skip PyTorch")
    parser.add_argument("--no-plain", action="store_true", help="skip plain JAX")
    options = cli.parse_and_configure_malloc(parser)
    rows = [measure_case(name, options) for name in cli.track_progress(options.only)]
    cli.print_table("Pools, forward and backward, ms", rows, ["x PyTorch", "x plain JAX", "x jaxlayers XLA"])


if __name__ == "__main__":
    main()
