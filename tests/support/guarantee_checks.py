"""One check for each numerical guarantee of implementation="auto"."""

import functools
import math

import numpy as np
from jax import lax

from support import direct_conv
from support.guarantee_data import FLOAT32_MAX, FLOAT32_MIN_NORMAL, MAX_SMALL_INTEGER, draw_float32_normal
from support.guarantee_layers import Inputs, Results, run_layer

TOLERANCE = 2e-5
FLOAT64_TOLERANCE = 1e-13
LAX_ERROR_FACTOR = 4
OVERFLOW_MARGIN = 1e-3  # within this relative distance of FLOAT32_MAX, rounding decides whether a sum overflows
OPERANDS = Results(y=("x", "w", "b"), dx=("dy", "w"), dw=("x", "dy"))
MAX_EXACT_INTEGER = 2**24
ISOLATED_AXES = {"vmap index": 0, "group": 1, "example": 2}


def _assert_no_mismatch(is_mismatch, message, actual, expected):
    if is_mismatch.any():
        index = tuple(np.argwhere(is_mismatch)[0].tolist())
        values = f"got {actual[index]!r}, expected {expected[index]!r}"
        raise AssertionError(f"{message} in {is_mismatch.sum()} elements; at {index}, {values}")


def _find_differences(first, second):
    """Returns where the bits differ, ignoring the sign of zero and NaN payloads, as direct convolution may."""
    return (first != second) & ~(np.isnan(first) & np.isnan(second))


def _find_non_finite_channels(array):
    reduced_axes = tuple(range(2, array.ndim - 1))
    return ~np.isfinite(array).all(reduced_axes, keepdims=True)


def _find_non_finite_factors(layer, inputs):
    """Returns masks of the results that have a non-finite factor, whether it multiplies an input or padding.

    Direct convolution may skip the products of that factor with padding or with zeros inserted by lhs_dilation.
    """
    dw_mask = _find_non_finite_channels(inputs.dy)
    if layer.is_transposed:  # equivalent to the input gradient of a conv whose dy is this x
        dw_mask = dw_mask | _find_non_finite_channels(inputs.x).swapaxes(2, -1)
    return Results(_find_non_finite_channels(inputs.w), _find_non_finite_channels(inputs.w.swapaxes(2, -1)), dw_mask)


def check_values(layer, inputs, actual):
    """Checks the results in `actual` against direct convolution in float64."""
    expected = direct_conv.compute_in_float64(layer, inputs)
    abs_sums = direct_conv.compute_in_float64(layer, [np.abs(array) for array in inputs])
    non_finite_factors = _find_non_finite_factors(layer, inputs)
    run_lax = functools.cache(lambda: run_layer(layer, inputs, lax))
    for index, name in enumerate(Results._fields):
        arrays = actual[index], expected[index]
        _check_zeros_and_non_finites(name, *arrays, abs_sums[index], non_finite_factors[index])
        _check_signs_and_integers(name, *arrays, abs_sums[index], [getattr(inputs, key) for key in OPERANDS[index]])
        _check_error(layer, name, *arrays, run_lax)


def _check_signs_and_integers(name, actual, expected, abs_sums, operands):
    if all((array >= 0).all() for array in operands):
        _assert_no_mismatch(actual < 0, f"{name} is negative for non-negative operands", actual, expected)
    if all(np.abs(array).max() <= MAX_SMALL_INTEGER and (array == np.rint(array)).all() for array in operands):
        is_inexact = (actual != expected) & (abs_sums <= MAX_EXACT_INTEGER)
        _assert_no_mismatch(is_inexact, f"{name} is inexact for integer operands", actual, expected)


def _check_zeros_and_non_finites(name, actual, expected, abs_sums, has_non_finite_factor):
    """Checks exact zeros and finiteness. Where `abs_sums`, the sums of |term|, overflow, the result may too."""
    is_finite = np.isfinite(actual)
    may_be_finite = np.abs(expected) < FLOAT32_MAX * (1 + OVERFLOW_MARGIN)
    must_be_finite = (abs_sums < FLOAT32_MAX * (1 - OVERFLOW_MARGIN)) & ~has_non_finite_factor
    _assert_no_mismatch(is_finite & ~may_be_finite, f"{name} is unexpectedly finite", actual, expected)
    _assert_no_mismatch(~is_finite & must_be_finite, f"{name} is unexpectedly non-finite", actual, expected)
    _assert_no_mismatch(is_finite & (abs_sums == 0) & (actual != 0), f"{name} is not exactly zero", actual, expected)


def _count_terms(layer, name):
    """Returns an upper bound on the number of products in one element of the result `name`."""
    if name == "dw":
        return layer.batch * math.prod(layer.get_per_axis("output_size"))
    return math.prod(layer.get_per_axis("kernel")) * (layer.in_channels if name == "y" else layer.out_channels)


def _check_error(layer, name, actual, expected, run_lax):
    """Bounds the error of the whole of y or dx, or of each tap of dw, separately for each vmap index."""
    reduced_axes = (1, 2, actual.ndim - 1) if name == "dw" else tuple(range(1, actual.ndim))

    def compute_max_errors(result):
        with np.errstate(invalid="ignore"):
            is_finite = np.isfinite(result) & np.isfinite(expected)
            return np.abs(result - expected).max(reduced_axes, initial=0, where=is_finite)

    errors = compute_max_errors(actual)
    scales = np.abs(expected).max(reduced_axes, initial=0, where=np.abs(expected) <= FLOAT32_MAX)
    # XLA flushes denormals to zero, so each product and each partial sum may lose up to FLOAT32_MIN_NORMAL.
    is_inaccurate = errors > TOLERANCE * scales + 2 * _count_terms(layer, name) * FLOAT32_MIN_NORMAL
    if is_inaccurate.any():
        lax_errors = compute_max_errors(getattr(run_lax(), name))
        is_inaccurate &= errors > LAX_ERROR_FACTOR * lax_errors
        index = np.unravel_index(np.where(is_inaccurate, errors, 0).argmax(), errors.shape)
        assert not is_inaccurate.any(), (
            f"{name} has error {errors[index]:.1e} where lax has {lax_errors[index]:.1e} and the largest value is "
            f"{scales[index]:.1e}, at (vmap index, *tap) = {tuple(map(int, index))}"
        )


def check_masked_fill(layer, input_spec, actual):
    """Checks that the y or dx that the loss reads are those of a zero fill, whose error bound the fill cannot raise."""
    masked_fill = input_spec.masked_fill
    inputs = input_spec._replace(masked_fill=masked_fill._replace(value=0.0)).make_inputs(layer)
    unfilled = run_layer(layer, inputs)
    check_values(layer, inputs, unfilled)
    name = "y" if masked_fill.array == "x" else "dx"
    result, expected = getattr(actual, name), getattr(unfilled, name)
    has_changed = _find_differences(result, expected) & masked_fill.make_result_mask(result.shape)
    _assert_no_mismatch(has_changed, f"{name} depends on pixels that only masked taps read", result, expected)


def check_locality(layer, inputs, actual, probe):
    """Checks that the probed results do not depend on finite x or dy that they read through no non-zero weight."""
    is_nonzero_weight = inputs.w != 0
    probed_y = _make_probe_mask(probe, actual.y.shape, is_nonzero_weight)
    probed_dx = _make_probe_mask(probe, actual.dx.shape, is_nonzero_weight.swapaxes(2, -1))
    rng = np.random.default_rng(probe.region.seed)

    def perturb_unread(array, is_read):
        new_values = draw_float32_normal(rng, array.shape) if probe.new_value is None else probe.new_value
        return np.where(is_read | ~np.isfinite(array), array, new_values)  # NaN propagates through a zero weight

    x = perturb_unread(inputs.x, direct_conv.find_read_inputs(layer, probed_y, is_nonzero_weight))
    dy = perturb_unread(inputs.dy, direct_conv.find_read_outputs(layer, probed_dx, is_nonzero_weight))
    perturbed = run_layer(layer, inputs._replace(x=x, dy=dy))
    _assert_no_mismatch(
        probed_y & _find_differences(perturbed.y, actual.y), "y depends on unread inputs", perturbed.y, actual.y
    )
    _assert_no_mismatch(
        probed_dx & _find_differences(perturbed.dx, actual.dx), "dx depends on unread inputs", perturbed.dx, actual.dx
    )


def _make_probe_mask(probe, shape, is_nonzero_weight):
    mask = probe.region.make_mask(shape)
    if probe.one_channel:  # the channel with the most zero weights, since other channels would read what it skips
        nonzero_counts = is_nonzero_weight.reshape(-1, shape[-1]).sum(0)
        mask &= np.arange(shape[-1]) == nonzero_counts.argmin()
    return mask


def check_isolation(layer, inputs, actual, corruption):
    """Checks that corrupting one example, group or vmap index leaves the results of the others unchanged."""
    axis = ISOLATED_AXES[corruption.axis]
    index = corruption.region.seed % actual.y.shape[axis]
    selection = (*[slice(None)] * axis, slice(index, index + 1))
    arrays = inputs._asdict()
    for name in corruption.arrays:
        arrays[name] = arrays[name].copy()
        corrupted = arrays[name][selection]
        corrupted[corruption.region.make_mask(corrupted.shape)] = corruption.value
    perturbed = run_layer(layer, Inputs(**arrays))
    for name in ["y", "dx"] if corruption.axis == "example" else Results._fields:  # dw sums over the examples
        before, after = getattr(actual, name), getattr(perturbed, name)
        has_changed = _find_differences(after, before)
        has_changed[selection] = False
        _assert_no_mismatch(has_changed, f"{corruption.axis} {index} leaks into {name}", after, before)
