"""Reductions that `accelerate` fuses with their elementwise producers, as in a normalisation's gradient."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support.acceleration import assert_same_when_accelerated, draw_numpy_normals, enable_acceleration, requires_cpu
from support.arrays import assert_close, jit_unoptimized, make_value_and_grads, measure_temp_bytes
from support.cpu_configs import override_cpu_config

import jaxlayers as jl

pytestmark = requires_cpu
IMAGE_SHAPE = (5, 37, 39, 41)


def find_kernel_sums(log_lines):
    return [line for line in log_lines if re.match(r'sum x.*: "cpu"', line)]


def compute_covariance(x, dy, mean, axes=(0, 1, 2)):
    """Returns `x + dy` too, so that each operand has a second consumer, as in a gradient."""
    return x + dy, jnp.sum((x - mean) * dy, axes)


@pytest.mark.parametrize(
    ("norm", "lanes", "dtype"),
    [
        (nn.BatchNorm(use_running_average=False), 8, jnp.float32),
        (nn.BatchNorm(use_running_average=False, axis=1, use_fast_variance=False), 16, jnp.float32),
        (nn.BatchNorm(use_running_average=False), 4, jnp.bfloat16),
        (nn.LayerNorm(), 4, jnp.float32),
        (nn.RMSNorm(), 16, jnp.float16),
        (nn.InstanceNorm(), 8, jnp.float32),
    ],
    ids=["batch", "batch, channels first", "batch, bfloat16", "layer", "rms, float16", "instance"],
)
def test_normalization_gradient_is_unchanged(norm, lanes, dtype):
    def apply_norm(params, x):
        return norm.apply({**variables, "params": params}, x, mutable="batch_stats")[0]

    (x,) = draw_numpy_normals(IMAGE_SHAPE, dtype=dtype)
    types = jax.eval_shape(norm.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda leaf: draw_numpy_normals(leaf.shape)[0], types)
    with override_cpu_config((lanes, 3)):
        assert find_kernel_sums(assert_same_when_accelerated(make_value_and_grads(apply_norm), variables["params"], x))


def test_stacked_normalizations_use_less_memory():
    def compute_loss(x, w):
        variables = {"params": {"scale": w[0], "bias": w[1]}, "batch_stats": {"mean": w[2], "var": w[3]}}
        for _ in range(4):
            x = jax.nn.relu(nn.BatchNorm(False).apply(variables, x @ w, mutable="batch_stats")[0])
        return x.sum()

    shapes = (4096, 64), (64, 64)
    before = measure_temp_bytes(jax.grad(compute_loss, 1), *shapes)
    with enable_acceleration():
        assert measure_temp_bytes(jax.grad(compute_loss, 1), *shapes) < 0.9 * before


@pytest.mark.parametrize(("axes", "mean_shape"), [((0, 1, 2), (41,)), ((0, 2, 3), (37, 1, 1))])
def test_non_finite_results_match_lax(axes, mean_shape):
    """Unmasked lanes past the end of a row would add an infinite mean times zero."""
    x, dy, mean = draw_numpy_normals(IMAGE_SHAPE, IMAGE_SHAPE, mean_shape)
    dy = np.abs(dy)
    x[4, 36, 38, 40], x[0, 1, 0, 1], mean[2] = np.nan, np.inf, np.inf
    assert find_kernel_sums(assert_same_when_accelerated(functools.partial(compute_covariance, axes=axes), x, dy, mean))


@pytest.mark.parametrize(("shape", "axis"), [((1 << 18, 16), 0), ((2, 1 << 21), 1)])
def test_long_sum_is_accurate_and_independent_of_thread_count(shape, axis):
    x, mean = np.full(shape, 1.1, np.float32), np.full((1, 16) if axis == 0 else (2, 1), 0.25, np.float32)
    sums = []
    for threads in (1, 5):
        with override_cpu_config((8, threads)), enable_acceleration() as log_lines:
            sums.append(jit_unoptimized(functools.partial(compute_covariance, axes=axis))(x, x, mean)[1])
        assert find_kernel_sums(log_lines)
    np.testing.assert_array_equal(*sums)
    assert_close(sums[0], np.full(sums[0].shape, (1.1 - 0.25) * 1.1 * shape[axis]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, row: jnp.sum(jnp.tanh(x) * row, 1),
        lambda x, row: jnp.sum(jnp.square(x[:, :1] - row), 1),
        lambda x, row: (x + 1, jnp.sum(2 * x, 0)),
        lambda x, row: (x + 1, jnp.sum(x * row)),
        lambda x, row: (x + 1, jnp.sum(x.astype(int) * row.astype(int), 0)),
    ],
    ids=["fused by XLA", "only small operands", "only a scalar broadcast", "all axes", "integers"],
)
def test_unsupported_sums_lower_unchanged_without_logging(function):
    def lower_function():
        return jax.jit(function).lower(*draw_numpy_normals((1024, 512), (512,))).as_text()

    before = lower_function()
    with enable_acceleration() as log_lines:
        assert lower_function() == before
    assert log_lines == []


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_sharded_sum_is_not_rewritten(axis_type):
    mesh = jax.make_mesh((2,), ("batch",), axis_types=(axis_type,))
    x, dy, mean = draw_numpy_normals((4, 64, 64, 32), (4, 64, 64, 32), (32,))
    with jax.set_mesh(mesh):
        x, dy = jax.device_put((x, dy), NamedSharding(mesh, P("batch")))
        assert assert_same_when_accelerated(compute_covariance, x, dy, mean) == []


def test_sum_kernel_runs_under_shard_map_scan_and_vmap():
    def process_shard(x, dy, mean):
        return jax.lax.map(lambda pair: jax.vmap(compute_covariance)(*pair, mean), (x, dy))

    mesh = jax.make_mesh((2,), ("batch",), axis_types=(AxisType.Auto,))
    mapped = jax.shard_map(process_shard, mesh=mesh, in_specs=(P("batch"), P("batch"), P()), out_specs=P("batch"))
    shape = (4, 2, 2, 64, 64, 16)
    assert find_kernel_sums(assert_same_when_accelerated(mapped, *draw_numpy_normals(shape, shape, (2, 16))))


def test_autotune_validates_sum_kernel_against_xla(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLAYERS_CACHE_DIR", str(tmp_path))
    with enable_acceleration():
        (row,) = jl.autotune(compute_covariance, *draw_numpy_normals(IMAGE_SHAPE, IMAGE_SHAPE, (41,))).rows
    assert (list(row.seconds), row.dropped) == (["xla", "cpu"], {})
