"""Random lax calls, with and without `accelerate`. PROPERTY_CASES sets the number of examples per test."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import assume, given
from jax import lax
from support.acceleration import assert_same_when_accelerated, draw_numpy_normals, requires_cpu
from support.arrays import make_value_and_grads
from support.properties import choose_option, draw_padding, draw_strides, few_examples, seeds

pytestmark = requires_cpu

# Below these sizes, `accelerate` leaves a conv or a pool to JAX's own lowering.
MIN_CONV_MULTIPLY_ADDS, MIN_POOL_ELEMENTS = 1 << 17, 1 << 13
VMAP_SIZE = 2


def draw_transformation(rng, function, shapes, *, has_gradient=True):
    """Returns `function` under a random combination of `grad`, `jvp` and `vmap`, and its argument shapes."""

    def compute_jvp(*arrays):
        return jax.jvp(function, arrays, tuple(jnp.flip(array) for array in arrays))

    axes = [choose_option(rng, None, 0, 0, len(shape)) for shape in shapes]
    if axes == [None] * len(shapes):
        axes[0] = 1
    mapped_shapes = [
        s if axis is None else (*s[:axis], VMAP_SIZE, *s[axis:]) for s, axis in zip(shapes, axes, strict=True)
    ]
    if not has_gradient:
        return choose_option(rng, (function, shapes), (jax.vmap(function, axes), mapped_shapes))
    return choose_option(
        rng,
        (make_value_and_grads(function), shapes),
        (compute_jvp, shapes),
        (make_value_and_grads(jax.vmap(function, axes)), mapped_shapes),
        (jax.vmap(make_value_and_grads(function), axes), mapped_shapes),
    )


def draw_dimension_numbers(rng, rank):
    channels_first, channels_last = tuple(range(rank + 2)), (0, rank + 1, *range(1, rank + 1))
    shuffled = [tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)]
    standard = [
        (channels_first, channels_first, channels_first),
        (channels_last, (rank + 1, rank, *range(rank)), channels_last),
    ]
    return lax.ConvDimensionNumbers(*choose_option(rng, *standard, shuffled))


def permute_shape(sizes, spec):
    return tuple(sizes[spec.index(axis)] for axis in range(len(spec)))


@few_examples
@given(seeds)
def test_random_conv_matches_plain_jax(seed):
    rng = np.random.default_rng(seed)
    rank, groups, group_in, group_out = (int(rng.integers(1, limit)) for limit in (4, 4, 12, 12))
    axes, has_batch_groups = draw_dimension_numbers(rng, rank), rng.random() < 0.2
    image, kernel = rng.integers(3, 10, rank).tolist(), rng.integers(1, 5, rank).tolist()
    arguments = {
        "window_strides": draw_strides(rng, rank, 0.4),
        "padding": draw_padding(rng, kernel),
        "lhs_dilation": draw_strides(rng, rank, 0.3),
        "rhs_dilation": draw_strides(rng, rank, 0.3),
        "dimension_numbers": axes,
        "batch_group_count" if has_batch_groups else "feature_group_count": groups,
        "precision": choose_option(rng, None, None, "highest"),
        "preferred_element_type": choose_option(rng, None, np.float32),
    }

    def apply_conv(lhs, rhs):
        return lax.conv_general_dilated(lhs, rhs, **arguments)

    def make_shapes(batch):
        lhs = (batch * groups, group_in) if has_batch_groups else (batch, groups * group_in)
        rhs = (groups * group_out, group_in)
        return permute_shape((*lhs, *image), axes.lhs_spec), permute_shape((*rhs, *kernel), axes.rhs_spec)

    output_size = jax.eval_shape(apply_conv, *draw_numpy_normals(*make_shapes(1))).size
    assume(output_size > 0)
    batch = min(math.ceil(2 * MIN_CONV_MULTIPLY_ADDS / (output_size * group_in * math.prod(kernel))), 2000)
    function, shapes = draw_transformation(rng, apply_conv, make_shapes(batch))
    dtype = choose_option(rng, np.float32, np.float32, np.float32, jnp.bfloat16)
    tolerance = 2e-5 if dtype == np.float32 else 2e-2
    assert assert_same_when_accelerated(function, *draw_numpy_normals(*shapes, dtype=dtype), tolerance=tolerance)


@few_examples
@given(seeds)
def test_random_pool_matches_plain_jax(seed):
    rng = np.random.default_rng(seed)
    leading_rank, rank, trailing_rank = (int(rng.integers(*limits)) for limits in [(3,), (1, 4), (3,)])

    def extend_to_all_axes(values, fill):
        return [*[fill] * leading_rank, *values, *[fill] * trailing_rank]

    identity, reducer = choose_option(rng, (-np.inf, lax.max), (0.0, lax.add))
    pads = rng.integers(choose_option(rng, 0, 0, -1), 4, (rank, 2))
    arguments = {
        "window_dimensions": extend_to_all_axes(rng.integers(1, 5, rank).tolist(), 1),
        "window_strides": extend_to_all_axes(draw_strides(rng, rank, 0.7), 1),
        "padding": choose_option(rng, "SAME", "VALID", extend_to_all_axes(pads.tolist(), (0, 0))),
        "base_dilation": extend_to_all_axes(draw_strides(rng, rank, 0.1), 1),
        "window_dilation": extend_to_all_axes(draw_strides(rng, rank, 0.2), 1),
    }

    def apply_pool(x):
        return lax.reduce_window(x, identity, reducer, **arguments)

    shape = rng.integers(4, 10, leading_rank + rank + trailing_rank).tolist()
    shape[-1 if trailing_rank else 0] *= math.ceil(MIN_POOL_ELEMENTS / math.prod(shape))
    assume(jax.eval_shape(apply_pool, *draw_numpy_normals(shape)).size > 0)
    # lax has no gradient for a dilated or cropped maximum.
    is_dilated = max(arguments["base_dilation"] + arguments["window_dilation"]) > 1
    has_gradient = reducer is lax.add or not (is_dilated or pads.min() < 0)
    function, shapes = draw_transformation(rng, apply_pool, [tuple(shape)], has_gradient=has_gradient)
    (x,) = draw_numpy_normals(*shapes)
    assert assert_same_when_accelerated(function, choose_option(rng, x, x.round()))  # rounding creates ties
