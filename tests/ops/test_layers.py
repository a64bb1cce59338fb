"""Dense, dropout and split, and the dtype handling that all layers share."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import oracles
from support.arrays import assert_close, assert_same_layer, draw_normal, draw_normals

import jaxlayers as jl

KEY = jax.random.key(0)


class LayerVariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_model_with_every_layer_preserves_shapes_and_dtypes(self):
        def apply_model(params, x):
            x = jl.max_pool(jl.lrn(jl.conv(x, **params["conv"], padding="SAME")), 2)
            x = jl.concat(jl.split(x.reshape(len(x), -1), 2, axis=1)[::-1], axis=1)
            return jl.dense(jl.dropout(KEY, x, 0.5), **params["dense"], activation="tanh")

        for dtype in (jnp.float32, jnp.bfloat16, jnp.float16):
            params = {"conv": jl.init_conv(KEY, 3, 4, (3, 3), dtype=dtype)}
            params["dense"], x = jl.init_dense(KEY, 24, 5, dtype=dtype), draw_normal(0, (2, 6, 4, 3), dtype)
            y = self.variant(apply_model)(params, x)
            chex.assert_shape(y, (2, 5))
            chex.assert_type(y, dtype)
            grads = self.variant(jax.grad(lambda params, x: apply_model(params, x).sum()))(params, x)
            chex.assert_trees_all_equal_shapes_and_dtypes(grads, params)
            chex.assert_tree_all_finite(grads)


@pytest.mark.parametrize("activation", oracles.ACTIVATIONS)
def test_dense_matches_formula(activation):
    layer, oracle = (partial(library.dense, activation=activation) for library in (jl, oracles))
    assert_same_layer(layer, oracle, *draw_normals((2, 3, 5), (5, 4), (4,)))
    assert_same_layer(layer, oracle, *draw_normals((5,), (5, 4)))


@pytest.mark.parametrize(("inverted", "kept_value", "inference_value"), [(True, 4 / 3, 1), (False, 1, 0.75)])
def test_dropout_rate_and_scaling(inverted, kept_value, inference_value):
    x = jnp.ones(20_000)
    y, dx = jax.jvp(lambda x: jl.reference.dropout(KEY, x, 0.25, inverted=inverted), (x,), (x,))
    assert np.unique(y).tolist() == pytest.approx([0, kept_value])
    assert np.mean(y == 0) == pytest.approx(0.25, abs=0.01)
    np.testing.assert_array_equal(jax.grad(lambda x: jl.dropout(KEY, x, 0.25, inverted=inverted).sum())(x), dx)
    assert (jl.dropout(None, x, 0.25, training=False, inverted=inverted) == inference_value).all()


def test_dropout_at_rates_zero_and_one():
    x = jnp.array([np.inf, 2.0])
    assert jl.dropout(KEY, x, 1).tolist() == jax.grad(lambda x: jl.dropout(KEY, x, 1).sum())(x).tolist() == [0, 0]
    assert jl.dropout(jax.random.PRNGKey(0), x, 0).tolist() == x.tolist()


def test_unused_split_output_has_zero_gradient():
    assert jax.grad(lambda x: jl.split(x, [1, 0, 2], axis=0)[2].sum())(jnp.ones(3)).tolist() == [0, 1, 1]


def test_mixed_dtypes_promote_and_gradients_keep_input_dtypes():
    x, w = draw_normal(0, (2, 5, 3), jnp.bfloat16), draw_normal(1, (2, 3, 4))
    for name, args in [("conv", (x, w)), ("dense", (x, w[0]))]:
        y, grads = assert_same_layer(getattr(jl, name), getattr(oracles, name), *args)
        assert [a.dtype for a in (y, *grads)] == [jnp.float32, jnp.bfloat16, jnp.float32]


def test_integer_inputs_convert_before_accumulation():
    x, w = np.full((1, 4, 2), 255, np.uint8), np.ones((3, 2, 1), np.float32)
    assert jl.conv(x, w).ravel().tolist() == [1530, 1530]
    assert_close(jl.lrn(x), oracles.lrn(x.astype(np.float32)))
