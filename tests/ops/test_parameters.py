"""Parameter initialisers, optimisers and `describe`."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlayers as jl

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("init_params", "shape", "fan_sum"),
    [
        (lambda: jl.init_dense(KEY, 50, 300), (50, 300), 350),
        (lambda: jl.init_conv(KEY, 8, 300, (3, 2), groups=2), (3, 2, 4, 300), 154 * 6),
        (lambda: jl.init_conv(KEY, 8, 300, [5], layout="channels_first"), (300, 8, 5), 308 * 5),
    ],
)
def test_default_init_range_matches_libn3l(init_params, shape, fan_sum):
    params, bound = init_params(), math.sqrt(6 / (fan_sum + 1))
    assert jax.tree.map(jnp.shape, params) == {"w": shape, "b": (300,)}
    for leaf in params.values():
        assert -bound <= leaf.min() < -0.95 * bound
        assert 0.95 * bound < leaf.max() <= bound


def test_initializer_receives_correct_fans_for_channels_first():
    he_normal = jax.nn.initializers.he_normal()
    params = jl.init_conv(KEY, 4, 500, (3, 3), layout="channels_first", initializer=he_normal, bias=False)
    assert list(params) == ["w"]
    assert params["w"].std() == pytest.approx(math.sqrt(2 / 36), rel=0.03)


def test_adagrad_accumulator_does_not_saturate_in_bfloat16():
    optimizer, ones = jl.adagrad(0.1), jnp.ones(2, jnp.bfloat16)
    state, updates = jax.lax.scan(
        lambda state, _: optimizer.update(ones, state)[::-1], optimizer.init(ones), length=1000
    )
    assert updates.dtype == jnp.bfloat16
    assert jax.tree.leaves(state)[0].tolist() == [1000, 1000]


@pytest.mark.parametrize(
    ("optimizers", "paths"),
    [
        ([jl.adagrad(0.1), jl.adagrad(0.1, weight_decay=0.1, max_grad_norm=1)], ["2/sum_of_squares/w"]),
        ([jl.adagrad(optax.constant_schedule(0.1))], ["2/sum_of_squares/w", "3/count"]),
        ([jl.scaled_sgd(0.1, 4), jl.scaled_sgd(0.1, 4, weight_decay=0.1)], []),
        ([jl.scaled_sgd(optax.constant_schedule(0.1), 4)], ["2/count"]),
    ],
)
def test_optimizer_state_tree_is_stable(optimizers, paths):
    states = [optimizer.init({"w": jnp.ones((2, 2))}) for optimizer in optimizers]
    assert len(set(map(jax.tree.structure, states))) == 1
    assert [
        jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in jax.tree.leaves_with_path(states[0])
    ] == paths


@pytest.mark.parametrize("make_optimizer", [jl.adagrad, lambda rate: jl.scaled_sgd(rate, 1)])
def test_schedule_sets_learning_rate_per_step(make_optimizer):
    optimizer, grad = make_optimizer(lambda step: 1.0 - step), jnp.ones(1)
    first, state = optimizer.update(grad, optimizer.init(grad))
    assert (first[0], optimizer.update(grad, state)[0][0]) == pytest.approx((-1, 0))


def test_describe_counts_non_finite_values():
    tree = {"a": [np.array([np.nan, np.inf, 1], np.float16)], "empty": jnp.zeros((0, 2)), "key": KEY}
    *_, non_finite, empty, key, total = jl.describe(tree).splitlines()
    assert non_finite.split() == ["a/0", "(3,)", "float16", "nan", "nan", "2"]
    assert (empty.split()[0], key.split()[0], total) == ("empty", "key", "total size 3, global norm nan")


def test_describe_sums_half_precision_without_overflow():
    assert jl.describe([jnp.full(4, 300, jnp.float16), 800.0]).endswith("total size 5, global norm 1000")


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.complex64])
def test_describe_excludes_integers_booleans_and_keys_from_global_norm(dtype):
    state = optax.ScaleByAdamState(count=jnp.int32(1000), mu=jnp.full(1, 3, dtype), nu=jnp.full(1, 4, dtype))
    table = jl.describe({"adam": state, "epoch": 7, "key": jax.random.PRNGKey(9), "mask": np.ones(2, bool)})
    assert table.splitlines()[2].split() == ["adam/count", "()", "int32", "1000", "1000", "0"]
    assert table.endswith("total size 8, global norm 5")


def test_describe_lists_equinox_model_arrays():
    model = eqx.nn.MLP(in_size=2, out_size=3, width_size=4, depth=1, key=KEY)
    _, _, *rows, total = jl.describe(model).splitlines()
    assert [row.split()[0] for row in rows] == [f"layers/{i}/{name}" for i in (0, 1) for name in ("weight", "bias")]
    assert total.startswith("total size 27,")
    assert float(total.split()[-1]) == pytest.approx(optax.tree.norm(eqx.filter(model, eqx.is_array)))


def test_describe_accepts_float0_gradient():
    grads = jax.grad(lambda tree: 2 * tree["w"], allow_int=True)({"step": 3, "w": 1.0})
    assert jl.describe(grads).endswith("total size 1, global norm 2")


def test_describe_accepts_empty_tree():
    assert jl.describe(jl.scaled_sgd(0.1, 4).init(jnp.ones(2))).endswith("total size 0, global norm 0")


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"activation": jnp.tanh, "name": "conv"}, "holds no array"),
        ({"b": 1.0, "w": jax.ShapeDtypeStruct((2,), "float32")}, "leaf w must be .* got ShapeDtypeStruct"),
    ],
)
def test_describe_rejects_unsupported_leaves(tree, message):
    with pytest.raises(TypeError, match=message):
        jl.describe(tree)
