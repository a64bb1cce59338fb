"""Table-driven comparison of every conv implementation with lax."""

import re
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import oracles
from support.arrays import (
    assert_close,
    draw_normals,
    jit_unoptimized,
    lower_to_text,
    make_value_and_grads,
    measure_temp_bytes,
)
from support.implementations import CONV_IMPLEMENTATIONS, find_conv_passes, list_convs_supporting, parse_conv_passes

import jaxlayers as jl

parametrize_implementation = pytest.mark.parametrize("implementation", CONV_IMPLEMENTATIONS)

PASSES = ["forward", "input_grad", "weight_grad"]
# The shapes of x and w, and the settings.
CASES = {
    "basic": ((3, 11, 7, 5), (3, 2, 5, 17), {"padding": "SAME"}),
    "pointwise": ((2, 5, 3, 8), (1, 1, 8, 3), {}),
    "strided_and_cropped": ((2, 13, 11, 3), (5, 3, 3, 4), {"stride": (2, 3), "padding": [(2, -1), (-2, 3)]}),
    "stride_beyond_kernel": ((2, 23, 1), (2, 1, 1), {"stride": 5, "padding": 3}),
    "dilated_groups": ((2, 9, 10, 6), (2, 3, 2, 9), {"dilation": (3, 2), "groups": 3, "padding": 1}),
    "strided_and_dilated": ((1, 29, 2), (3, 2, 3), {"stride": 4, "dilation": 2, "padding": [(5, 0)]}),
    "depthwise_first": ((2, 7, 6, 5), (14, 1, 3, 3), {"groups": 7, "layout": "channels_first", "padding": 1}),
    "kernel_beyond_image": ((2, 3, 2, 2), (5, 4, 2, 3), {"padding": "SAME"}),
    "volume": ((2, 5, 6, 4, 2), (2, 3, 2, 2, 3), {"stride": (2, 1, 1), "padding": [1, 0, (0, 1)]}),
    "wide_filter": ((2, 9, 8, 8), (5, 5, 8, 24), {"padding": "SAME"}),
    "padding_only_taps_between_used_taps": ((2, 2, 3), (6, 3, 2), {"stride": 3, "padding": [(4, 3)]}),
}
# Large enough to need blocking, with sizes that no block size divides.
LARGE_CASES = {
    "batch": ((7, 100, 101, 19), (2, 2, 19, 17), {"padding": [(1, 0), 0]}),
    "rows_and_groups": ((2, 301, 211, 20), (3, 2, 4, 30), {"stride": (2, 1), "padding": 1, "groups": 5}),
    "columns": ((1, 3, 60_001, 16), (2, 2, 16, 16), {}),
}


@cache
def make_arrays_and_expected(case, dtype):
    x_shape, w_shape, settings = (CASES | LARGE_CASES)[case]
    arrays = draw_normals(x_shape, w_shape, w_shape[0 if "layout" in settings else -1], dtype=dtype)
    return arrays, jit_unoptimized(make_value_and_grads(partial(oracles.conv, **settings)))(*arrays)


def check_case(implementation, case, dtype=jnp.float32, tolerance=2e-5):
    arrays, expected = make_arrays_and_expected(case, dtype)
    layer = partial(jl.conv, **(CASES | LARGE_CASES)[case][2], implementation=implementation)
    program = jit_unoptimized(make_value_and_grads(layer)).lower(*arrays)
    assert parse_conv_passes(program.as_text(debug_info=True)) == dict.fromkeys(PASSES, implementation)
    actual = program.compile()(*arrays)
    assert_close(actual, expected, tolerance)
    assert {leaf.dtype for leaf in jax.tree.leaves(actual)} == {jnp.dtype(dtype)}


@parametrize_implementation
@pytest.mark.parametrize("case", CASES)
def test_named_implementation_runs_every_pass_and_matches_lax(case, implementation):
    check_case(implementation, case)


@pytest.mark.parametrize("implementation", list_convs_supporting("float64"))
def test_float64_is_never_narrowed(implementation):
    with jax.enable_x64(True):
        check_case(implementation, "dilated_groups", jnp.float64, tolerance=1e-12)


@parametrize_implementation
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_accumulates_in_float32(implementation, dtype):
    """A half-precision sum of ones stops growing at 2,048 or sooner."""
    x, dy = jnp.ones((8, 1025, 1), dtype), jnp.ones((8, 1024, 1), dtype)
    dw, db = jit_unoptimized(partial(jl.conv_weight_grad, kernel_size=2, implementation=implementation))(x, dy)
    assert dw.dtype == db.dtype == dtype
    assert [*dw.ravel().tolist(), *db.tolist()] == [8192] * 3


@pytest.mark.parametrize("case", LARGE_CASES)
@pytest.mark.parametrize("implementation", ["direct", "winograd"])
def test_blocked_execution_matches_lax(implementation, case):
    """All XLA decompositions share one blocking loop. These two differ most in how the block shape affects them."""
    check_case(implementation, case)


def make_loss_gradient(layer, argnums=(0, 1)):
    return jax.value_and_grad(lambda *args: (layer(*args) ** 2).sum(), argnums)


@pytest.mark.parametrize("implementation", ["auto", *CONV_IMPLEMENTATIONS])
def test_padding_only_taps_are_ignored(implementation):
    x, w = draw_normals((4, 2, 2, 8), (7, 7, 8, 8))
    reads_input = np.zeros(w.shape, bool)
    reads_input[2:5, 2:5] = True
    layer = partial(jl.conv, padding="SAME", implementation=implementation)
    actual = jit_unoptimized(make_value_and_grads(layer))(x, np.where(reads_input, w, np.nan))
    assert_close(actual, compute_expected_for_padding_taps())
    assert not np.asarray(actual[1][1])[~reads_input].any()


@cache
def compute_expected_for_padding_taps():
    x, w = draw_normals((4, 2, 2, 8), (7, 7, 8, 8))
    return jit_unoptimized(make_value_and_grads(partial(oracles.conv, padding="SAME")))(x, w)


def test_padding_only_taps_are_cropped_before_dispatch():
    layer = make_loss_gradient(partial(jl.conv, padding="SAME", implementation="winograd"))  # supports at most 6 taps
    assert find_conv_passes(layer, (64, 3, 3, 64), (7, 7, 64, 64)) == dict.fromkeys(PASSES, "winograd")


def test_conv_reading_only_padding_returns_bias():
    layer = partial(jl.conv, stride=2, dilation=3, padding=[(1, 4)])
    x, w, b = jnp.ones((2, 2, 1)), jnp.full((3, 1, 1), np.inf), jnp.array([5.0])
    y, backward = jax.vjp(layer, x, w, b)
    assert_close((y, backward(y)), (np.full((2, 1, 1), 5), (0 * x, np.zeros(w.shape), 2 * b)), tolerance=0)


def test_named_depthwise_supports_wide_groups_and_vmap_sizes():
    layer = make_loss_gradient(partial(jl.conv, padding="SAME", implementation="depthwise"))
    assert find_conv_passes(layer, (8, 16, 16, 8), (7, 7, 8, 64)) == dict.fromkeys(PASSES, "depthwise")
    mapped = jax.vmap(lambda x, dy: jl.conv_weight_grad(x, dy, 3, implementation="depthwise"), (0, None))
    assert find_conv_passes(mapped, (20, 2, 6, 8), (2, 4, 8)) == {"weight_grad": "depthwise"}


@pytest.mark.parametrize(
    ("x_shape", "w_shape"), [((32, 14, 14, 256), (3, 3, 256, 256)), ((32, 14, 14, 48), (7, 7, 48, 48))], ids=str
)
def test_auto_never_selects_unguarded_winograd_or_fft(x_shape, w_shape):
    chosen = find_conv_passes(make_loss_gradient(jl.conv), x_shape, w_shape)
    assert set(chosen) == set(PASSES)
    assert not {"winograd", "fft"} & set(chosen.values())


@pytest.mark.parametrize("taps", [65, 4097])
@jax.enable_x64(True)
def test_long_single_channel_filter_uses_xla(taps):
    """Uses float64, which only the XLA decompositions support."""
    layer = make_loss_gradient(lambda x, w: jl.conv(x.astype(float), w.astype(float), padding="SAME"))
    assert find_conv_passes(layer, (4, 48_000, 1), (taps, 1, 1)) == dict.fromkeys(PASSES, "xla")


@pytest.mark.parametrize("implementation", ["auto", "xla", "im2col"])
def test_dot_algorithm_is_treated_as_default_precision(implementation):
    arrays, expected = make_arrays_and_expected("pointwise", jnp.float32)
    layer = partial(jl.conv, implementation=implementation)
    with jax.default_matmul_precision("TF32_TF32_F32"):
        assert_close(jit_unoptimized(make_value_and_grads(layer))(*arrays), expected)
    assert_close(layer(*arrays, precision=jax.lax.DotAlgorithmPreset.TF32_TF32_F32), expected[0])


def test_default_precision_is_read_at_trace_time():
    with jax.default_matmul_precision("highest"):
        traced = jax.jit(partial(jl.conv, implementation="xla")).trace(*draw_normals((2, 5, 3), (2, 3, 4)))
    assert "HIGHEST" in traced.lower().as_text()


@jax.enable_x64(True)
def test_float64_nan_does_not_cross_groups():
    """lax's depthwise conv leaks NaN across groups, and an export cannot use a generated kernel instead."""
    x, w = draw_normals((2, 6, 4), (3, 1, 4), dtype=jnp.float64)
    exported = jax.export.export(jax.jit(make_loss_gradient(partial(jl.conv, groups=4))))(x, w)
    for gradient in exported.call(x.at[..., 0].set(np.nan), w)[1]:
        assert np.isnan(gradient).any((0, 1)).tolist() == [True, False, False, False]


def test_unused_gradient_is_not_computed():
    embedding = make_loss_gradient(partial(jl.conv, stride=16), argnums=1)
    assert set(find_conv_passes(embedding, (8, 64, 64, 3), (16, 16, 3, 32))) == {"forward", "weight_grad"}


def test_xla_on_cpu_emits_only_ungrouped_channels_last_convs():
    layer = make_loss_gradient(partial(jl.conv, layout="channels_first", groups=2, implementation="xla"))
    convs = re.findall(r"stablehlo.convolution.*", lower_to_text(layer, *draw_normals((8, 16, 12, 12), (6, 8, 3, 3))))
    assert len(convs) == 3
    assert all(
        "[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]" in conv and "feature_group_count = 1 " in conv for conv in convs
    )


def test_gpu_lowering_matches_lax():
    def list_conv_attributes(layer):
        x, w = draw_normals((2, 9, 9, 4), (3, 3, 2, 6))
        traced = jax.jit(make_loss_gradient(partial(layer, stride=2, groups=2))).trace(x, w)
        return sorted(re.findall(r"dim_numbers.*", traced.lower(lowering_platforms=("cuda",)).as_text()))

    assert len(list_conv_attributes(jl.conv)) == 3
    assert list_conv_attributes(jl.conv) == list_conv_attributes(oracles.conv)


@pytest.mark.parametrize("implementation", ["auto", "winograd", "fft"])
def test_long_sums_stay_accurate(implementation):
    """Uses XLA's default compiler options, at a size that needs blocking."""
    x, dy = draw_normals((64, 64, 64, 16), (64, 62, 62, 16))
    gradient = partial(jl.conv_weight_grad, x, dy, 3, implementation=implementation)
    x, dy = np.asarray(x, np.float64), np.asarray(dy, np.float64).reshape(-1, 16)
    expected_dw = [[x[:, i : i + 62, j : j + 62].reshape(-1, 16).T @ dy for j in range(3)] for i in range(3)]
    assert_close(gradient(), (np.array(expected_dw), dy.sum(0)))
    np.testing.assert_array_equal(gradient()[0], gradient()[0])


@pytest.mark.parametrize("implementation", ["auto", "im2col"])
@pytest.mark.parametrize("x_shape", [(1280, 32, 32, 16), (1, 1100, 1200, 16)])
def test_temporary_memory_is_bounded(x_shape, implementation):
    w_shape, layer = (5, 5, 16, 16), partial(jl.conv, padding=2, implementation=implementation)
    memory = measure_temp_bytes(lambda x, w, dy: (layer(x, w), jax.vjp(layer, x, w)[1](dy)), x_shape, w_shape, x_shape)
    assert memory <= 2 * 2 * 4 * np.prod(x_shape) + 64e6


def test_vmap_with_shared_filter_avoids_full_im2col():
    mapped = jax.vmap(partial(jl.conv, padding="SAME"), (0, None))
    assert measure_temp_bytes(mapped, (1000, 1, 64, 64, 1), (31, 31, 1, 1)) < 128e6


@parametrize_implementation
def test_huge_kernel_lowers_to_small_program_or_raises(implementation):
    layer = partial(jl.conv, padding="SAME", implementation=implementation)
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(1, 1024, 1024, 1), (1001, 1001, 1, 1)]]
    if implementation in ("cpu_winograd", "winograd", "fft"):
        with pytest.raises(ValueError, match=r'at most \d+ taps.*These can: "auto", .*"xla"'):
            jax.eval_shape(layer, *shapes)
    else:
        assert jax.jit(make_loss_gradient(layer)).lower(*shapes).as_text().count("\n") < 2000


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "settings"),
    [((64, 48_000, 1), (251, 1, 8), {}), ((256, 56, 56, 64), (3, 3, 1, 64), {"groups": 64, "stride": 2})],
    ids=["long filter", "strided depthwise"],
)
@pytest.mark.parametrize("transform", [lambda layer: layer, make_loss_gradient], ids=["forward", "gradients"])
def test_symbolic_batch_export_memory_is_close_to_lax(x_shape, w_shape, settings, transform):
    def measure_export_memory(library):
        (batch,) = jax.export.symbolic_shape("batch")
        shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(batch, *x_shape[1:]), w_shape]]
        exported = jax.export.export(jax.jit(transform(partial(library.conv, padding="SAME", **settings))))(*shapes)
        return measure_temp_bytes(exported.call, x_shape, w_shape)

    assert measure_export_memory(jl) <= 2 * measure_export_memory(oracles) + 64e6


@pytest.mark.parametrize("shapes", [[(0, 5, 3), (2, 3, 4)], [(2, 5, 0), (2, 0, 4)]], ids=["batch", "channels"])
def test_empty_conv_returns_bias_and_zero_operand_gradients(shapes):
    x, w, b = draw_normals(*shapes, (4,))
    y, backward = jax.vjp(jl.conv, x, w, b)
    np.testing.assert_array_equal(y, jnp.broadcast_to(b, (len(x), 4, 4)))
    expected = np.zeros(x.shape), np.zeros(w.shape), np.full(4, 4 * len(x))
    assert_close(backward(jnp.ones_like(y)), expected, tolerance=0)
