"""Inputs on which an unguarded Winograd kernel gives wrong results, at sizes where "auto" selects "cpu_winograd"."""

import contextlib
import logging
import re

import jax
import numpy as np
import optax
import pytest
from jax import lax
from support import direct_conv
from support.acceleration import enable_acceleration
from support.cpu_configs import override_cpu_config, requires_kernels
from support.guarantee_checks import check_values
from support.guarantee_data import InputSpec, MaskedFill, round_to_float32
from support.guarantee_layers import Inputs, convert_to_api_layout, jit_passes, make_same_layer, run_layer

import jaxlayers as jl

pytestmark = [requires_kernels, pytest.mark.parametrize("library", [jl, lax], ids=["jl.conv", "accelerated lax"])]

CPU_CONFIG = (8, 2)  # fixed, so that the selected implementation does not depend on the host's lanes and cores


def make_layer(x_shape, kernel_size):
    batch, *image, channel_count = x_shape
    channels = {"in_channels": channel_count, "out_channels": channel_count}
    return make_same_layer(image, kernel_size, batch=batch, **channels, cpu_config=CPU_CONFIG)


def make_inputs(layer, masked_fill=None, **distributions):
    """Draws unit-normal inputs, except for those named in `distributions`."""
    distributions = dict.fromkeys(Inputs._fields, "normal") | distributions
    return InputSpec(0, distributions, masked_fill=masked_fill).make_inputs(layer)


@pytest.fixture
def expect_winograd(library, caplog):
    """Returns a context that accelerates lax if it is `library`, and asserts that every conv gets "cpu_winograd"."""

    @contextlib.contextmanager
    def check_selections():
        jit_passes.cache_clear()  # only a program that is lowered again logs its selections
        caplog.clear()
        with (
            caplog.at_level(logging.DEBUG, "jaxlayers"),
            enable_acceleration() if library is lax else contextlib.nullcontext(),
        ):
            yield
        messages = [record.getMessage() for record in caplog.records if record.name == "jaxlayers"]
        conv_messages = [message for message in messages if re.match(r"(lax's )?conv", message)]
        assert conv_messages
        assert [message for message in conv_messages if ': "cpu_winograd"' not in message] == []

    return check_selections


@pytest.fixture
def check_cases(library, expect_winograd):
    """Returns a function that checks all three passes of a layer on each of several inputs, and returns the results."""

    def run_and_check(layer, cases):
        with expect_winograd():
            results = [run_layer(layer, inputs, library) for inputs in cases]
        for inputs, actual in zip(cases, results, strict=True):
            check_values(layer, inputs, actual)
        return results

    return run_and_check


@pytest.mark.parametrize(
    ("x_shape", "kernel_size", "mask"), [((8, 28, 28, 32), 3, "PixelCNN B"), ((8, 256, 64), 5, "causal")], ids=str
)
def test_fill_under_masked_taps_adds_no_error_to_other_taps(check_cases, x_shape, kernel_size, mask):
    layer = make_layer(x_shape, kernel_size)
    cases = [make_inputs(layer, MaskedFill(mask, "x", fill, unfilled_fraction=0.75)) for fill in (-9999.0, -1e6, -1e9)]
    check_cases(layer, cases)


def test_decaying_signal_has_no_zero_gradient_and_adam_updates_every_tap(check_cases):
    layer = make_layer((8, 256, 32), 31)
    inputs = make_inputs(layer)
    inputs = inputs._replace(x=round_to_float32(inputs.x * np.exp(-np.arange(256) / 2)[:, None]))
    (actual,) = check_cases(layer, [inputs])
    assert np.count_nonzero(actual.dw) == actual.dw.size == 31_744
    optimizer = optax.adam(1e-3)
    updates, _ = jax.jit(lambda dw: optimizer.update(dw, optimizer.init(dw)))(actual.dw)
    has_changed = inputs.w + np.asarray(updates) != inputs.w
    assert has_changed.any(axis=(0, 1, 2, -1)).tolist() == [True] * 31


@pytest.mark.parametrize(
    ("x_shape", "kernel_size", "distributions"),
    [
        ((4, 28, 28, 32), 7, {"x": "large mean", "dy": "first difference"}),
        ((2, 2048, 64), 5, {"x": "smooth", "dy": "alternating"}),
        ((8, 256, 32), 31, {"x": "alternating", "dy": "smooth"}),
    ],
    ids=["7x7 on offset x", "5 taps on smooth x", "31 taps on smooth dy"],
)
def test_cancelling_terms_stay_accurate(check_cases, x_shape, kernel_size, distributions):
    layer = make_layer(x_shape, kernel_size)
    check_cases(layer, [make_inputs(layer, **distributions)])


def test_3d_input_gradient_of_offset_dy_stays_accurate(check_cases):
    layer = make_layer((2, 8, 8, 8, 16), 5)
    inputs = make_inputs(layer, dy="large mean", w="alternating")
    check_cases(layer, [inputs._replace(w=inputs.w - inputs.w.mean(-1, keepdims=True))])  # the offset cancels in dx


def test_non_negative_operands_give_non_negative_results(check_cases):
    layer = make_layer((4, 32, 32, 16), 3)
    (actual,) = check_cases(layer, [make_inputs(layer, x="sparse", w="positive, wide range", dy="sparse")])
    assert min(result.min() for result in actual) >= 0


def test_sparse_wide_range_dw_is_zero_only_where_direct_convolution_is(check_cases):
    layer, distribution = make_layer((4, 32, 32, 16), 3), "sparse, wide range"
    inputs = make_inputs(layer, x=distribution, dy=distribution)
    signs = np.sign(make_inputs(layer).x)
    cases = [inputs, inputs._replace(x=inputs.x * signs)]
    for case, actual in zip(cases, check_cases(layer, cases), strict=True):
        is_zero = direct_conv.compute_in_float64(layer, case).dw == 0
        assert 0.1 < is_zero.mean() < 0.9
        np.testing.assert_array_equal(actual.dw == 0, is_zero)


def test_small_integers_are_exact_after_equal_conv_in_backward_pass(library, expect_winograd):
    def apply_conv(x, w):
        if library is jl:
            return jl.conv(x, w, padding="SAME")
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    @jax.custom_vjp
    def convolve_cotangent(x, w):
        return x

    convolve_cotangent.defvjp(lambda x, w: (x, w), lambda w, dy: (apply_conv(dy, w), None))

    def run_backward_passes_first(x, w, dy):
        convolved_dy, _ = jax.vjp(convolve_cotangent, x, w)[1](dy)
        dx, dw = jax.vjp(apply_conv, x, w)[1](dy)
        return convolved_dy, apply_conv(2 * x, w) / 2, dx, dw

    layer = make_layer((4, 16, 16, 32), 5)
    inputs = make_inputs(layer, x="integer", w="integer", dy="integer")
    x, w, _, dy = convert_to_api_layout(layer, inputs)
    with override_cpu_config(CPU_CONFIG), expect_winograd():
        actual = jax.jit(run_backward_passes_first)(x, w, dy)
    y, dx, dw = direct_conv.compute_in_float64(layer, inputs)
    convolved_dy = direct_conv.compute_forward(layer, inputs.dy, inputs.w)
    expected = convolved_dy[0, 0], y[0, 0], dx[0, 0], np.moveaxis(dw[0, 0], 0, -2)
    for result, expected_result in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(result, expected_result)
