"""Every layer and CPU implementation under JAX's transformations, against lax or a formula."""

import gc
import re
from functools import cache, partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.test_util import check_grads
from support import oracles
from support.arrays import assert_close, draw_normals, jit_unoptimized, lower_to_text, measure_temp_bytes
from support.implementations import CONV_IMPLEMENTATIONS

import jaxlayers as jl


def apply_conv(implementation, library, x, w, b):
    return library.conv(x, w, b, stride=2, padding=1, groups=2, **make_implementation_kwargs(library, implementation))


def apply_weight_grad(library, x, dy):
    dw, db = library.conv_weight_grad(x, dy, (2, 3, 2) if library is oracles else 2)
    return dw * db.sum()


def make_implementation_kwargs(library, implementation):
    return {} if library is oracles else {"implementation": implementation}


def apply_lrn(implementation, library, x):
    return library.lrn(x, 4, 1.5, axis=1, convention="torch", **make_implementation_kwargs(library, implementation))


def apply_max_pool(implementation, library, x):
    return library.max_pool(x, 3, stride=2, padding="SAME", **make_implementation_kwargs(library, implementation))


def apply_avg_pool(implementation, library, x):
    kwargs = make_implementation_kwargs(library, implementation)
    return library.avg_pool(x, 3, stride=2, padding=1, ceil_mode=True, count_include_pad=False, **kwargs)


def apply_lhs_dilated_conv(library, x, w):
    return (oracles if library is oracles else jl).conv_general_dilated(x, w, (1,), [(2, 1)], lhs_dilation=(2,))


UNARY_LAYERS = {"lrn": apply_lrn, "max_pool": apply_max_pool, "avg_pool": apply_avg_pool}
# Each function takes jl, jl.reference or the oracles, and arrays of these shapes. The batch size is 3.
LAYERS = {
    **{name: (partial(apply_conv, name), (3, 5, 4), (3, 2, 6), (6,)) for name in ("auto", *CONV_IMPLEMENTATIONS)},
    "weight_grad": (apply_weight_grad, (3, 5, 3), (3, 4, 2)),
    "conv_general_dilated": (apply_lhs_dilated_conv, (3, 2, 4), (5, 2, 3)),
    **{name: (partial(layer, "auto"), (3, 6, 2)) for name, layer in UNARY_LAYERS.items()},
    "dense": (lambda library, x, w, b: library.dense(x, w, b, activation="tanh"), (3, 4), (4, 2), (2,)),
    "dropout": (lambda library, x: library.dropout(jax.random.key(0), x, 0.3), (3, 5)),
    "split": (lambda library, x: library.split(x, [2, 3], axis=1)[1], (3, 5)),
    "concat": (lambda library, x, y: library.concat([x, y], axis=1), (3, 2), (3, 4)),
}
parametrize_layer = pytest.mark.parametrize("name", LAYERS)
# JAX transforms the conv primitive, never an implementation. Where a transformation only produces passes that other
# tests already cover for every implementation, "auto" and "xla" are enough.
PRIMITIVE_LAYERS = [name for name in LAYERS if name not in CONV_IMPLEMENTATIONS or name == "xla"]
parametrize_primitive = pytest.mark.parametrize("name", PRIMITIVE_LAYERS)


def make_layer_case(name, library=jl, dtype=jnp.float32):
    layer, *shapes = LAYERS[name]
    return partial(layer, library), partial(layer, oracles), draw_normals(*shapes, dtype=dtype)


def make_loss(layer):
    return lambda *args: jnp.sin(layer(*args)).sum()


def make_grad(layer):
    return lambda *args: jax.grad(make_loss(layer), range(len(args)))(*args)


def stack_variants(array, axis=0):
    return jnp.stack([array, 0.5 - array], axis)


def vmap_each_argument(layer, *args):
    def vmap_argument(index):
        axes = [-1 if i == index else None for i in range(len(args))]
        return jax.vmap(layer, axes, 1)(*(stack_variants(a, -1) if i == index else a for i, a in enumerate(args)))

    return [vmap_argument(index) for index in range(len(args))]


def apply_nested_vmap(layer, x, *rest):
    inner = jax.vmap(layer, (1, *[0] * len(rest)))
    return jax.vmap(inner, (0, *[None] * len(rest)))(stack_variants(stack_variants(x, 1)), *map(stack_variants, rest))


def apply_scan_cond(layer, x, *rest):
    def add_loss(total, x):
        y = lax.cond(x.sum() > 0, make_loss(layer), lambda *args: 2 * make_loss(layer)(*args), x, *rest)
        return total + y, None

    return lax.scan(add_loss, jnp.zeros((), x.dtype), jnp.stack([x, -x]))[0]


TRANSFORMATIONS = {
    "vmap(grad)": lambda f, *args: vmap_each_argument(make_grad(f), *args),
    "grad(nested vmap)": lambda f, *args: make_grad(partial(apply_nested_vmap, f))(*args),
    "grad(scan(cond(checkpoint)))": lambda f, *args: make_grad(partial(apply_scan_cond, jax.checkpoint(f)))(*args),
    "grad(grad)": lambda f, *args: make_grad(lambda *args: sum((g**2).mean() for g in make_grad(f)(*args)))(*args),
    "hessian": lambda f, *args: jax.hessian(make_loss(f), (0, len(args) - 1)[: len(args)])(*args),
}


def compute_expected(name, transform):
    """Returns `transform(oracle, *args)`. All conv implementations share one oracle, so it is compiled once."""
    return _compute_expected("auto" if name in CONV_IMPLEMENTATIONS else name, transform)


@cache
def _compute_expected(name, transform):
    _, oracle, args = make_layer_case(name)
    return jit_unoptimized(partial(transform, oracle))(*args)


def compute_gradients(layer, *args):
    return make_grad(layer)(*args)


def compute_jvp(layer, *args):
    return jax.jvp(layer, args, args)


# These fold a vmap axis into an implementation's shapes, or run it inside a loop.
PER_IMPLEMENTATION_TRANSFORMATIONS = ["vmap(grad)", "grad(nested vmap)", "grad(scan(cond(checkpoint)))"]


@pytest.mark.parametrize(
    ("transformation", "name"),
    [
        (key, name)
        for key in TRANSFORMATIONS
        for name in (LAYERS if key in PER_IMPLEMENTATION_TRANSFORMATIONS else PRIMITIVE_LAYERS)
    ],
)
def test_transformation_matches_oracle(transformation, name):
    layer, _, args = make_layer_case(name)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        actual = jit_unoptimized(partial(TRANSFORMATIONS[transformation], layer))(*args)
    assert_close(actual, compute_expected(name, TRANSFORMATIONS[transformation]), 1e-4)


@pytest.mark.parametrize("name", UNARY_LAYERS)
def test_cpu_kernel_supports_nested_vmap_axes(name):
    transform, (_, _, args) = TRANSFORMATIONS["grad(nested vmap)"], make_layer_case(name)
    actual = jit_unoptimized(partial(transform, partial(UNARY_LAYERS[name], "cpu", jl)))(*args)
    assert_close(actual, compute_expected(name, transform), 1e-4)


@pytest.fixture
def frozen_heap():
    """Freezes existing objects, because the leak checker runs the garbage collector after every trace."""
    gc.freeze()
    yield
    gc.unfreeze()


@parametrize_layer
def test_no_tracer_leaks(name, frozen_heap):
    layer, _, args = make_layer_case(name)
    with jax.checking_leaks():
        assert jax.jit(make_grad(layer)).lower(*args).out_info[0].shape == args[0].shape


@parametrize_primitive
def test_reference_supports_forward_mode(name):
    layer, _, args = make_layer_case(name, jl.reference)
    assert_close(jit_unoptimized(partial(compute_jvp, layer))(*args), compute_expected(name, compute_jvp))


def test_reference_conv_with_bias_is_transposable():
    def compute_transposes(library):
        x, w, b = make_layer_case("auto")[2]
        y = apply_conv("auto", oracles, x, w, b)
        dy_cotangent = jax.linear_transpose(lambda dy: compute_parameter_grads(library, x, dy), y)((w, b))
        return dy_cotangent, jax.linear_transpose(lambda x, b: apply_conv("auto", library, x, w, b), x, b)(y)

    def compute_parameter_grads(library, x, dy):
        return library.conv_weight_grad(x, dy, (3, 2, 6) if library is oracles else 3, stride=2, padding=1, groups=2)

    assert_close(*(jit_unoptimized(partial(compute_transposes, library))() for library in (jl.reference, oracles)))


@parametrize_primitive
@jax.enable_x64(True)
def test_gradients_match_finite_differences(name):
    layer, _, args = make_layer_case(name, dtype=jnp.float64)
    assert layer(*args).dtype == jnp.float64
    check_grads(layer, args, order=1, modes=["rev"], eps=1e-6)


@parametrize_layer
def test_x64_does_not_widen_float32(name):
    layer, _, args = make_layer_case(name)
    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"):
        program = jax.jit(lambda *args: (layer(*args), make_grad(layer)(*args))).lower(*args)
    assert {leaf.dtype for leaf in jax.tree.leaves(program.out_info)} == {np.dtype(np.float32)}
    # Python scalars are 64-bit until combined with an array, and dropout's random bits follow x64.
    assert name == "dropout" or not re.search(r"tensor<[\dx]+xf64>", program.as_text())


@pytest.mark.parametrize("name", [name for name in LAYERS if "export" not in CONV_IMPLEMENTATIONS.get(name, [])])
def test_export_with_symbolic_batch(name):
    layer, oracle, args = make_layer_case(name)
    (batch,) = jax.export.symbolic_shape("batch")
    batched_count = 2 if name in ("weight_grad", "concat") else 1
    types = [
        jax.ShapeDtypeStruct((batch, *a.shape[1:]) if i < batched_count else a.shape, a.dtype)
        for i, a in enumerate(args)
    ]
    assert jax.eval_shape(layer, *args).shape == jax.eval_shape(oracle, *args).shape
    exported = jax.export.export(jax.jit(make_grad(layer)))(*types)
    assert_close(jit_unoptimized(exported.call)(*args), compute_expected(name, compute_gradients))


def test_export_with_symbolic_image_size():
    def apply_model(library, x, w):
        return library.max_pool(library.lrn(library.conv(x, w, stride=2, padding="SAME")), 2, stride=1)

    x, w = draw_normals((2, 9, 3), (3, 3, 4))
    symbolic_x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, n + 8, 3"), x.dtype)
    exported = jax.export.export(jax.jit(make_grad(partial(apply_model, jl))))(symbolic_x, w)
    assert_close(jit_unoptimized(exported.call)(x, w), jit_unoptimized(make_grad(partial(apply_model, oracles)))(x, w))


@parametrize_layer
def test_disable_jit_and_debug_nans(name):
    layer, _, args = make_layer_case(name)
    expected = compute_expected(name, compute_gradients)
    with jax.disable_jit(), jax.debug_nans(True):
        assert_close(make_grad(layer)(*args), expected)
    nan_args = [np.full(a.shape, np.nan, np.float32) for a in args]
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        layer(*nan_args)


@parametrize_primitive
def test_repeated_call_does_not_retrace(name):
    layer, _, args = make_layer_case(name)
    chex.clear_trace_counter()
    jitted = jax.jit(chex.assert_max_traces(lambda *args: layer(*args), 1))
    first = jitted(*args), layer(*args)
    # The library's own jitted functions must not retrace either.
    with jax.no_tracing():
        assert_close((jitted(*args), layer(*args)), first, tolerance=0)


def apply_per_example(layer, w, x):
    return jax.vmap(lambda image: layer(image[None], w)[0])(x)


def apply_lax_style_conv(x, w):
    return jl.conv_general_dilated(x, w, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def test_vmap_over_examples_lowers_to_batched_convs():
    def list_op_types(function):
        """Returns the type signatures of the convs, matmuls and kernel calls."""
        text = lower_to_text(function, *draw_normals((3, 3, 8, 16), (32, 12, 12, 8)))
        return sorted(re.findall(r"stablehlo.(?:convolution|dot_general|custom_call)\b.* : (.*) loc", text))

    assert list_op_types(partial(apply_per_example, jl.conv)) == list_op_types(lambda w, x: jl.conv(x, w)) != []
    batched_types = list_op_types(make_grad(lambda w, x: apply_lax_style_conv(x, w)))
    assert list_op_types(make_grad(partial(apply_per_example, apply_lax_style_conv))) == batched_types


@pytest.mark.parametrize("side", [4, 12])
def test_vmap_gradient_does_not_copy_weights_per_example(side):
    w_shape, examples = (3, 3, 256, 256), 64
    memory = measure_temp_bytes(
        jax.grad(make_loss(partial(apply_per_example, jl.conv))), w_shape, (examples, side, side, 256)
    )
    batched = measure_temp_bytes(jax.grad(lambda w, x: make_loss(jl.conv)(x, w)), w_shape, (examples, side, side, 256))
    assert memory - batched < 4 * examples * np.prod(w_shape) / 2


@pytest.mark.parametrize("implementation", ["auto", *CONV_IMPLEMENTATIONS])
def test_per_example_gradient_program_size_is_bounded(implementation):
    def count_program_lines(examples):
        layer = partial(jl.conv, implementation=implementation)
        per_example_grad = jax.vmap(jax.grad(lambda w, x: make_loss(layer)(x[None], w)), (None, 0))
        arrays = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(3, 3, 8, 16), (examples, 12, 12, 8)])
        return jax.jit(per_example_grad).lower(*arrays).as_text().count("\n")

    # A remainder block emits the decomposition a second time.
    assert count_program_lines(300_000) < 2.5 * count_program_lines(3000)
