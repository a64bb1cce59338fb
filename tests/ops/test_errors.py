"""Each common mistake raises an error that names the function and says what to change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlayers as jl

NAMESPACE = {
    "jax": jax,
    "jnp": jnp,
    "key": jax.random.key(0),
    "ones": lambda *shape: np.ones(shape, np.float32),
    "x": np.ones((2, 9, 8, 3), np.float32),
    "w": np.ones((3, 3, 3, 4), np.float32),
    **{name: getattr(jl, name) for name in jl.__all__},
}

VALUE_ERRORS = {
    "conv(ones(32, 3, 28, 28), ones(5, 5, 3, 16))": 'has 28 channels.*expects 3.*pass layout="channels_first"',
    "conv(x, w, layout='channels_first')": 'pass layout="channels_last"',
    "conv(x, ones(4, 3, 5, 5))": "Transpose or resize w to .height, width, in, out",
    "conv(x[0], w)": r"pass x\[None\]",
    "conv(x, ones(3, 4))": "must be .height, width, in, out",
    "conv(ones(1, 5, 6), ones(2, 2, 3))": "pass groups=3",
    "conv(x, ones(3, 3, 1, 4), groups=3)": "groups=3 must divide the 4 outputs",
    "conv(x, w, ones(3))": r"b must have shape \(4,\)",
    "conv(x, w, dilation=5)": r"window spans \(11, 11\)",
    "conv(x, w, stride=0)": "stride must be at least 1, but got 0",
    "conv(x, w, stride=(1, 2, 2, 1))": "has 4 entries, but x has 2 spatial axes",
    "conv(x, w, padding='same')": 'padding must be one of "VALID", "SAME", but got "same"',
    "conv(x, w, padding=[(1, 1, 1), 1])": "int or a .low, high. pair",
    "conv(x, w, layout='NHWC')": 'layout must be one of "channels_last"',
    "conv(x, w, precision='best')": "precision must be one of",
    "conv(x, w, implementation='img2col')": 'one of .*"im2col".*but got "img2col"',
    "conv(x, ones(7, 7, 3, 4), implementation='winograd')": 'at most 6 taps.*These can: .*"fft"',
    "conv_weight_grad(x, ones(2, 9, 8, 4), 3)": r"output of shape \(2, 7, 6, 4\). Pass the stride, padding",
    "conv_transpose(x, w)": "has 3 channels.*expects 4.*w to .height, width, out, in",
    "conv_transpose(ones(2, 4, 9, 8), ones(4, 2, 3, 3))": (
        'pass layout="channels_first" with w as .in, out, height, width'
    ),
    "conv_transpose(x[0], w)": r"read as .height, width, out, in.*pass x\[None\]",
    "conv_transpose(x, ones(3, 3, 4, 3), groups=2)": "groups=2 must divide the 3 channels",
    "conv_transpose(x, ones(3, 3, 4, 3), ones(3))": r"b must have shape \(4,\)",
    "conv_transpose(x, ones(0, 3, 4, 3))": "empty kernel",
    "conv_transpose(x, ones(3, 3, 4, 3), padding=5)": r"from spatial size \(11, 10\) to \(1, 0\). Use less padding",
    "conv_transpose(x, ones(3, 3, 4, 3), stride=2, output_padding=2)": r"must be less than stride=\(2, 2\)",
    "conv_transpose(x, ones(3, 3, 4, 3), output_padding=-1)": "output_padding must be at least 0",
    "conv_transpose(x, ones(3, 3, 4, 3), stride=2, padding='SAME', output_padding=1)": "give the padding in numbers",
    "conv_transpose(x, ones(7, 7, 4, 3), implementation='winograd')": "at most 6 taps.*These can",
    "lrn(x, 4)": 'even.*"onednn".*"torch".*"onnx"',
    "lrn(x, 4, convention='tensorflow')": "depth_radius",
    "lrn(x, convention='torch', axis=1)": "size is required",
    "lrn(x, 5, convention='onnx')": "axis is required.*axis=1",
    "lrn(x, convention='pytorch')": 'one of .*"torch"',
    "lrn(x, k=0)": "k must be above 0",
    "lrn(x, alpha=-1)": "alpha must be at least 0",
    "lrn(x, beta=float('nan'))": "beta must be finite",
    "lrn(x, axis=4)": "Use -4 to 3",
    "lrn(x, implementation='im2col')": 'one of "auto", "xla", "cpu", "pallas_gpu"',
    "dense(ones(2, 3), ones(4, 3))": "pass w.T",
    "dense(x, ones(216, 4))": "flatten",
    "dense(ones(2, 3), ones(3, 4), ones(1, 4))": r"b must have shape \(4,\)",
    "dense(ones(3), ones(3, 4), activation='Relu')": 'one of .*"relu"',
    "dropout(key, x, 50)": "from 0 to 1, but got 50",
    "dropout(jax.random.split(key), x, 0.5)": "one key",
    "split(x, 2, axis=1)": "length 9, which parts=2 does not divide",
    "split(x, [3, 6, 8], axis=1)": "not the split indices",
    "concat([], axis=0)": "at least one array",
    "concat([x, w], axis=0)": r"parts\[1\] has shape",
    "max_pool(ones(4, 4), 2)": r"pass x\[None\]",
    "max_pool(x, 10)": "smaller window",
    "max_pool(x, (1, 2, 2, 1))": "has 4 entries",
    "init_dense(key, 0, 3)": "in_features must be at least 1",
    "init_conv(key, 3, 4, (3, 3), groups=2)": "groups=2 must divide",
    "adagrad(-0.1)": "learning_rate must be at least 0",
    "adagrad(0.1, max_grad_norm=0)": "pass None",
    "scaled_sgd(0.1, 0)": "batch_size must be at least 1",
}

TYPE_ERRORS = {
    "conv(x.tolist(), w)": "jnp.asarray",
    "conv(x, {'w': w})": r"\*\*params",
    "conv(x * 1j, w)": "x has dtype complex64",
    "conv(x, w, stride=1.5)": "stride must be an int, but got 1.5",
    "jax.jit(conv)(x, w, stride=2)": "stride is a traced value.*static_argnames",
    "conv_transpose(x, w, output_padding=None)": "output_padding must be an int, but got None",
    "accelerate('off')": "enabled must be True or False, but got 'off'",
    "jax.jit(lrn)(x, alpha=0.5)": "alpha is a traced value",
    "dense(ones(3), ones(3, 4), activation=jnp.tanh)": 'activation must be one of .*"tanh"',
    "dropout(None, x, 0.5)": "training=False",
    "dropout(0, x, 0.5)": "jax.random.key",
    "dropout(jnp.ones(3), key, 0.5)": "key, the first argument",
    "jax.jit(dropout)(key, x, 0.5)": "rate is a traced value",
    "jax.jit(dropout, static_argnums=2)(key, x, 0.5, training=True)": "training is a traced value",
    "concat(x, axis=0)": "list or tuple",
    "init_dense(0, 3, 4)": "jax.random.key",
    "init_dense(key, 3, 4, dtype=jnp.int32)": "dtype must be float32",
    "init_dense(key, 3, 4, initializer=jax.nn.initializers.he_normal)": "with its parentheses",
    "init_conv(key, 3, 4, 5)": r"pass \(5, 5\)",
    "adagrad('0.1')": "learning_rate must be a real number",
    "jax.jit(describe)(x)": "outside jax.jit",
    "describe({'name': 'conv'})": "leaf name must be",
    "autotune(lrn(x))": r"Write autotune\(fn, \*args\)",
}


@pytest.mark.parametrize("call", VALUE_ERRORS | TYPE_ERRORS)
def test_error_names_function_and_fix(call):
    error_type, pattern = (ValueError, VALUE_ERRORS[call]) if call in VALUE_ERRORS else (TypeError, TYPE_ERRORS[call])
    function_name = call.removeprefix("jax.jit(").replace(")", "(").replace(",", "(").partition("(")[0]
    with pytest.raises(error_type, match=f"^{function_name}: .*{pattern}"):
        eval(call, NAMESPACE)
