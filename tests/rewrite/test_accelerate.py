"""Enabling and disabling `accelerate`, which operations it rewrites, and its guarantees."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from jax import lax
from jax._src.interpreters import mlir as mlir_internals
from jax.experimental import checkify, jet
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support.acceleration import (
    assert_same_when_accelerated,
    draw_numpy_normals,
    enable_acceleration,
    parse_kernel_passes,
    requires_cpu,
)
from support.arrays import assert_close, jit_unoptimized, lower_to_text, make_value_and_grads

import jaxlayers as jl

pytestmark = requires_cpu

CHANNELS_LAST, CHANNELS_FIRST = ("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")
X, W = draw_numpy_normals((4, 12, 12, 16), (3, 3, 16, 16))
CONV_PASSES = {"conv forward", "conv input_grad", "conv weight_grad"}


def apply_conv(x, w, stride=1, padding="SAME", axes=CHANNELS_LAST, **settings):
    return lax.conv_general_dilated(x, w, (stride, stride), padding, dimension_numbers=axes, **settings)


def apply_pool(x, reducer=lax.max, window=(1, 2, 2, 1), **settings):
    identity = {lax.max: -np.inf, lax.min: np.inf, lax.add: 0.0}[reducer]
    return lax.reduce_window(x, identity, reducer, window, window, settings.pop("padding", "VALID"), **settings)


def apply_network(x, w):
    return apply_pool(apply_pool(apply_conv(x, w), lax.add, (1, 1, 2, 1)))


def has_kernel(function, *args):
    return "custom_call" in jax.jit(function).lower(*args).as_text()


def test_toggle_applies_to_existing_functions_and_is_reversible():
    gradient = jax.jit(make_value_and_grads(apply_network))
    before, jaxpr = gradient.lower(X, W).as_text(), str(gradient.trace(X, W).jaxpr)
    with enable_acceleration() as log_lines:
        jl.accelerate()
        during = gradient.lower(X, W).as_text()
        assert str(gradient.trace(X, W).jaxpr) == jaxpr
    for operation in ("convolution", "reduce_window", "select_and_scatter"):
        assert operation in before and operation not in during
    pool_passes = {f"{kind}_pool {pass_name}" for kind in ("max", "sum") for pass_name in ("forward", "backward")}
    assert parse_kernel_passes(log_lines) == CONV_PASSES | pool_passes
    assert gradient.lower(X, W).as_text() == before


def test_disabling_restores_lowering_tables_and_uncacheable_primitives():
    def copy_lowering_state():
        tables = {None: mlir._lowerings, **mlir._platform_specific_lowerings}
        entries = {(platform, key): entry for platform, table in tables.items() for key, entry in table.items()}
        return entries, set(mlir_internals._uncacheable_primitives)

    entries, uncacheable = copy_lowering_state()
    with enable_acceleration():
        accelerated_entries, accelerated_uncacheable = copy_lowering_state()
    assert accelerated_entries != entries and accelerated_uncacheable > uncacheable
    assert copy_lowering_state() == (entries, uncacheable)


def test_accelerate_applies_without_jit():
    expected = jit_unoptimized(apply_conv)(X, W)
    with enable_acceleration() as log_lines:
        assert_close(apply_conv(X, W), expected)
    assert parse_kernel_passes(log_lines) == {"conv forward"}


@pytest.mark.parametrize("change", ["rule table", "registration", "parameter"])
def test_incompatible_jax_internals_raise_and_change_nothing(change, monkeypatch):
    def bind_with_new_parameter(*args, **params):
        return bind(*args, **params, reversal=False)

    bind = lax.conv_general_dilated_p.bind
    with monkeypatch.context() as patch:
        if change == "rule table":  # the conv rule is in another table, so this fails after that lookup succeeds
            patch.delattr(mlir, "_lowerings")
        elif change == "registration":
            patch.setattr(mlir, "register_lowering", lambda prim, rule, platform: None)
        else:
            patch.setattr(lax.conv_general_dilated_p, "bind", bind_with_new_parameter)
        with pytest.raises(RuntimeError, match=f"^accelerate: .* JAX {jax.__version__} .*nothing has changed"):
            jl.accelerate()
    assert not has_kernel(apply_network, X, W)


UNSUPPORTED_CASES = {
    "integers": (lambda: apply_conv(X.astype(np.int32), W.astype(np.int32)), "no kernel supports dtype int32"),
    "complex": (lambda: lax.reduce_window(X * 1j, 0j, lax.add, (1, 2, 2, 1)), "no kernel supports dtype complex64"),
    "tiny": (lambda: apply_conv(X[:1, :2, :2], W), "would not amortize its compile time"),
    "empty": (lambda: apply_conv(X[:0], W), "is empty"),
    "only_padding": (lambda: apply_conv(X, W, padding=[(-12, 20), (0, 0)]), "reads only padding"),
    "four_axes": (lambda: lax.conv(X[None, None], W[None, None], (1,) * 4, "SAME"), "4 spatial axes"),
    "lhs_dilated_and_strided": (
        lambda: apply_conv(X, W, 2, [(1, 1)] * 2, lhs_dilation=(3, 3)),
        r"lhs_dilation=\(3, 3\) together with window_strides=\(2, 2\)",
    ),
    "cumulative_sum": (
        lambda: lax.reduce_window(X, 0.0, lax.add, (4, 1, 1, 1), None, [(3, 0)] + [(0, 0)] * 3),
        "cumul",
    ),
    "one_signal": (lambda: apply_pool(X.ravel(), window=(4,)), "channels=1 is below 12"),
    "four_pooled_axes": (lambda: apply_pool(X, window=(2, 2, 2, 2)), "1 to 3 adjacent axes"),
    "cropping_pool": (
        lambda: apply_pool(X, padding=[(0, 0), (-1, 0), (0, 0), (0, 0)]),
        r"padding=.*\(-1, 0\).* is negative",
    ),
    "base_dilated_pool": (lambda: apply_pool(X, base_dilation=(1, 2, 2, 1)), "base_dilation=.1, 2, 2, 1"),
    "dilated_sum": (lambda: apply_pool(X, lax.add, window_dilation=(1, 2, 2, 1)), "window_dilation=.1, 2, 2, 1"),
    "minimum": (lambda: jax.grad(lambda x: apply_pool(x, lax.min).sum())(X), "select_prim=le"),
}


def test_unsupported_ops_lower_unchanged_and_log_reason():
    def lower_cases():
        return {case: jax.jit(function).lower().as_text() for case, (function, _) in UNSUPPORTED_CASES.items()}

    before = lower_cases()
    with enable_acceleration() as log_lines:
        assert lower_cases() == before
    for line, (_, reason) in zip(log_lines, UNSUPPORTED_CASES.values(), strict=True):
        assert re.match(f"lax's .*: JAX's own rule, since .*{reason}", line)


def test_export_other_platforms_and_float64_use_no_kernel(monkeypatch):
    def export_network():
        symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 12, 12, 16"), np.float32)
        return jax.export.export(jax.jit(apply_network), platforms=["cpu", "tpu"])(symbolic, W).mlir_module()

    with enable_acceleration() as log_lines:
        assert "convolution" in export_network()
        assert "custom_call" not in jax.jit(apply_network).trace(X, W).lower(lowering_platforms=("cuda",)).as_text()
        with jax.enable_x64():
            assert not has_kernel(apply_network, X.astype(np.float64), W.astype(np.float64))
        monkeypatch.setenv("JAXLAYERS_CPU_KERNELS", "0")
        assert not has_kernel(apply_network, X, W)
    for reason in ("for export", "not float64", "JAXLAYERS_CPU_KERNELS"):
        assert sum(reason in line for line in log_lines) == 3
    assert "convolution" in export_network()


def test_small_depthwise_conv_uses_xla_decomposition():
    (line,) = assert_same_when_accelerated(partial(apply_conv, feature_group_count=16), X[:1, :4], W[:, :, :1])
    assert re.search('groups=16, forward: "depthwise", estimated fastest of .*"xla".*, since "cpu" would not', line)


def test_named_implementation_is_kept_beside_identical_lax_conv():
    def apply_convs(x, w):
        return apply_conv(x, w), jl.conv(x, w, padding="SAME", implementation="xla"), apply_conv(x + 1, w)

    with enable_acceleration() as log_lines:
        assert jax.jit(apply_convs).lower(X, W).as_text().count("stablehlo.convolution") == 1
    assert sum(line.endswith('forward: "xla", requested by name') for line in log_lines) == 1


def test_autotune_finds_lax_operations(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLAYERS_CACHE_DIR", str(tmp_path))
    with enable_acceleration() as log_lines:
        (row,) = jl.autotune(partial(apply_pool, reducer=lax.add), X).rows
        lower_to_text(partial(apply_pool, reducer=lax.add), X)
    assert set(row.seconds) == {"xla", "cpu"}
    # Timing "xla" must not re-enter the accelerated lowering, which would log a third choice.
    assert [line.partition(": ")[2] for line in log_lines][1:] == [f'"{row.choice}", selected by autotune']


def test_transformations_requiring_lax_primitives_work():
    def apply_transformations(x, w):
        _, y = checkify.checkify(apply_conv, checkify.nan_checks)(x, w)
        _, series = jet.jet(apply_conv, (x, w), ((x, x), (w, w)))
        checkpointed_conv = jax.checkpoint(apply_conv, policy=jax.checkpoint_policies.dots_saveable)
        return y, series, jax.jvp(apply_conv, (x, w), (x, w)), jax.vjp(partial(checkpointed_conv, x), w)[1](y)

    log_lines = assert_same_when_accelerated(apply_transformations, X, W)
    assert parse_kernel_passes(log_lines) == {"conv forward", "conv weight_grad"}
    with enable_acceleration():
        error, _ = jit_unoptimized(checkify.checkify(apply_conv, checkify.nan_checks))(X * np.inf, W)
    assert "nan generated by primitive: conv_general_dilated" in error.get()


@pytest.mark.parametrize("axes", [CHANNELS_LAST, CHANNELS_FIRST], ids=["channels_last", "channels_first"])
def test_gradient_copies_no_array(axes):
    def apply_layers(x, w, depthwise):
        y = apply_conv(apply_conv(x, w, 2, axes=axes), depthwise, axes=axes, feature_group_count=16)
        window = (1, 2, 2, 1) if axes == CHANNELS_LAST else (1, 1, 2, 2)
        return apply_pool(apply_pool(y, lax.add, window), lax.max, window)

    def compute_gradients(dy, *arrays):
        return jax.vjp(apply_layers, *arrays)[1](dy)

    shapes = [(4, 32, 32, 16), (3, 3, 16, 16), (3, 3, 1, 16)]
    if axes == CHANNELS_FIRST:
        shapes = [(4, 16, 32, 32), (16, 16, 3, 3), (16, 1, 3, 3)]
    arrays = draw_numpy_normals(*shapes)
    with enable_acceleration():
        dy = jax.eval_shape(apply_layers, *arrays)
        text = jit_unoptimized(compute_gradients).lower(dy, *arrays).compile().as_text()
    entry_text = text[text.index("ENTRY") :]
    materialized_shapes = re.findall(r"= f32\[([\d,]+)\]\S* (?:fusion|copy|transpose|pad|reverse)\(", entry_text)
    # lax regroups the depthwise weights for the input gradient, which XLA need not undo.
    assert [np.prod(eval(shape)) for shape in materialized_shapes] in ([], [arrays[2].size])
    assert text.count("custom-call(") == 9


def test_sum_pool_matches_as_backward_only_with_zero_padding():
    def apply_sum_pools(x):
        config = [(0, 0, 0), (1, 1, 1), (1, 1, 0), (0, 0, 0)]
        fills = {3: 0.0, 2: 1.0, 1: x.max()}  # keyed by window width: equal ops are logged once
        return [lax.reduce_window(lax.pad(x, fills[n], config), 0.0, lax.add, (1, 3, n + 1, 1)) for n in fills]

    pass_names = [re.search(r"(\w+): ", line)[1] for line in assert_same_when_accelerated(apply_sum_pools, X)]
    assert pass_names == ["backward", "forward", "forward"]


def test_gradient_is_independent_of_jit_and_scan_nesting():
    def apply_in_scan(x, w):
        return lax.scan(lambda _, x: (None, apply_conv(x, w)), None, x[None])[1][0]

    def make_gradient(layer):
        return jax.grad(lambda x, w, dy: (layer(x, w) * dy).sum(), (0, 1))

    arrays = draw_numpy_normals((8, 32, 32, 64), (3, 3, 64, 64), (8, 32, 32, 64))
    gradients = jax.jit(make_gradient(apply_conv)), make_gradient(jax.jit(apply_conv)), make_gradient(apply_in_scan)
    selections, results = [], []
    for gradient in gradients:
        with enable_acceleration() as log_lines:
            results.append(jax.device_get(gradient(*arrays)))
        selections.append({line for line in log_lines if "_grad: " in line})  # jit(grad) eliminates the forward pass
    assert parse_kernel_passes(selections[0]) == {"conv input_grad", "conv weight_grad"}
    assert any('weight_grad: "cpu_winograd"' in line for line in selections[0])
    for selection, result in zip(selections[1:], results[1:], strict=True):
        assert selection == selections[0]
        jax.tree.map(np.testing.assert_array_equal, result, results[0])


def test_conv_with_input_gradient_axes_keeps_forward_guarantees():
    x, w = draw_numpy_normals((4, 20, 20, 32), (5, 5, 32, 32))
    with enable_acceleration() as log_lines:
        function = jit_unoptimized(partial(apply_conv, padding="VALID", axes=("NHWC", "HWOI", "NHWC")))
        y, integer_y = np.array(function(x, w)), np.array(function(x.round(), w.round()))
        x[:, 0, 0] = 1e6
        has_changed = np.array(function(x, w)) != y
    assert parse_kernel_passes(log_lines) == {"conv input_grad"}
    assert (integer_y == integer_y.round()).all()
    assert np.argwhere(has_changed.any((0, 3))).tolist() == [[0, 0]]


def test_conv_with_weight_gradient_axes_keeps_weight_gradient_guarantees():
    x, dy = draw_numpy_normals((4, 20, 20, 32), (4, 16, 16, 32))
    outlier_x = x.copy()
    outlier_x[:, 0, 0] = 1e6  # only tap (0, 0) reads this pixel
    function = jit_unoptimized(partial(apply_conv, padding="VALID", axes=("CHWN", "IHWO", "HWNC")))
    expected_dw, expected_integer_dw = np.array(function(outlier_x, dy)), np.array(function(x.round(), dy.round()))
    with enable_acceleration() as log_lines:
        dw, integer_dw = np.array(function(outlier_x, dy)), np.array(function(x.round(), dy.round()))
    assert parse_kernel_passes(log_lines) == {"conv weight_grad"}
    np.testing.assert_array_equal(integer_dw, expected_integer_dw)
    for tap in np.ndindex(dw.shape[:2]):
        assert_close(dw[tap], expected_dw[tap])


@pytest.mark.parametrize("kind", ["explicit", "shard_map", "automatic", "explicit_rows"])
def test_kernel_use_depends_on_mesh_kind(kind):
    axis_type = AxisType.Explicit if kind.startswith("explicit") else AxisType.Auto
    mesh = jax.make_mesh((2,), ("devices",), (axis_type,), devices=jax.devices()[:2])
    spec = P(None, "devices") if kind == "explicit_rows" else P("devices")

    def apply_model(x, w):
        return apply_pool(apply_conv(x, w))

    model = jax.shard_map(apply_model, in_specs=(spec, P()), out_specs=spec) if kind == "shard_map" else apply_model
    with jax.set_mesh(mesh):
        x, w = jax.device_put((X, W), (NamedSharding(mesh, spec), NamedSharding(mesh, P())))
        log_lines = assert_same_when_accelerated(
            jax.value_and_grad(lambda x, w: (model(x, w) ** 2).sum(), (0, 1)), x, w
        )
    assert len(log_lines) == 5
    assert len(parse_kernel_passes(log_lines)) == (5 if kind in ("explicit", "shard_map") else 0)
