"""Tests the errors that an explicitly requested Pallas implementation raises for unsupported inputs."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from kernel_harness import IMPLEMENTATIONS

import jaxlayers as jl

LAYERS = {
    "lrn": lambda implementation, x: jl.lrn(x, implementation=implementation),
    "conv": lambda implementation, x: jl.conv(x, jnp.ones((1, 1, 3, 2), x.dtype), implementation=implementation),
    "conv_weight_grad": lambda implementation, x: jl.conv_weight_grad(x, x, 1, implementation=implementation),
}
parametrize_implementation = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
parametrize_layer = pytest.mark.parametrize("layer", LAYERS)


def assert_unsupported(layer, implementation, x, reason):
    with pytest.raises(ValueError, match=f'{layer}: implementation="{implementation}" {reason}.*These can: .*"xla"'):
        jax.eval_shape(partial(LAYERS[layer], implementation), x)


@parametrize_implementation
@parametrize_layer
def test_rejects_float64(layer, implementation):
    with jax.enable_x64(True):
        assert_unsupported(
            layer, implementation, jnp.ones((1, 2, 2, 3), jnp.float64), "supports only float32.*not float64"
        )


@parametrize_layer
def test_rejects_symbolic_shapes(layer):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2, 2, 3"), jnp.float32)
    assert_unsupported(layer, "pallas_tpu", x, "needs every size to be known")


@parametrize_layer
def test_rejects_mesh_with_auto_axes(layer):
    mesh = jax.sharding.AbstractMesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
    x = jax.ShapeDtypeStruct((2, 2, 2, 3), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P("batch")))
    with pytest.raises(ValueError, match=r'implementation="pallas_tpu" runs on one device.*shard_map.*These can'):
        jax.eval_shape(jax.grad(lambda x: jax.tree.leaves(LAYERS[layer]("pallas_tpu", x))[0].sum()), x)


def test_ampere_supports_only_kernels_without_wgmma(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(compute_capability="8.0")])
    x = jnp.ones((8, 1, 1, 3))
    assert_unsupported("conv", "pallas_gpu", x, r"requires an NVIDIA GPU of compute capability 9.0 \(Hopper\)")
    depthwise = partial(jl.conv_weight_grad, kernel_size=1, groups=3, implementation="pallas_gpu")
    assert jax.eval_shape(depthwise, x, x)[0].shape == (1, 1, 1, 3)


@parametrize_layer
def test_gpu_rejects_arrays_that_overflow_int32_indices(layer):
    assert_unsupported(layer, "pallas_gpu", jax.ShapeDtypeStruct((2**10, 2**10, 2**10, 3), "bfloat16"), "uses 32-bit")


@parametrize_implementation
def test_lrn_rejects_halo_larger_than_block(implementation):
    x = jax.ShapeDtypeStruct((2, 10_000, 200), jnp.float32)
    with pytest.raises(ValueError, match=r"2000.*These can"):
        jax.eval_shape(partial(jl.lrn, size=4001, axis=1, implementation=implementation), x)


@parametrize_implementation
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="requires a platform that the kernels do not support")
def test_unsupported_platform_raises_without_fallback(implementation):
    with pytest.raises(ValueError, match="Only interpret mode is supported on CPU backend"):
        jl.lrn(jnp.ones((2, 3)), implementation=implementation)
