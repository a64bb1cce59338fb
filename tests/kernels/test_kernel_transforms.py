"""Tests the kernels under JAX's transformations. Each case is one function, run with a kernel and with XLA.

Each test ID contains the name of exactly one kernel family, which `benchmarks.kernels` uses to select it.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from kernel_harness import IMPLEMENTATIONS, run_kernel
from support.arrays import assert_close, draw_normal, jit_unoptimized

import jaxlayers as jl

pytestmark = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)


def assert_matches_xla(implementation, function, *args):
    actual = run_kernel(implementation, partial(function, implementation), *args)
    assert_close(actual, jit_unoptimized(partial(function, "xla"))(*args))


def compute_lrn_loss(implementation, x):
    return jnp.sin(jl.lrn(x, size=3, implementation=implementation)).sum()


def compute_conv_loss(implementation, params, x):
    groups = x.shape[-1] // params["w"].shape[-2]
    return jnp.sin(jl.conv(x, **params, groups=groups, precision="highest", implementation=implementation)).sum()


def make_conv_params(*shape):
    return {"w": draw_normal(1, shape) / 4, "b": draw_normal(2, shape[-1:])}


def test_lrn_gradient_under_nested_vmap(implementation):
    def compute_gradients(implementation, x):
        return jax.vmap(jax.vmap(jax.grad(partial(compute_lrn_loss, implementation)), in_axes=1))(x)

    assert_matches_xla(implementation, compute_gradients, draw_normal(0, (2, 5, 3, 7)))


def test_lrn_second_derivative(implementation):
    assert_matches_xla(
        implementation,
        lambda implementation, x: jax.hessian(partial(compute_lrn_loss, implementation))(x),
        draw_normal(0, (2, 5)),
    )


def test_depthwise_per_example_gradients(implementation):
    def compute_gradients(implementation, params, x):
        return jax.vmap(jax.grad(partial(compute_conv_loss, implementation)), (None, 0))(params, x)

    assert_matches_xla(implementation, compute_gradients, make_conv_params(2, 1, 1, 4), draw_normal(0, (3, 1, 3, 2, 4)))


def test_depthwise_second_derivative(implementation):
    def compute_penalty(implementation, params, x):
        return sum(
            (leaf**2).sum() for leaf in jax.tree.leaves(jax.grad(partial(compute_conv_loss, implementation))(params, x))
        )

    def compute_gradients(implementation, params, x):
        return jax.grad(partial(compute_penalty, implementation), (0, 1))(params, x)

    assert_matches_xla(implementation, compute_gradients, make_conv_params(2, 1, 1, 4), draw_normal(0, (2, 3, 2, 4)))


def compute_lrn_gradient(implementation, _, x):
    return jax.grad(partial(compute_lrn_loss, implementation))(x)


def compute_conv_gradient(implementation, params, x):
    return jax.grad(partial(compute_conv_loss, implementation))(params, x)


# The dense kernel is excluded, because the GPU interpreter does not separate the barriers of different devices.
@pytest.mark.parametrize(
    ("compute_gradient", "out_specs"),
    [(compute_lrn_gradient, P("batch")), (compute_conv_gradient, P())],
    ids=["lrn", "depthwise"],
)
def test_gradient_inside_shard_map(implementation, compute_gradient, out_specs):
    devices = jax.devices()[:2]
    mesh = jax.make_mesh((len(devices),), ("batch",), (AxisType.Auto,), devices=devices)

    def run_sharded(implementation, *args):
        function = partial(compute_gradient, implementation)
        return jax.shard_map(function, mesh=mesh, in_specs=(P(), P("batch")), out_specs=out_specs)(*args)

    assert_matches_xla(implementation, run_sharded, make_conv_params(2, 1, 4), draw_normal(0, (2, 3, 4)))


def test_depthwise_gradient_on_explicit_mesh(implementation):
    devices = jax.devices()[:2]
    mesh = jax.make_mesh((len(devices),), ("batch",), (AxisType.Explicit,), devices=devices)
    x = jax.device_put(draw_normal(0, (2, 3, 4)), jax.NamedSharding(mesh, P("batch")))
    with jax.set_mesh(mesh):
        assert_matches_xla(implementation, compute_conv_gradient, make_conv_params(2, 1, 4), x)


def apply_wide_window_lrn(implementation, _, x):
    return jl.lrn(x, size=13, implementation=implementation)


@pytest.mark.parametrize("function", [apply_wide_window_lrn, compute_conv_gradient], ids=["lrn", "dense"])
def test_supports_x64_and_strict_promotion(implementation, function):
    args = make_conv_params(1, 2, 16, 3), draw_normal(0, (2, 1, 3, 16))
    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_matches_xla(implementation, function, *args)


def test_lrn_supports_empty_batch(implementation):
    assert jl.lrn(jnp.zeros((0, 4, 4, 3)), implementation=implementation).shape == (0, 4, 4, 3)


def test_few_channel_gradient_of_empty_batch_is_zero(implementation):
    dw, db = jl.conv_weight_grad(jnp.zeros((0, 4, 4, 3)), jnp.zeros((0, 3, 3, 5)), 2, implementation=implementation)
    np.testing.assert_array_equal(dw, np.zeros((2, 2, 3, 5)))
    np.testing.assert_array_equal(db, np.zeros(5))
