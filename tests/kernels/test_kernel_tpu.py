"""Tests that the TPU weight gradients handle padding, partial blocks and groups without copying x or dy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_harness import run_kernel
from support.arrays import assert_close, draw_normal, jit_unoptimized

import jaxlayers as jl
from benchmarks.gpu.cases import FAMILIES, ConvCase
from benchmarks.kernel_copies import count_copied_bytes
from pallas_kernels.tpu.weight_grad import dense, depthwise, few_channel

CONV_CASES = {name: (family, case) for family in FAMILIES if family != "lrn" for name, case in FAMILIES[family].items()}


@pytest.mark.parametrize("name", CONV_CASES)
def test_only_few_channel_input_is_copied_outside_kernel(name):
    family, case = CONV_CASES[name]
    x_bytes, dy_bytes = count_copied_bytes(case, "bfloat16")
    assert (x_bytes > 0, dy_bytes) == (family == "few_channel", 0)


def test_copied_bytes_include_channel_multiplier_transpose():
    assert count_copied_bytes(ConvCase(5, 8, 16, 2, groups=8, batch_size=3), "float32") == [0, 3 * 4 * 4 * 16 * 4]


def compute_actual_and_expected(x, kernel_size, out_channels, **options):
    """Returns (dw, db) for `x` from the TPU kernel, and the same from direct convolution."""
    w = jax.ShapeDtypeStruct((*kernel_size, x.shape[-1] // options.get("groups", 1), out_channels), x.dtype)
    dy = draw_normal(1, jax.eval_shape(partial(jl.conv, **options), x, w).shape, x.dtype)
    function = partial(jl.conv_weight_grad, kernel_size=kernel_size, precision="highest", **options)
    expected = jit_unoptimized(partial(function, implementation="direct"))(
        x.astype(jnp.float32), dy.astype(jnp.float32)
    )
    return run_kernel("pallas_tpu", partial(function, implementation="pallas_tpu"), x, dy), expected


@pytest.mark.parametrize(
    ("x_shape", "dtype", "options"),
    [
        ((1, 3, 45, 4), "bfloat16", {"stride": (1, 2), "padding": [(1, 0), (3, 2)]}),
        ((1, 2, 21, 4), "float32", {"dilation": (1, 6), "padding": [(-1, 1), (25, 1)]}),
    ],
    ids=["strided", "whole blocks of padding"],
)
def test_supports_blocks_smaller_than_image(x_shape, dtype, options, monkeypatch):
    monkeypatch.setitem(depthwise.BLOCKS, "medium", 8)
    assert_close(*compute_actual_and_expected(draw_normal(0, x_shape, dtype), (2, 3), 4, groups=4, **options))


def test_groups_that_straddle_blocks_stay_isolated():
    x = draw_normal(0, (1, 1, 2, 3 * 100)).at[..., 100:200].set(np.nan)
    actual, expected = compute_actual_and_expected(x, (1, 1), 3 * 130, groups=3)
    assert np.isnan(actual[0]).any((0, 1, 2)).tolist() == [False] * 130 + [True] * 130 + [False] * 130
    assert_close(actual, expected)


@pytest.mark.parametrize(("in_channels", "kernel"), [(3, few_channel), (16, dense)], ids=["few channels", "dense"])
def test_nan_propagates_only_to_taps_that_read_it(in_channels, kernel, monkeypatch):
    """Without masking, the out-of-bounds outputs of a partial block would read the NaN through the other taps."""
    default, second, *_ = kernel.BLOCKS  # the other value tests cover the default
    monkeypatch.setitem(kernel.BLOCKS, default, kernel.BLOCKS[second])
    actual, expected = compute_actual_and_expected(
        draw_normal(0, (1, 4, 4, in_channels)).at[0, -1, -1].set(np.nan), (2, 2), 2
    )
    assert np.isnan(actual[0]).any((2, 3)).tolist() == [[False, False], [False, True]]
    assert_close(actual, expected)


def test_rejects_stride_that_exceeds_vmem():
    x, dy = (jax.ShapeDtypeStruct((1, length, 16), jnp.float32) for length in (90_001, 10))
    with pytest.raises(ValueError, match=r"cannot fit in VMEM .* stride of 10000.*These can"):
        jax.eval_shape(partial(jl.conv_weight_grad, kernel_size=1, stride=10_000, implementation="pallas_tpu"), x, dy)
