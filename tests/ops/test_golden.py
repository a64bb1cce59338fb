"""Compares the layers with stored outputs of the programs that they were ported from."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.arrays import assert_close, jit_unoptimized
from support.golden import parametrize_golden_cases, run_forward_and_backward

import jaxlayers as jl


@parametrize_golden_cases("deepcl_conv")
def test_conv_matches_deepcl(settings, arrays):
    layer_settings = {"padding": settings["filter_size"] // 2 * settings["pad_zeros"], "layout": "channels_first"}
    run_passes = jit_unoptimized(partial(run_forward_and_backward, partial(jl.conv, **layer_settings)))
    actual = run_passes(arrays["gy"], arrays["x"], arrays["w"], arrays["b"])
    assert_close(actual, [arrays[name] for name in ("y", "dx", "dw", "db")])

    def compute_with_each_algorithm(x, dy):
        names = ["xla", "direct", "im2col", "winograd", "fft"]
        return [
            jl.conv_weight_grad(x, dy, settings["filter_size"], implementation=name, **layer_settings) for name in names
        ]

    for gradients in jit_unoptimized(compute_with_each_algorithm)(arrays["x"], arrays["gy"]):
        assert_close(gradients, (arrays["dw"], arrays["db"]))


@parametrize_golden_cases("lrn")
def test_lrn_matches_each_framework(settings, arrays):
    layer_settings = {name: settings[name] for name in ("size", "alpha", "beta", "k")}
    conventions = {"": "onednn", "_bigdl": "onednn", "_torch": "torch", "_onnx": "onnx"}
    for suffix, convention in conventions.items():
        if f"y{suffix}" in arrays:
            layer = partial(jl.lrn, **layer_settings, axis=settings["layout"].index("C"), convention=convention)
            y, dx = jit_unoptimized(partial(run_forward_and_backward, layer))(arrays["gy"], arrays["x"])
            assert_close(y, arrays[f"y{suffix}"])
            if f"dx{suffix}" in arrays:
                assert_close(dx, arrays[f"dx{suffix}"])


@parametrize_golden_cases("singa_slice")
def test_split_and_concat_match_singa(settings, arrays):
    layer = partial(jl.split, parts=settings["num_slices"], axis=settings["slice_dim"])
    parts, dx = run_forward_and_backward(layer, tuple(arrays["gy"]), arrays["x"])
    np.testing.assert_array_equal(parts, arrays["y"])
    np.testing.assert_array_equal(dx, arrays["dx"])
    np.testing.assert_array_equal(jl.concat(parts, axis=settings["slice_dim"]), arrays["x"])
    for tree, printed in [
        (parts, settings["to_string_forward"]),
        (tuple(arrays["gy"]), settings["to_string_backward"]),
    ]:
        means = [float(mean) for mean in re.findall(r"float32 +(\S+)", jl.describe(tree))]
        assert means == pytest.approx([float(mean) for mean in re.findall(r":(\S+)", printed)], rel=1e-5)


@parametrize_golden_cases("cslm_tanh")
def test_dense_training_matches_cslm(settings, arrays, monkeypatch):
    params, rate = {"w": arrays["w_init"], "b": arrays["b_init"]}, settings["drop_out"]
    optimizer = jl.scaled_sgd(
        settings["lr_coeff"] * settings["lrate"], settings["bsize"], weight_decay=settings["wdecay"]
    )
    optimizer = optimizer if settings["update"] else optax.set_to_zero()
    state = optimizer.init(params)

    def apply_layer(params, x, key=None):
        y = jl.dense(x, **params, activation="tanh")
        return jl.dropout(key, y, rate, training=key is not None, inverted=False)

    for step in range(settings["steps"]):
        x = arrays[f"{step}/x"]
        assert_close(apply_layer(params, x), arrays[f"{step}/y_eval"])
        # Replay the dropout mask that CSLM drew.
        monkeypatch.setattr(
            jax.random, "bernoulli", lambda *_, step=step, **__: jnp.asarray(arrays[f"{step}/keep"], bool)
        )
        with jax.disable_jit(rate > 0):
            training = partial(apply_layer, key=jax.random.key(0))
            y, grads, dx = run_forward_and_backward(training, -arrays[f"{step}/grad_out"], params, x)
        updates, state = optimizer.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        expected = [arrays[f"{step}/{name}"] for name in ("y_train", "grad_in", "w", "b")]
        assert_close([y, -dx, params["w"], params["b"]], expected)


@parametrize_golden_cases("n3l_unilayer")
@jax.enable_x64(True)
def test_dense_training_matches_libn3l(settings, arrays):
    def load_params(w, b):
        return {"w": arrays[w].T, "b": arrays[b][0]} if settings["use_bias"] else {"w": arrays[w].T}

    def apply_layer(params, x):
        return jl.dense(x, **params, activation=["tanh", "sigmoid", "identity", "exp"][settings["func_type"]])

    params = load_params("W_init", "b_init")
    optimizer = jl.adagrad(
        settings["ada_alpha"],
        weight_decay=settings["reg"],
        eps=settings["ada_eps"],
        max_grad_norm=settings["max_norm"] or None,
    )
    state = optimizer.init(params)
    for step in range(settings["steps"] + 1):
        y, grads, dx = run_forward_and_backward(apply_layer, arrays[f"{step}/ly"], params, arrays[f"{step}/x"])
        expected = [arrays[f"{step}/y"], arrays[f"{step}/lx"], load_params(f"{step}/gradW", f"{step}/gradb")]
        assert_close([y, dx, grads], expected, 1e-11)
        if step < settings["steps"]:
            assert_close(optax.tree.norm(grads, squared=True), arrays[f"{step}/sqnorm"], 1e-11)
            updates, state = optimizer.update(grads, state, params)
            params = optax.apply_updates(params, updates)
            expected = [load_params(f"{step}/W", f"{step}/b"), load_params(f"{step}/eg2W", f"{step}/eg2b")]
            assert_close([params, state], expected, 1e-11)
    expected = [load_params("gradW_twice", "gradb_twice"), arrays["lx_twice"]]
    assert_close([optax.tree.add(grads, grads), 2 * dx], expected, 1e-11)
