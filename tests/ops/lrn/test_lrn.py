"""`lrn` against its formula, for each convention, dtype and CPU implementation."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from support import oracles
from support.arrays import assert_close, assert_same_layer, draw_normal, jit_unoptimized, make_value_and_grads

import jaxlayers as jl

parametrize_implementation = pytest.mark.parametrize("implementation", ["xla", "cpu"])


@pytest.mark.parametrize(
    ("convention", "settings", "defaults"),
    [
        (None, {}, (5, 1.0, 0.75, 1.0)),
        ("onednn", {"axis": -1}, (5, 1.0, 0.75, 1.0)),
        ("torch", {"axis": -1, "size": 4}, (4, 1e-4, 0.75, 1.0)),
        ("onnx", {"axis": -1, "size": 4}, (4, 1e-4, 0.75, 1.0)),
        ("tensorflow", {}, (11, 1.0, 0.5, 1.0)),
    ],
)
@parametrize_implementation
def test_defaults_follow_convention(convention, settings, defaults, implementation):
    x = draw_normal(0, (3, 17)) / defaults[1] ** 0.5  # large enough for alpha to matter
    oracle = lambda x: oracles.lrn(x, *defaults, convention=convention)  # noqa: E731
    assert_same_layer(partial(jl.lrn, convention=convention, **settings, implementation=implementation), oracle, x)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((7, 3, 2), {"axis": 0, "beta": 0.6}),
        ((2, 9, 3, 4), {"axis": 1, "size": 3, "beta": 1.0, "k": 2.0}),
        ((2, 30), {"size": 61, "beta": 0.5}),
        ((2, 100), {"size": 40, "convention": "torch", "alpha": 3.0, "axis": -1}),
        ((3, 21), {"beta": -1.3}),
        ((3, 21), {"beta": 7.0, "k": 0.01}),
        ((5, 1), {}),
        ((6,), {"beta": 0.0}),
        ((0, 4), {}),
    ],
    ids=str,
)
@parametrize_implementation
def test_lrn_matches_formula(shape, settings, implementation):
    layer = partial(jl.lrn, **settings, implementation=implementation)
    assert_same_layer(layer, partial(oracles.lrn, **settings), draw_normal(0, shape))


@pytest.mark.parametrize(
    ("convention", "expected"), [("torch", [1 / 2, 2 / 6, 3 / 14, 4 / 26]), ("onnx", [1 / 6, 2 / 14, 3 / 26, 4 / 17])]
)
def test_even_window_alignment_follows_convention(convention, expected):
    assert_close(jl.lrn(np.array([1, 2, 3, 4]), 2, 2, 1, 1, axis=0, convention=convention), np.array(expected))


@pytest.mark.parametrize("size", [3, 33])
@parametrize_implementation
def test_large_value_affects_only_its_window(size, implementation):
    x = np.array([1e4] + [1] * 40, np.float32)
    y = jl.lrn(x, size, size, 1, implementation=implementation)
    np.testing.assert_allclose(y, oracles.lrn(x, size, size, 1), rtol=1e-5)


@pytest.mark.parametrize("beta", [0.75, 0.6])
def test_cpu_kernel_matches_xla_on_extreme_values(beta):
    """Each row has one extreme value, whose square may overflow or underflow. Other rows must be unaffected."""
    extremes = [1e10, -1e18, 1e25, -3e38, np.inf, np.nan, 1e-30, 0]
    x = np.array(draw_normal(0, (len(extremes), 11)))
    x[range(len(x)), [0, -1, 5, 0, -1, 0, -1, 5]] = extremes
    cpu_lrn, xla_lrn = (partial(jl.lrn, beta=beta, implementation=name) for name in ("cpu", "xla"))
    (y, (dx,)), (expected_y, (expected_dx,)) = (
        jit_unoptimized(make_value_and_grads(layer))(x) for layer in (cpu_lrn, xla_lrn)
    )
    np.testing.assert_allclose(y, expected_y, rtol=2e-5, atol=1e-37)
    assert_close(dx, expected_dx)


@pytest.mark.parametrize("scale", [1.3e-38, 3.3e38])
def test_cpu_kernel_computes_powers_at_the_ends_of_the_float32_range(scale):
    x = np.array([[0.5, -1, 0]], np.float32) * (1 if scale > 1 else 4)
    y = jl.lrn(x, alpha=0.0, beta=2.0, k=scale**-0.5, implementation="cpu")
    np.testing.assert_allclose(y, x.astype(np.float64) * scale, rtol=2e-5)


@parametrize_implementation
def test_float16_squares_do_not_overflow(implementation):
    layer = partial(jl.lrn, implementation=implementation)
    y, (dx,) = assert_same_layer(layer, oracles.lrn, jnp.full((2, 8), 300, jnp.float16))
    assert y.dtype == dx.dtype == jnp.float16
    assert (y > 0).all()
