"""Builds a conv layer's passes in jaxlayers and in plain JAX."""

import functools
from collections.abc import Callable
from typing import Any

from jax import Array, lax

import jaxlayers as jl
from benchmarks.harness import timing
from benchmarks.harness.conv_layers import ConvLayer

# Every pass is a function of dy, x, w and b.
PASS_OUTPUTS = {"forward": ("y",), "weights": ("dw", "db"), "all": ("y", "dx", "dw", "db")}
Pass = Callable[[Array, Array, Array, Array], dict[str, Array]]


def _make_autodiff_pass(conv: Callable[..., Array], pass_name: str) -> Pass:
    def run_pass(dy: Array, x: Array, w: Array, b: Array) -> dict[str, Array]:
        y, (dx, dw, db) = timing.make_forward_backward(conv)(dy, x, w, b)
        results: dict[str, Any] = {"y": y, "dx": dx, "dw": dw, "db": db}
        return {name: results[name] for name in PASS_OUTPUTS[pass_name]}  # JAX eliminates the others as dead code

    return run_pass


def make_baseline_pass(layer: ConvLayer, pass_name: str) -> Pass:
    return _make_autodiff_pass(functools.partial(layer.apply_general_conv, lax.conv_general_dilated), pass_name)


def make_jaxlayers_pass(layer: ConvLayer, pass_name: str) -> Pass:
    def compute_weight_grad(dy: Array, x: Array, w: Array, b: Array) -> dict[str, Array]:
        dw, db = jl.conv_weight_grad(x, dy, layer.kernel_size, **layer.conv_kwargs)
        return {"dw": dw, "db": db}

    if pass_name == "weights" and not layer.transposed:
        return compute_weight_grad
    return _make_autodiff_pass(layer.apply_jaxlayers, pass_name)
