"""Full-size inputs from real models that break fast algorithms. `conv/test_guarantees.py` draws random ones."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import oracles
from support.arrays import assert_close, draw_normals
from support.cpu_configs import override_cpu_config
from support.guarantee_checks import check_values
from support.guarantee_data import draw_float32_normal
from support.guarantee_layers import Axis, Inputs, Layer, run_layer

import jaxlayers as jl

same_padded_conv = partial(jl.conv, padding="SAME")


def compute_gradients(layer, x, w, dy):
    return jax.jit(lambda x, w, dy: jax.vjp(layer, x, w)[1](dy))(x, w, dy)


def find_pixels_with_gradient(layer, x, w, output_pixel):
    """Returns the pixels where dx is non-zero in any example, when dy is non-zero only at `output_pixel`."""
    dy = jnp.zeros_like(x).at[:, *output_pixel].set(1)
    dx, _ = compute_gradients(layer, x, w, dy)
    return {tuple(pixel) for pixel in np.argwhere(np.any(dx, axis=(0, -1))).tolist()}


@pytest.mark.parametrize("no_data", [1e20, -9999])
def test_masked_pixels_add_no_error_to_dw(no_data):
    x, w, dy = draw_normals((16, 28, 28, 32), (5, 5, 32, 32), (16, 28, 28, 32))
    x, dy = x.at[:, :, 18:].set(no_data), dy.at[:, :, 16:].set(0)
    _, expected = compute_gradients(partial(oracles.conv, padding="SAME"), x, w, dy)
    assert_close(compute_gradients(same_padded_conv, x, w, dy)[1], expected)


def test_nan_in_one_ensemble_model_does_not_affect_others():
    def compute_loss(weights, images):
        for w in weights:
            images = jl.max_pool(jnp.tanh(same_padded_conv(images, w)), 2)
        return images.mean()

    images, first, second = draw_normals((32, 28, 28, 1), (4, 5, 5, 1, 6), (4, 5, 5, 6, 16))
    step = jax.jit(jax.vmap(jax.value_and_grad(compute_loss), in_axes=(0, None)))
    baseline, diverged = step([first, second], images), step([first.at[0].set(np.nan), second], images)
    assert np.isnan(diverged[0][0])
    for before, after in zip(jax.tree.leaves(baseline), jax.tree.leaves(diverged), strict=True):
        assert np.isfinite(after[1:]).all()
        np.testing.assert_array_equal(after[1:], before[1:])


def test_causal_conv_has_no_gradient_for_future_inputs():
    x, w = draw_normals((8, 512, 64), (3, 64, 64))
    causal_conv = partial(same_padded_conv, padding=[(2, 0)])
    assert find_pixels_with_gradient(causal_conv, x, w, output_pixel=[301]) == {(299,), (300,), (301,)}


def test_stacked_conv_gradient_covers_exactly_the_receptive_field():
    def apply_convs(x, weights):
        for w in weights:
            x = same_padded_conv(x, w)
        return x

    x, *weights = draw_normals((1, 64, 64, 64), *[(3, 3, 64, 64)] * 4)
    receptive_field = {(row, column) for row in range(28, 37) for column in range(28, 37)}
    assert find_pixels_with_gradient(apply_convs, x, weights, output_pixel=[32, 32]) == receptive_field


def test_masked_pixel_cnn_taps_propagate_no_gradient():
    x, w = draw_normals((16, 16, 16, 64), (3, 3, 64, 64))
    causal_mask = np.array([[1, 1, 1], [1, 0, 0], [0, 0, 0]], np.float32)[:, :, None, None]
    pixels = find_pixels_with_gradient(same_padded_conv, x, w * causal_mask, output_pixel=[8, 8])
    assert pixels == {(7, 7), (7, 8), (7, 9), (8, 7)}


def test_taps_reading_only_zeros_get_zero_update():
    x, w, dy = draw_normals((16, 16, 16, 64), (3, 3, 64, 64), (16, 16, 16, 64))
    _, dw = compute_gradients(same_padded_conv, x.at[:, 1:].set(0), w, dy)
    optimizer = jl.adagrad(0.1)
    updates, _ = optimizer.update(dw, optimizer.init(w))
    assert dw[:2].all()
    assert not dw[2].any()
    assert not updates[2].any()


def test_taps_reading_only_padding_have_zero_gradient():
    x, w, dy = draw_normals((64, 3, 3, 64), (7, 7, 64, 64), (64, 3, 3, 64))
    _, dw = compute_gradients(same_padded_conv, x, w, dy)
    reads_input = np.pad(np.ones((5, 5), bool), 1)
    np.testing.assert_array_equal(np.any(dw, axis=(2, 3)), reads_input)


def compute_winograd_weight_grad(x, dy):
    return jl.conv_weight_grad(x, dy, 3, padding="SAME", implementation="cpu_winograd")[0]


def test_recomputing_one_channel_leaves_others_bitwise_equal():
    """A limited number of elements are recomputed individually, and the rest by a different code path."""

    def scale_below_error_bound(x, channel):
        return x.at[:, 1:, :, channel].multiply(1e-5)  # every pixel that the last row of taps reads

    x, dy = draw_normals((4, 12, 12, 32), (4, 12, 12, 32))
    x = scale_below_error_bound(x, 5)
    before, after = (jax.jit(compute_winograd_weight_grad)(case_x, dy) for case_x in (x, scale_below_error_bound(x, 0)))
    np.testing.assert_array_equal(after[:, :, 1:], before[:, :, 1:])


def test_overflow_in_one_tap_does_not_affect_other_taps():
    x, dy = draw_normals((64, 12, 12, 32), (64, 12, 12, 32))
    x, dy = x.at[:, 4, 4, 0].set(3e18), dy.at[:, 4, 4, 0].set(3e18)
    expected = jl.conv_weight_grad(x, dy, 3, padding="SAME", implementation="cpu")[0]
    with override_cpu_config((8, 64)):  # with 64 threads, each partial sum is finite
        actual = jax.jit(compute_winograd_weight_grad)(x, dy)
    assert np.isinf(expected[1, 1, 0, 0])
    np.testing.assert_allclose(actual[:, :, 0, 0], expected[:, :, 0, 0], rtol=1e-3)


@pytest.mark.parametrize(
    "layer",
    [
        Layer((Axis(image=16, kernel=3, padding=(1, 1)),) * 2, batch=16, in_channels=96, out_channels=96),
        Layer((Axis(image=14, kernel=7, padding=(3, 3)),) * 2, batch=32, in_channels=48, out_channels=48),
    ],
    ids=["3x3", "7x7"],
)
def test_long_sums_stay_accurate(layer):
    rng = np.random.default_rng(0)
    x, w, b, dy = (draw_float32_normal(rng, layer.get_shape(name)) for name in Inputs._fields)
    sparse = np.maximum(x, 0), dy * (np.abs(dy) > 3)
    for case_x, case_dy in [(x + 1000, dy), (x, dy + 1000), (x * 1e30, dy), sparse]:
        inputs = Inputs(case_x, w, np.zeros_like(b), case_dy)
        check_values(layer, inputs, run_layer(layer, inputs))


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_lrn_confines_extreme_value_to_its_windows(value):
    x = jnp.ones((2, 16)).at[0, -1].set(value)
    y, backward = jax.vjp(jl.lrn, x)
    clean_y, clean_backward = jax.vjp(jl.lrn, jnp.ones_like(x))
    np.testing.assert_allclose(y, oracles.lrn(x), rtol=1e-5)
    outside_window = np.r_[:11, 16:32]
    np.testing.assert_array_equal(
        backward(clean_y)[0].ravel()[outside_window], clean_backward(clean_y)[0].ravel()[outside_window]
    )
