"""A layer that `compute_on` offloads to the host of a GPU or TPU program cannot call a generated kernel."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from cpu_harness import parse_kernel_names
from jax.experimental.compute_on import compute_on
from support.cpu_configs import requires_kernels

import jaxlayers as jl

pytestmark = [requires_kernels, pytest.mark.parametrize("platform", ["cuda", "tpu"])]

IMAGE_SHAPE = (4, 32, 32, 16)
# Each layer and its operands' shapes, at which "auto" selects a generated kernel on the CPU back end.
LAYERS = {
    "conv": (jl.conv, [IMAGE_SHAPE, (1, 1, 16, 16)]),
    "lrn": (jl.lrn, [IMAGE_SHAPE]),
    "max_pool": (partial(jl.max_pool, window=2), [IMAGE_SHAPE]),
    "avg_pool": (partial(jl.avg_pool, window=2), [IMAGE_SHAPE]),
    "dense": (jl.dense, [(8192, 64), (64, 64)]),
}


def lower_on_host(layer, shapes, platform):
    """Returns the text of a program for `platform` that computes the value and gradients of `layer` on the host."""
    offloaded = compute_on(layer, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)

    def run_passes(*operands):
        y, backward = jax.vjp(offloaded, *operands)
        return y, backward(y)

    operands = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return jax.jit(run_passes).trace(*operands).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("name", LAYERS)
def test_offloaded_layer_contains_no_generated_kernel(name, platform):
    layer, shapes = LAYERS[name]
    assert parse_kernel_names(jax.jit(layer).lower(*[jax.ShapeDtypeStruct(s, jnp.float32) for s in shapes]).as_text())
    text = lower_on_host(layer, shapes, platform)
    assert '_xla_compute_type = "host"' in text
    assert parse_kernel_names(text) == []


@pytest.mark.parametrize(
    ("name", "implementation"),
    [("conv", "cpu"), ("conv", "cpu_winograd"), ("lrn", "cpu"), ("max_pool", "cpu"), ("avg_pool", "cpu")],
)
def test_named_kernel_rejects_offloading(name, implementation, platform):
    layer, shapes = LAYERS[name]
    with pytest.raises(ValueError, match=rf'"{implementation}".*compute_on.*These can: "auto", .*"xla"'):
        lower_on_host(partial(layer, implementation=implementation), shapes, platform)
