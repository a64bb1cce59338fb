"""Compares the kernels with XLA on edge-case shapes, on the target device if it is attached, or else interpreted."""

import random
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from kernel_harness import IMPLEMENTATIONS, SWEEP_SIZE, is_on_hardware, load_gpu_kernel, override_gpu_blocks, run_kernel
from support.arrays import assert_close, draw_normal, jit_unoptimized

import jaxlayers as jl

parametrize_implementation = pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
# `benchmarks.kernels` selects a family's tests by name, so every test ID contains one of these.
FAMILIES = "lrn", "depthwise", "few_channel", "dense"
# These cases run on the GPU kernels with non-default block sizes.
GPU_BLOCKS = {
    "lrn_halo_and_even_window": "small",
    "lrn_unaligned_rows": "large",
    "depthwise": "large",
    "depthwise_1d_with_a_multiplier": "medium",
    "few_channel_dilated": "small",
    "dense_strided_dilated_and_cropped": "small",
    "dense_groups_at_a_small_batch": "medium",
}


def get_family(case):
    return next(family for family in FAMILIES if family in case)


def parametrize_cases(shared_cases, gpu_cases, tpu_cases=()):
    gpu_params = [(case, "pallas_gpu") for case in (*shared_cases, *gpu_cases)]
    tpu_params = [(case, "pallas_tpu") for case in (*shared_cases, *tpu_cases)]
    return pytest.mark.parametrize(("case", "implementation"), gpu_params + tpu_params)


def run_case(case, implementation, function, *args):
    with override_gpu_blocks(get_family(case), GPU_BLOCKS.get(case)):
        return run_kernel(implementation, partial(function, implementation=implementation), *args)


def make_random_lrn_case(seed):
    choose = random.Random(seed).choice
    shape = (
        choose([1, 2, 7]),
        choose([1, 2, 5, 30, 40, 64, 96, 97, 130, 257, 264]),
        choose([1, 1, 1, 2, 9, 40, 49, 130]),
    )
    options = {
        "size": choose([1, 2, 3, 4, 5, 11, 14, 61]),
        "beta": choose([0.5, 0.75, 1.0, 0.6]),
        "convention": choose(["torch", "onnx", "onednn"]),
    }
    return shape, 1, choose(["float32", "bfloat16"]), options


LRN_CASES = {
    "lrn_aligned_tiles_with_remainder": ((3, 3, 5, 96), -1, "bfloat16", {"size": 5}),
    "lrn_halo_and_even_window": ((50, 97), -1, "float32", {"size": 4, "beta": 0.6, "convention": "torch"}),
    "lrn_channels_first": ((3, 37, 5, 9), 1, "float32", {"size": 3, "beta": 0.5, "convention": "tensorflow"}),
    "lrn_window_wider_than_channels": ((1, 14, 130), 1, "float32", {"size": 31, "beta": 1.0}),
    "lrn_more_channels_than_a_block": ((1, 2100, 2), 1, "float32", {"size": 2, "convention": "onnx"}),
    **{f"lrn_random_{seed}": make_random_lrn_case(seed) for seed in range(SWEEP_SIZE)},
}
GPU_LRN_CASES = {
    "lrn_segments_with_halo": ((9, 264), -1, "float32", {"size": 4, "convention": "onnx"}),
    "lrn_unaligned_rows": ((2, 51, 131), 1, "float32", {"size": 4, "convention": "torch"}),
    "lrn_short_unaligned_rows": ((5, 3, 33), 1, "bfloat16", {"size": 3}),
    "lrn_aligned_rows": ((3, 20, 40), 1, "float16", {"size": 5}),
}


def compute_lrn_and_gradient(x, dy, **options):
    y, backward = jax.vjp(partial(jl.lrn, **options), x)
    return y, backward(dy)[0]


@parametrize_cases(LRN_CASES, GPU_LRN_CASES)
def test_lrn_matches_xla(implementation, case):
    shape, axis, dtype, options = (LRN_CASES | GPU_LRN_CASES)[case]
    x, dy = draw_normal(0, shape, dtype), draw_normal(1, shape, dtype)
    function = partial(compute_lrn_and_gradient, axis=axis, alpha=0.9, k=1.5, **options)
    actual = run_case(case, implementation, function, x, dy)
    assert actual[0].dtype == actual[1].dtype == dtype
    expected = jit_unoptimized(partial(function, implementation="xla"))(x.astype(jnp.float32), dy.astype(jnp.float32))
    assert_close(actual, expected)


def make_random_conv_case(seed):
    choose = random.Random(seed).choice
    groups = choose([1, 1, 1, 2, 33])
    in_channels, out_channels = choose([1, 3, 4, 15, 24, 48, 65, 96, 200]), choose([1, 8, 31, 64, 96, 136, 256])
    if groups > 2:
        in_channels, out_channels = choose([1, 1, 2]), choose([1, 1, 2])
    choices = [1, 2, 3, 5], [1, 1, 2, 3], [1, 1, 2]
    kernel_size, stride, dilation = ((choose(values), choose(values)) for values in choices)
    padding = [(choose([-1, 0, 1, 2]), choose([0, 1])) for _ in kernel_size]
    # The race detector's time is quadratic in the number of copies, and a small batch needs many copies.
    image_shape = [
        (k - 1) * d + choose([2, 3, 6] if groups > 2 else [2, 2, 3]) for k, d in zip(kernel_size, dilation, strict=True)
    ]
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    options["precision"] = choose([None, "highest"])
    x_shape = (choose([1, 3, 9] if groups > 2 else [1, 8, 17, 32, 64]), *image_shape, in_channels * groups)
    family = "depthwise" if groups > 1 and in_channels * out_channels <= 16 else "dense"
    case = x_shape, (*kernel_size, in_channels, out_channels * groups), choose(["float32", "bfloat16"]), options
    return f"{family}_random_{seed}", case


CONV_CASES = {
    "dense_strided_dilated_and_cropped": (
        (3, 7, 6, 20),
        (2, 3, 20, 130),
        "float32",
        {"stride": 2, "padding": [(1, 0), (-1, 2)], "dilation": (2, 1)},
    ),
    "dense_at_full_precision": ((9, 4, 3, 136), (1, 1, 136, 8), "float32", {"precision": "highest"}),
    "few_channel_first_layer": ((5, 9, 19, 3), (7, 7, 3, 10), "bfloat16", {"stride": 2, "padding": 3}),
    "depthwise": ((11, 5, 10, 40), (2, 3, 1, 40), "bfloat16", {"padding": "SAME", "groups": 40}),
    "depthwise_1d_with_a_multiplier": (
        (3, 21, 3),
        (9, 1, 6),
        "float32",
        {"stride": 2, "dilation": 2, "padding": 1, "groups": 3},
    ),
    "dense_groups_channels_first": (
        (2, 36, 3, 3),
        (10, 18, 2, 1),
        "bfloat16",
        {"groups": 2, "layout": "channels_first"},
    ),
    "few_channel_volume": ((2, 4, 3, 3, 3), (2, 2, 2, 3, 5), "bfloat16", {"stride": (2, 1, 1), "padding": [1, 0, 0]}),
    **dict(map(make_random_conv_case, range(SWEEP_SIZE))),
}
GPU_CONV_CASES = {
    "few_channel_dilated": (
        (100, 3, 8, 2),
        (2, 3, 2, 40),
        "float32",
        {"stride": (1, 3), "dilation": 2, "precision": "highest"},
    ),
    "dense_largest_tile_in_two_programs": ((64, 1, 17, 128), (1, 1, 128, 256), "bfloat16", {}),
    "dense_groups_at_a_small_batch": ((8, 3, 3, 96), (2, 1, 48, 256), "float16", {"groups": 2, "padding": "SAME"}),
}
TPU_CONV_CASES = {
    "few_channel_dilated_at_a_large_batch": (
        (130, 4, 11, 2),
        (2, 3, 2, 136),
        "float32",
        {"stride": (1, 3), "dilation": 2, "precision": "highest"},
    ),
    "dense_split_over_two_blocks_of_images": ((70, 3, 4, 96), (2, 1, 96, 40), "bfloat16", {"padding": 1}),
}


def get_tolerance(implementation, dtype, precision):
    """Returns the relative error bound. At the default `precision`, a real TPU rounds float32 operands to bfloat16."""
    if dtype != "float32" or precision == "highest" or implementation == "pallas_gpu":
        return 1e-5 if is_on_hardware(implementation) else 2e-6
    return 2e-2 if is_on_hardware(implementation) else 4e-5


@parametrize_cases(CONV_CASES, GPU_CONV_CASES, TPU_CONV_CASES)
def test_weight_grad_matches_direct_convolution(implementation, case):
    x_shape, w_shape, dtype, options = (CONV_CASES | GPU_CONV_CASES | TPU_CONV_CASES)[case]
    x, w = draw_normal(0, x_shape, dtype), jax.ShapeDtypeStruct(w_shape, dtype)
    # Partial blocks contain the last element. Its NaN must propagate only to the taps that read it.
    x = x.at[(-1,) * x.ndim].set(np.nan)
    dy = draw_normal(1, jax.eval_shape(partial(jl.conv, **options), x, w).shape, dtype)
    kernel_size = w_shape[2:] if options.get("layout") == "channels_first" else w_shape[:-2]
    compute_gradients = partial(jl.conv_weight_grad, kernel_size=kernel_size, **options)
    actual = run_case(case, implementation, compute_gradients, x, dy)
    assert actual[0].dtype == actual[1].dtype == dtype
    # The reference is not "xla", which on GPU may use FFT or Winograd even at the highest precision.
    compute_reference = jit_unoptimized(partial(compute_gradients, implementation="direct", precision="highest"))
    x, dy, precision = x.astype(jnp.float32), dy.astype(jnp.float32), options.get("precision")
    if implementation == "pallas_gpu" and get_family(case) != "depthwise" and precision is None:
        x, dy = (jax.lax.reduce_precision(array, exponent_bits=8, mantissa_bits=10) for array in (x, dy))  # tf32
    assert_close(actual, compute_reference(x, dy), get_tolerance(implementation, dtype, precision))


@pytest.mark.parametrize("implementation", ["pallas_gpu"])
def test_dense_merged_groups_isolate_nan(implementation):
    x, dy = np.ones((8, 1, 1, 32), jnp.bfloat16), np.ones((8, 1, 1, 32), jnp.bfloat16)
    x[3, 0, 0, 9] = np.nan
    dw, db = run_kernel(
        implementation, partial(jl.conv_weight_grad, kernel_size=1, groups=4, implementation=implementation), x, dy
    )
    expected = np.full((1, 1, 8, 32), 8.0)
    expected[0, 0, 1, 8:16] = np.nan
    np.testing.assert_array_equal(dw.astype(np.float32), expected)
    np.testing.assert_array_equal(db, np.full(32, 8))


@pytest.mark.skipif(is_on_hardware("pallas_gpu"), reason="only the interpreter detects races")
def test_dense_early_stage_release_is_detected_as_race(monkeypatch):
    """Checks that the harness detects a missing wgmma wait, which the other tests rely on."""
    original_wait = plgpu.wgmma_wait
    monkeypatch.setattr(plgpu, "wgmma_wait", lambda pending_count: original_wait(pending_count + 1))
    x = jnp.ones((64, 1, 10, 16), jnp.bfloat16)
    with pytest.raises(Exception, match="RACE DETECTED"):
        run_kernel("pallas_gpu", partial(jl.conv_weight_grad, kernel_size=1, implementation="pallas_gpu"), x, x)


def test_cases_cover_all_gpu_block_sizes():
    for family in FAMILIES:
        _, *non_default_blocks = load_gpu_kernel(family).BLOCKS
        assert set(non_default_blocks) == {blocks for case, blocks in GPU_BLOCKS.items() if get_family(case) == family}


@parametrize_implementation
def test_lrn_confines_nan_and_large_value_to_their_windows(implementation):
    x = np.ones((3, 7), np.float32)
    x[0, -1], x[1, 0] = np.nan, 1e4
    y = run_kernel(implementation, partial(jl.lrn, size=3, alpha=3, beta=1, k=1, implementation=implementation), x)
    assert np.argwhere(np.isnan(y)).tolist() == [[0, 5], [0, 6]]
    np.testing.assert_allclose(y[1, 2:], [0.25, 0.25, 0.25, 0.25, 1 / 3], rtol=1e-5)


@parametrize_implementation
def test_lrn_matches_xla_on_extreme_values(implementation):
    """Each row of x contains one extreme value, whose square may overflow or underflow."""
    extremes = [1e10, -1e18, 1e25, -3e38, np.inf, np.nan, 1e-30, 0]
    x, dy = np.array(draw_normal(0, (len(extremes), 8))), draw_normal(1, (len(extremes), 8))
    np.fill_diagonal(x, extremes)
    y, dx = run_kernel(implementation, partial(compute_lrn_and_gradient, implementation=implementation), x, dy)
    expected_y, expected_dx = jit_unoptimized(partial(compute_lrn_and_gradient, implementation="xla"))(x, dy)
    np.testing.assert_allclose(y, expected_y, rtol=2e-5, atol=1e-37)
    assert_close(dx, expected_dx)
