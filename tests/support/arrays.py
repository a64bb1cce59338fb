"""Creates and compares test arrays, and compiles and inspects test programs."""

import jax
import jax.numpy as jnp
import numpy as np


def draw_normal(seed, shape, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape).astype(dtype))


def draw_normals(*shapes, dtype=jnp.float32):
    return [draw_normal(seed, shape, dtype) for seed, shape in enumerate(shapes)]


def assert_close(actual, expected, tolerance=2e-5):
    """Compares relative to each array's largest finite value, allowing one rounding in the dtype of `actual`."""
    for actual_leaf, expected_leaf in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert actual_leaf.shape == np.shape(expected_leaf)
        epsilon = float(jnp.finfo(actual_leaf.dtype).eps)
        actual_leaf, expected_leaf = np.asarray(actual_leaf, np.float64), np.asarray(expected_leaf, np.float64)
        scale = np.abs(expected_leaf[np.isfinite(expected_leaf)]).max(initial=0)
        np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=epsilon, atol=tolerance * scale)


def jit_unoptimized(function):
    """Jits `function` with low optimisation, because compile time dominates for a program that runs once."""
    options = {"cpu": {"xla_backend_optimization_level": 0}, "gpu": {"xla_gpu_autotune_level": 0}}
    return jax.jit(function, compiler_options=options.get(jax.default_backend()))


def make_value_and_grads(function):
    """Returns a function that computes the value of `function` and its VJP for a fixed, non-uniform cotangent."""

    def compute_value_and_grads(*args):
        y, backward = jax.vjp(function, *args)
        # Multiples of 0.25 are exact in every dtype.
        dy = jax.tree.map(lambda a: np.round(4 * np.sin(np.arange(a.size) ** 1.1)).reshape(a.shape) / 4, y)
        return y, backward(jax.tree.map(lambda grad, a: jnp.asarray(grad.astype(a.dtype)), dy, y))

    return compute_value_and_grads


def assert_same_layer(layer, oracle, *args, tolerance=2e-5):
    """Compares values and gradients, and returns those of `layer`. `oracle` gets half precision cast to float32."""
    widened_args = [a.astype(jnp.float32) if a.dtype.itemsize < 4 else a for a in args]
    actual = jit_unoptimized(make_value_and_grads(layer))(*args)
    assert_close(actual, jit_unoptimized(make_value_and_grads(oracle))(*widened_args), tolerance)
    return actual


def lower_to_text(function, *args):
    """Returns the StableHLO text with debug info, in which each pass's scope names its implementation."""
    return jax.jit(function).lower(*args).as_text(debug_info=True)


def measure_temp_bytes(function, *shapes):
    args = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return jit_unoptimized(function).lower(*args).compile().memory_analysis().temp_size_in_bytes
