"""Compares random layers with lax and the formulas. PROPERTY_CASES sets the number of examples per conv test."""

from functools import partial

import jax
import jax.numpy as jnp
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax
from support import oracles
from support.arrays import assert_same_layer, draw_normals, make_value_and_grads
from support.cpu_configs import CPU_CONFIGS, override_cpu_config
from support.properties import property_settings

import jaxlayers as jl

GENERAL_IMPLEMENTATIONS = ["auto", "xla", "direct", "im2col"]  # these support every conv
SPECIALIZED_IMPLEMENTATIONS = ["depthwise", "winograd", "fft"]
GENERATED_IMPLEMENTATIONS = ["cpu", "cpu_winograd"]  # these support every conv, except in float64

# For ops with fewer code paths.
half_examples = settings(property_settings, max_examples=(property_settings.max_examples + 1) // 2)
dtypes = st.sampled_from([jnp.float32, jnp.float32, jnp.float64, jnp.bfloat16, jnp.float16])
layouts = st.sampled_from(["channels_last", "channels_first"])
cpu_configs = st.sampled_from(CPU_CONFIGS)
_check_count = 0


def check_layer(layer, oracle, shapes, dtype, cpu_config):
    global _check_count
    if (_check_count := _check_count + 1) % 200 == 0:
        jax.clear_caches()  # stay below the process's limit on memory mappings
    with jax.enable_x64(dtype == jnp.float64), override_cpu_config(cpu_config):
        tolerance = 1e-11 if dtype == jnp.float64 else 2e-5
        actual = assert_same_layer(layer, oracle, *draw_normals(*shapes, dtype=dtype), tolerance=tolerance)
    assert {leaf.dtype for leaf in jax.tree.leaves(actual)} == {jnp.dtype(dtype)}


def implementations(dtype, general, generated):
    return st.sampled_from(general if dtype == jnp.float64 else generated + general)


@st.composite
def windows(draw, max_dilation=3, max_lhs_dilation=1):
    """Draws per-axis tuples of the image size, kernel size, stride, padding, dilation and lhs_dilation."""
    rank, axes = draw(st.integers(1, 3)), []
    for _ in range(rank):
        kernel, stride = draw(st.integers(1, [9, 6, 3][rank - 1])), draw(st.integers(1, 5 - rank))
        dilation, lhs_dilation = draw(st.integers(1, max_dilation)), draw(st.integers(1, max_lhs_dilation))
        padding = draw(st.tuples(*[st.integers(-2, 4)] * 2))
        min_size = max(1, 1 - min(padding), (kernel - 1) * dilation + 1 - sum(padding))
        axes.append((min_size + draw(st.integers(0, 24 // rank**2)), kernel, stride, padding, dilation, lhs_dilation))
    return list(zip(*axes, strict=True))


# The batch size, the group count, and the input and output channels per group.
sizes = st.tuples(st.integers(1, 5), st.sampled_from([1, 1, 2, 3, 8]), *[st.sampled_from([1, 2, 3, 8, 17])] * 2)


@property_settings
@given(windows(), sizes, layouts, dtypes, cpu_configs, st.data())
def test_random_conv_matches_lax(window, sizes, layout, dtype, cpu_config, data):
    implementation = data.draw(
        implementations(dtype, GENERAL_IMPLEMENTATIONS + SPECIALIZED_IMPLEMENTATIONS, GENERATED_IMPLEMENTATIONS)
    )
    (image, kernel, stride, padding, dilation, _), (batch, groups, in_channels, out_channels) = window, sizes
    shapes = [
        (batch, *image, groups * in_channels),
        (*kernel, in_channels, groups * out_channels),
        (groups * out_channels,),
    ]
    if layout == "channels_first":
        shapes[:2] = (batch, groups * in_channels, *image), (groups * out_channels, in_channels, *kernel)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups, "layout": layout}
    layer = partial(jl.conv, **options, implementation=implementation)
    if implementation in SPECIALIZED_IMPLEMENTATIONS:
        try:
            jax.jit(make_value_and_grads(layer)).lower(*draw_normals(*shapes))
        except ValueError as error:
            assume("These can" not in str(error))
            raise
    # Half precision rounds before the bias and after it.
    check_layer(
        layer, partial(oracles.conv, **options), shapes[: 2 + (jnp.dtype(dtype).itemsize > 2)], dtype, cpu_config
    )


@property_settings
@given(windows(max_lhs_dilation=3), sizes, dtypes, cpu_configs, st.data())
def test_random_conv_general_dilated_matches_lax(window, sizes, dtype, cpu_config, data):
    (image, kernel, stride, padding, dilation, lhs_dilation), (batch, groups, in_channels, out_channels) = window, sizes
    dimension_numbers = lax.ConvDimensionNumbers(
        *(tuple(data.draw(st.permutations(range(len(image) + 2)))) for _ in range(3))
    )
    shapes = [
        [shape[axes.index(i)] for i in range(len(shape))]
        for shape, axes in zip(
            [(batch, groups * in_channels, *image), (groups * out_channels, in_channels, *kernel)],
            dimension_numbers[:2],
            strict=True,
        )
    ]
    conv_args = stride, padding, lhs_dilation, dilation, dimension_numbers, groups
    convs = [lambda x, w, library=library: library.conv_general_dilated(x, w, *conv_args) for library in (jl, lax)]
    check_layer(*convs, shapes, dtype, cpu_config)


@half_examples
@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=3),
    st.integers(1, 45),
    st.sampled_from([None, "onednn", "torch", "onnx", "tensorflow"]),
    st.tuples(st.floats(0.125, 3), st.sampled_from([0.5, 0.75, 0.6, 1.25, -0.5]), st.floats(0.5, 3)),
    dtypes,
    cpu_configs,
    st.data(),
)
def test_random_lrn_matches_formula(shape, size, convention, constants, dtype, cpu_config, data):
    size |= convention in (None, "tensorflow")
    options = {"axis": data.draw(st.integers(-len(shape), len(shape) - 1)), "convention": convention}
    layer = partial(jl.lrn, implementation=data.draw(implementations(dtype, ["xla"], ["cpu"])))
    lrns = [lambda x, lrn=lrn: lrn(x, size, *constants, **options) for lrn in (layer, oracles.lrn)]
    check_layer(*lrns, [shape], dtype, cpu_config)


@half_examples
@given(st.sampled_from(["max_pool", "avg_pool"]), layouts, dtypes, cpu_configs, st.data())
def test_random_pool_matches_oracle(name, layout, dtype, cpu_config, data):
    is_max = name == "max_pool"
    image, size, stride, padding, dilation, _ = data.draw(windows(max_dilation=3 if is_max else 1))
    assume(all(pixels + min(low, 0) + min(high, 0) > 0 for pixels, (low, high) in zip(image, padding, strict=True)))
    channels = data.draw(st.sampled_from([3, 1, 16, 21]))
    shape = (2, *image, channels) if layout == "channels_last" else (2, channels, *image)
    options = {"window": size, "stride": stride, "padding": padding, "layout": layout}
    options["ceil_mode"] = data.draw(st.booleans())
    options |= {"dilation": dilation} if is_max else {"count_include_pad": data.draw(st.booleans())}
    layer = partial(getattr(jl, name), **options, implementation=data.draw(implementations(dtype, ["xla"], ["cpu"])))
    check_layer(layer, partial(getattr(oracles, name), **options), [shape], dtype, cpu_config)
