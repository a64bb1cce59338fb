"""Compares the pools with stored PyTorch results, and max_pool's handling of ties, NaN and -inf with lax."""

import json
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import oracles
from support.arrays import assert_close, assert_same_layer, draw_normal, jit_unoptimized, make_value_and_grads
from support.paths import DATA_DIRECTORY

import jaxlayers as jl

with np.load(DATA_DIRECTORY / "pools/torch.npz") as stored:
    TORCH_ARRAYS = dict(stored)
CALLS = [key.removesuffix("/x") for key in TORCH_ARRAYS if key.endswith("/x")]
IMPLEMENTATIONS = ["xla", "cpu"]


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("call", CALLS)
def test_pool_matches_pytorch(call, implementation):
    name, settings = call.split(maxsplit=1)
    layout, channel_axis = [("channels_first", 1), ("channels_last", -1)][CALLS.index(call) % 2]
    pool = partial(getattr(jl, name), **json.loads(settings), layout=layout, implementation=implementation)
    x, dy, *expected = (np.moveaxis(TORCH_ARRAYS[f"{call}/{role}"], 1, channel_axis) for role in ("x", "dy", "y", "dx"))

    def run_passes(x, dy):
        y, backward = jax.vjp(pool, x)
        return y, *backward(dy)

    assert_close(jit_unoptimized(run_passes)(x, dy), expected, tolerance=1e-6)


def test_average_of_only_padding_is_zero():
    x, settings = np.full((1, 2, 1), 3, np.float32), {"padding": 2, "count_include_pad": False}
    for implementation in IMPLEMENTATIONS:
        assert jl.avg_pool(x, 2, **settings, implementation=implementation).ravel().tolist() == [0, 3, 0]


def make_edge_case_image(side, window):
    """Returns an image of tied values in which each channel has a different fraction of NaN and -inf, from 0 to 1."""
    rng, shape = np.random.default_rng(window), (2, side, side, 12)
    x = rng.integers(-2, 1, shape).astype(np.float32)
    x[rng.random(shape) < np.repeat([0, 0.5, 1], 4)] = -np.inf
    x[rng.random(shape) < np.tile([0, 1 / window**2, 0.3, 1], 3)] = np.nan
    return x


@pytest.mark.parametrize(
    ("window", "stride", "padding"),
    [(2, 2, 0), (3, 2, 1), (5, 1, 2), (9, 2, 0), (13, 1, 6), (17, 1, 0)],
)
def test_max_pool_matches_lax_on_ties_nan_and_negative_infinity(window, stride, padding):
    x, settings = make_edge_case_image(17, window), {"window": window, "stride": stride, "padding": padding}
    y, dx = jit_unoptimized(make_value_and_grads(partial(oracles.max_pool, **settings)))(x)
    # On CPU, some releases of XLA drop a NaN from a large window's maximum.
    has_nan = jit_unoptimized(partial(oracles.max_pool, **settings))(np.isnan(x).astype(np.float32))
    expected = np.where(np.asarray(has_nan) > 0, np.nan, y), dx
    channels_first = partial(jl.max_pool, **settings, layout="channels_first", implementation="cpu")
    function = make_value_and_grads(lambda x: channels_first(x.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1))
    actual = jit_unoptimized(function)(x)
    np.testing.assert_equal(*jax.tree.map(np.asarray, (actual, expected)), "channels first")
    for implementation in ["cpu"] if window in (5, 13) else IMPLEMENTATIONS:  # "xla" is slow to compile for these
        function = make_value_and_grads(partial(jl.max_pool, **settings, implementation=implementation))
        actual = jit_unoptimized(function)(x)
        np.testing.assert_equal(*jax.tree.map(np.asarray, (actual, expected)), implementation)


@pytest.mark.parametrize(
    ("shape", "window", "settings"),
    [
        ((2, 7, 6, 3), 2, {}),
        ((2, 9, 8, 3), 3, {"stride": 2}),
        ((2, 3, 7, 5), (3, 2), {"stride": 1, "padding": "SAME", "layout": "channels_first"}),
        ((2, 14, 2), 2, {"stride": 5, "padding": [(1, 0)]}),
        ((1, 5, 4, 6, 2), (2, 3, 2), {"stride": (1, 2, 3), "padding": 1}),
        ((1, 12, 11, 2), 9, {"stride": 2}),
        ((0, 4, 4, 2), 2, {}),
    ],
    ids=str,
)
def test_max_pool_breaks_ties_like_lax(shape, window, settings):
    layer, oracle = (partial(library.max_pool, window=window, **settings) for library in (jl, oracles))
    assert_same_layer(layer, oracle, jnp.round(draw_normal(0, shape)) - 3, tolerance=0)


def test_max_pool_preserves_integer_dtype_and_nan():
    y = jl.max_pool(np.array([-3, -7, -5], np.int8).reshape(1, 3, 1), 2, padding="SAME")
    assert (y.dtype, y.ravel().tolist()) == (np.int8, [-3, -5])
    x = np.array([np.nan, 1, 2, np.nan, -np.inf, -np.inf]).reshape(1, 6, 1)
    np.testing.assert_array_equal(jl.max_pool(x, 2).ravel(), [np.nan, np.nan, -np.inf])


@pytest.mark.parametrize("library", [jl, jl.reference], ids=["layer", "reference"])
@pytest.mark.parametrize("side", [8, 9])
def test_nan_propagates_from_any_position_in_large_window(library, side):
    """Each example but the last has a NaN at a different position, in half of its channels."""
    x, count = np.ones((side**2 + 1, side**2, 32), np.float32), side**2
    x[range(count), range(count), ::2] = np.nan
    y = library.max_pool(x.reshape(-1, side, side, 32), side)
    np.testing.assert_array_equal(y[:, 0, 0], x.max(1))


@pytest.mark.parametrize("window", [2, 70])
def test_negative_padding_crops_input(window):
    layer = partial(jl.max_pool, window=window, stride=3, padding=[(-2, 1)])
    oracle = lambda x: oracles.max_pool(x[:, 2:], window, stride=3, padding=[(0, 1)])  # noqa: E731
    assert_same_layer(layer, oracle, draw_normal(0, (2, 80, 3)))


def test_gpu_lowering_matches_lax():
    def list_lowered_ops(library):
        gradient = jax.value_and_grad(lambda x: (library.max_pool(x, 3, stride=2, padding="SAME") ** 2).sum())
        text = jax.jit(gradient).trace(draw_normal(0, (2, 8, 8, 4))).lower(lowering_platforms=("cuda",)).as_text()
        return set(re.findall(r"stablehlo\.(reduce_window|select_and_scatter|select|maximum)\b", text))

    assert list_lowered_ops(jl) == list_lowered_ops(oracles) != set()
