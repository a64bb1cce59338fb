"""Compares `conv_transpose` with stored PyTorch results, with Flax, and with the input gradient of lax's conv."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support.arrays import assert_close, assert_same_layer, draw_normals, jit_unoptimized
from support.golden import parametrize_golden_cases, run_forward_and_backward
from support.implementations import find_conv_passes
from support.properties import choose_option, draw_padding, draw_strides, few_examples, seeds

import jaxlayers as jl


@parametrize_golden_cases("torch_conv_transpose")
def test_matches_pytorch(settings, arrays):
    layer = partial(jl.conv_transpose, **settings, layout="channels_first")
    run_passes = jit_unoptimized(partial(run_forward_and_backward, layer))
    actual = run_passes(arrays["dy"], arrays["x"], arrays["w"], arrays["b"])
    assert_close(actual, (arrays["y"], arrays["dx"], arrays["dw"], arrays["db"]))


@pytest.mark.parametrize(
    ("flax_settings", "settings"),
    [
        ({"padding": "SAME"}, {"padding": "SAME"}),
        ({"padding": "VALID"}, {"output_padding": (0, 1)}),  # Flax pads the last window to a full stride
        ({"padding": [(1, 2), (0, 1)], "kernel_dilation": (2, 1)}, {"padding": [(3, 2), (1, 0)], "dilation": (2, 1)}),
    ],
)
def test_matches_flax(flax_settings, settings):
    model = nn.ConvTranspose(4, (3, 2), (2, 3), transpose_kernel=True, **flax_settings)
    x, w, b = draw_normals((2, 5, 4, 3), (3, 2, 4, 3), (4,))
    expected = jit_unoptimized(model.apply)({"params": {"kernel": w, "bias": b}}, x)
    assert_close(jit_unoptimized(partial(jl.conv_transpose, stride=(2, 3), **settings))(x, w, b), expected)


@few_examples
@given(seeds)
def test_equals_input_gradient_of_conv(seed):
    rng = np.random.default_rng(seed)
    rank, groups, group_in, group_out = rng.integers(1, 4, 4).tolist()
    image, kernel = rng.integers(4, 10, rank).tolist(), rng.integers(1, 5, rank).tolist()
    stride, dilation = draw_strides(rng, rank, 0.8), draw_strides(rng, rank, 0.3)
    padding, output_padding = choose_option(rng, "SAME", *[draw_padding(rng, kernel)] * 3), 0
    if padding == "SAME":
        image = np.multiply(image, stride).tolist()
    else:
        last_start = image + np.sum(padding, 1) - (np.subtract(kernel, 1) * dilation + 1)
        assume(last_start.min() >= 0)
        output_padding = last_start % stride
    conv = partial(lax.conv_general_dilated, window_strides=stride, padding=padding, rhs_dilation=dilation)
    conv = partial(conv, feature_group_count=groups, precision="highest")
    y_type, w_shape = jax.ShapeDtypeStruct((2, groups * group_out, *image), jnp.float32), (groups * group_in, group_out)
    x_type = jax.eval_shape(conv, y_type, jax.ShapeDtypeStruct((*w_shape, *kernel), jnp.float32))

    def apply_oracle(x, w, b):
        return jax.linear_transpose(lambda y: conv(y, w), y_type)(x)[0] + b.reshape(-1, *[1] * rank)

    layer = choose_option(rng, jl.conv_transpose, jl.reference.conv_transpose)
    layer = partial(
        layer, stride=stride, padding=padding, output_padding=output_padding, dilation=dilation, groups=groups
    )
    layer = partial(layer, implementation=choose_option(rng, "auto", "cpu", "xla", "direct", "im2col"))

    def apply_channels_last(x, w, b):
        return jnp.moveaxis(layer(jnp.moveaxis(x, 1, -1), jnp.moveaxis(w, (0, 1), (-1, -2)), b), -1, 1)

    candidate = choose_option(rng, apply_channels_last, partial(layer, layout="channels_first"))
    dtype = choose_option(rng, jnp.float32, jnp.float32, jnp.bfloat16)
    arrays = draw_normals(x_type.shape, (*w_shape, *kernel), y_type.shape[1:2], dtype=dtype)
    actual = assert_same_layer(candidate, apply_oracle, *arrays)
    assert {leaf.dtype for leaf in jax.tree.leaves(actual)} == {jnp.dtype(dtype)}


def test_only_reference_supports_forward_mode():
    def compute_jvp(layer, x, w):
        return jax.jvp(partial(layer, stride=2), (x, w), (x, w))

    arrays = draw_normals((1, 3, 2), (3, 4, 2))
    y, tangent = jit_unoptimized(partial(compute_jvp, jl.reference.conv_transpose))(*arrays)
    assert_close(tangent, 2 * np.asarray(y))
    with pytest.raises(TypeError, match="custom_vjp"):
        jit_unoptimized(partial(compute_jvp, jl.conv_transpose))(*arrays)


def test_named_implementation_runs_all_three_passes():
    layer = partial(jl.conv_transpose, stride=2, implementation="im2col")
    passes = find_conv_passes(partial(run_forward_and_backward, layer), (1, 7, 4), (1, 3, 2), (3, 4, 2))
    assert passes == dict.fromkeys(["transposed_forward", "transposed_input_grad", "weight_grad"], "im2col")


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the mesh needs CPU devices")
def test_explicit_mesh_matches_one_device():
    gradients = jit_unoptimized(jax.grad(lambda *arrays: (jl.conv_transpose(*arrays, stride=2) ** 2).sum(), (0, 1, 2)))
    x, w, b = draw_normals((4, 3, 2), (3, 4, 2), (4,))
    expected = gradients(x, w, b)
    with jax.set_mesh(jax.make_mesh((2,), ("batch",), (AxisType.Explicit,), devices=jax.devices()[:2])):
        actual = gradients(*jax.device_put((x, w, b), (P("batch"), P(), P())))
    assert_close(actual, expected)
    assert actual[0].sharding.spec[0] == "batch"
