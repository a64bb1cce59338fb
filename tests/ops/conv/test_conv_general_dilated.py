"""Compares `jaxlayers.conv_general_dilated` with the lax function that it replaces."""

import inspect
import re
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.arrays import (
    assert_close,
    assert_same_layer,
    draw_normal,
    draw_normals,
    lower_to_text,
    make_value_and_grads,
)
from support.implementations import parse_conv_passes

import jaxlayers as jl

CHANNELS_LAST = ("NHWC", "HWIO", "NHWC")
# The shapes, the strides and the padding, then any other settings.
CASES = {
    "defaults": ((2, 3, 7, 6), (4, 3, 3, 2), (1, 2), "SAME_LOWER", {}),
    "any_axes": ((6, 3, 2, 7), (3, 2, 4, 3), [2, 1], [[1, 0], [0, 2]], {"dimension_numbers": ("WCNH", "IWOH", "CHWN")}),
    "transposed": (
        (2, 4, 5, 6),
        (4, 3, 3, 4),
        (1, 1),
        [(2, 1), (0, 3)],
        {"lhs_dilation": (2, 3), "dimension_numbers": CHANNELS_LAST, "feature_group_count": 2},
    ),
    "transposed_strided_and_cropped": (
        (2, 3, 9),
        (2, 3, 3),
        (2,),
        [(-3, 6)],
        {"lhs_dilation": (3,), "rhs_dilation": (2,)},
    ),
    "transposed_volume": ((1, 2, 2, 3, 2), (1, 2, 4, 4, 4), (1, 1, 1), [(3, 3)] * 3, {"lhs_dilation": (4, 4, 4)}),
    "batch_groups": ((4, 2, 5), (6, 2, 2), (1,), "VALID", {"batch_group_count": 2}),
    "no_spatial_axis": ((4, 2), (3, 2), (), "VALID", {}),
    "no_output": ((1, 2, 3), (3, 2, 5), (1,), "VALID", {}),
}


def make_conv_pair(case, **extra_settings):
    *shapes, strides, padding, settings = CASES[case]
    functions = jl.conv_general_dilated, lax.conv_general_dilated
    convs = [partial(f, window_strides=strides, padding=padding, **settings, **extra_settings) for f in functions]
    return *convs, shapes


def test_signature_matches_lax():
    actual, expected = (inspect.signature(library.conv_general_dilated).parameters.values() for library in (jl, lax))
    assert [(p.name, p.default) for p in actual] == [(p.name, p.default) for p in expected]


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_match_lax(case):
    conv, lax_conv, shapes = make_conv_pair(case)
    if case == "no_output":  # lax cannot differentiate this case
        assert conv(*draw_normals(*shapes)).shape == lax_conv(*draw_normals(*shapes)).shape
    else:
        assert_same_layer(conv, lax_conv, *draw_normals(*shapes))


@pytest.mark.parametrize("dtype", [jnp.int32, jnp.complex64])
def test_integer_and_complex_dtypes_fall_back_to_lax(dtype):
    conv, lax_conv, shapes = make_conv_pair("defaults")
    args = [(4 * array).astype(dtype) for array in draw_normals(*shapes)]
    np.testing.assert_array_equal(conv(*args), lax_conv(*args), strict=True)


def test_wider_result_keeps_gradients_in_input_dtypes():
    conv, lax_conv, shapes = make_conv_pair("transposed", preferred_element_type=jnp.float32)
    y, grads = assert_same_layer(conv, lax_conv, *draw_normals(*shapes, dtype=jnp.bfloat16))
    assert [a.dtype for a in (y, *grads)] == [jnp.float32, jnp.bfloat16, jnp.bfloat16]


@pytest.mark.parametrize("shapes", [[(1, 2, 5), (3, 4, 2)], [(1, 2, 5), (3, 2)]])
def test_errors_match_lax(shapes):
    with pytest.raises((ValueError, TypeError)) as expected:
        lax.conv_general_dilated(*draw_normals(*shapes), (1,), "VALID")
    with pytest.raises(expected.type, match=re.escape(str(expected.value).partition("\n")[0])):
        jl.conv_general_dilated(*draw_normals(*shapes), (1,), "VALID")


@pytest.mark.parametrize(("rank", "stride"), [(1, 2), (1, 8), (3, 2), (3, 8)])
def test_transposed_conv_skips_inserted_zeros(rank, stride, monkeypatch):
    monkeypatch.setenv("JAXLAYERS_CPU_KERNELS", "0")  # XLA cannot count the operations of a generated kernel
    settings = [1] * rank, [(stride - 1, stride - 1)] * rank, [stride] * rank
    x, w = draw_normals((2, 32, *[6] * rank), (1, 32, *[stride] * rank))
    text = lower_to_text(make_value_and_grads(lambda x, w: jl.conv_general_dilated(x, w, *settings)), x, w)
    assert len(parse_conv_passes(text)) == 3
    assert not re.search(r"lhs_dilate = \[[^]]*[2-9]", text)
    # The forward matmul multiplies each weight by each input once. Inside a loop, XLA counts only one tap's weights.
    forward = jax.jit(lambda x, w: jl.conv_general_dilated(x, w, *settings)).lower(x, w)
    assert 0 < forward.cost_analysis()["flops"] < 1.5 * 2 * x.size * stride**rank


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_transposed_float16_conv_accumulates_in_result_dtype_on_accelerator(platform):
    """Lowers for the accelerator but runs locally, which works because the program is portable StableHLO."""
    x, w = jnp.full((1, 16, 2), 100, jnp.float16), jnp.full((1, 16, 1), 100, jnp.float16)
    layer = partial(jl.conv_general_dilated, window_strides=(1,), padding=[(0, 0)], lhs_dilation=(2,))
    exported = jax.export.export(
        jax.jit(partial(layer, preferred_element_type=jnp.float32)),
        platforms=[platform],
        disabled_checks=[jax.export.DisabledSafetyCheck.platform()],
    )(x, w)
    assert re.search(r"stablehlo.convolution.*xf16>\) -> tensor<[\dx]+f32>", exported.mlir_module())
    assert exported.call(x, w).ravel().tolist() == [160_000, 0, 160_000]


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_zero_stride_raises_lax_error():
    for library in (lax, jl):
        with pytest.raises(ValueError, match="positive stride"):
            library.conv_general_dilated(*draw_normals((1, 2, 5), (3, 2, 2)), (0,), "VALID")


@pytest.mark.parametrize(
    "settings",
    [
        {"strides": 2},
        {"padding": "CIRCULAR", "feature_group_count": 2},
        {"input_dilation": 2, "kernel_dilation": 2, "padding": 2},
    ],
    ids=str,
)
def test_flax_conv_hook_matches_default(settings):
    x, default_model = draw_normal(0, (2, 7, 6, 4)), nn.Conv(6, (3, 3), **settings)
    hooked_model = default_model.clone(conv_general_dilated=jl.conv_general_dilated)
    params = default_model.init(jax.random.key(0), x)
    assert parse_conv_passes(lower_to_text(hooked_model.apply, params, x))
    assert_close(*(jax.jit(make_value_and_grads(model.apply))(params, x) for model in (hooked_model, default_model)))
