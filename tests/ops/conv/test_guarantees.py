"""Random layers on edge-case values: "auto" differs from direct convolution only by rounding, in every pass.

Compiling a layer takes far longer than running it, so Hypothesis draws many inputs for each layer that it draws.
PROPERTY_CASES sets the total number of cases over all kinds of random layer, and scales those of the fixed layers.
"""

import dataclasses
import math
import os
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, assume, given, seed, settings
from support import direct_conv
from support.conv_paths import record_conv_paths
from support.cpu_configs import override_cpu_config, requires_kernels
from support.guarantee_checks import (
    FLOAT64_TOLERANCE,
    TOLERANCE,
    check_isolation,
    check_locality,
    check_masked_fill,
    check_values,
)
from support.guarantee_data import SCENARIOS, InputSpec, corruptions, input_specs, locality_probes
from support.guarantee_layers import (
    IMPLEMENTATIONS,
    Axis,
    Inputs,
    Layer,
    convert_to_api_layout,
    jit_passes,
    layers,
    make_same_layer,
    run_layer,
)

import jaxlayers as jl

CASE_COUNT = int(os.environ.get("PROPERTY_CASES", 300))
# Wide layers get the most cases: they are the fastest to check, and the ones that use guarded Winograd transforms.
CASE_FRACTIONS = {
    "wide": 0.4,
    "transposed": 0.15,
    "narrow groups": 0.15,
    "depthwise": 0.1,
    "few outputs": 0.1,
    "few inputs": 0.1,
}

# An input spec is already small as drawn, and shrinking one takes minutes.
no_shrinking = settings(phases=[Phase.generate], deadline=None, database=None, suppress_health_check=list(HealthCheck))

WIDE_LAYER = Layer((Axis(image=12, kernel=3, padding=(1, 1)),) * 2, batch=3, in_channels=32, out_channels=32)
UNIT_NORMAL = InputSpec(seed=0, distributions=dict.fromkeys(Inputs._fields, "normal"))

# The passes that each fast path has.
FAST_PATHS = {
    "packed, lanes along outputs": ("y", "dx", "dw"),
    "packed, lanes along groups": ("y", "dx", "dw"),
    "packed, lanes along pixel blocks": ("y", "dx"),
    "packed, lanes along inputs": ("dw",),
    "unpacked, lanes along outputs": ("y", "dx"),
    "unpacked, lanes along groups": ("y", "dx", "dw"),
    "pointwise": ("y", "dx"),
    "winograd": ("y", "dx", "dw"),
}
# Each has a cpu_config, so that its paths do not depend on the host's vector width and core count.
FIXED_LAYERS = {
    "winograd": make_same_layer((16, 16), 3, batch=4, in_channels=32, out_channels=32, cpu_config=(8, 2)),
    "winograd, sub-filters": make_same_layer(
        (128,), 31, batch=4, in_channels=32, out_channels=32, bias=True, cpu_config=(8, 1)
    ),
    "channels first": make_same_layer(
        (12, 12), 3, batch=3, in_channels=7, out_channels=32, bias=True, layout="channels_first", cpu_config=(8, 3)
    ),
    "narrow groups": make_same_layer((12, 12), 3, batch=2, in_channels=2, out_channels=2, groups=16, cpu_config=(8, 3)),
    "few channels": make_same_layer((40, 40), 5, batch=2, in_channels=3, out_channels=1, cpu_config=(8, 1)),
    "depthwise": make_same_layer(
        (12, 12), 3, batch=2, in_channels=1, out_channels=1, groups=32, bias=True, cpu_config=(8, 3)
    ),
    "pointwise": make_same_layer((12, 12), 1, batch=3, in_channels=16, out_channels=32, cpu_config=(8, 1)),
    "pointwise, channels first": make_same_layer(
        (21, 21), 1, batch=3, in_channels=12, out_channels=32, bias=True, layout="channels_first", cpu_config=(8, 3)
    ),
}


def check_guarantees(layer, case_count, scenario=None):
    checked = set()

    @seed(zlib.crc32(repr(layer).encode()))  # deterministic, but different for each layer
    @settings(no_shrinking, max_examples=case_count)
    @given(input_specs(scenario), locality_probes, corruptions(layer))
    def check_inputs(input_spec, probe, corruption):
        assume(input_spec.signature not in checked)  # over half of the draws are near-duplicates
        inputs = input_spec.make_inputs(layer)
        actual = run_layer(layer, inputs)
        check_values(layer, inputs, actual)
        check_locality(layer, inputs, actual, probe)
        if input_spec.masked_fill:
            check_masked_fill(layer, input_spec, actual)
        if corruption:
            check_isolation(layer, inputs, actual, corruption)
        checked.add(input_spec.signature)

    check_inputs()


def is_unsupported(layer, inputs):
    """Returns whether the named implementation rejects `layer`. Re-raises any other error, and all errors of "auto"."""
    try:
        with override_cpu_config(layer.cpu_config):
            jit_passes(layer).lower(*convert_to_api_layout(layer, inputs))
    except ValueError as error:
        if layer.implementation == "auto" or f'"{layer.implementation}"' not in str(error):
            raise
        return True
    return False


@pytest.mark.parametrize("kind", CASE_FRACTIONS)
def test_random_layers_meet_guarantees(kind):
    case_count, checked = round(CASE_COUNT * CASE_FRACTIONS[kind]) or 1, set()
    layer_count = math.ceil(math.sqrt(case_count / 6))  # about 20 layers for 300 cases, and 100 for 10,000

    @seed(zlib.crc32(kind.encode()))
    @settings(no_shrinking, max_examples=layer_count)
    @given(layers(kind))
    def check_layer(layer):
        assume(layer not in checked and not is_unsupported(layer, UNIT_NORMAL.make_inputs(layer)))
        check_guarantees(layer, math.ceil(case_count / layer_count))
        checked.add(layer)

    check_layer()


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("name", FIXED_LAYERS)
def test_fixed_layer_meets_guarantees(name, scenario):
    check_guarantees(FIXED_LAYERS[name], max(CASE_COUNT // 300, 3), scenario)


@requires_kernels
def test_fixed_layers_reach_every_fast_path_under_auto():
    """The random layers are left out, because they change with PROPERTY_CASES and with Hypothesis's version."""
    with record_conv_paths() as paths:
        for layer in FIXED_LAYERS.values():
            assert layer.implementation == "auto"
            with override_cpu_config(layer.cpu_config):  # bypasses the cache, which may hold a lowered program
                jit_passes.__wrapped__(layer).lower(*convert_to_api_layout(layer, UNIT_NORMAL.make_inputs(layer)))
    assert paths == {(path, name) for path, passes in FAST_PATHS.items() for name in passes}


def test_autotuned_layer_meets_guarantees(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLAYERS_CACHE_DIR", str(tmp_path))
    layer = dataclasses.replace(WIDE_LAYER, batch=2)
    jl.autotune(jit_passes(layer), *convert_to_api_layout(layer, UNIT_NORMAL.make_inputs(layer)))
    check_guarantees(layer, case_count=30)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float64])
def test_half_precision_accumulates_in_float32_and_float64_is_not_narrowed(dtype, implementation):
    layer = dataclasses.replace(WIDE_LAYER, implementation=implementation)
    inputs = Inputs(*[array.astype(dtype) for array in UNIT_NORMAL.make_inputs(layer)])
    with jax.enable_x64(dtype == jnp.float64):
        if is_unsupported(layer, inputs):
            pytest.skip(f"{implementation} does not support {jnp.dtype(dtype)}")
        actual = run_layer(layer, inputs)
    for result, expected in zip(actual, direct_conv.compute_in_float64(layer, inputs), strict=True):
        assert result.dtype == dtype
        tolerance = FLOAT64_TOLERANCE if dtype == jnp.float64 else TOLERANCE
        unit_roundoff = float(jnp.finfo(dtype).eps) / 2
        np.testing.assert_allclose(
            result.astype(np.float64), expected, unit_roundoff, tolerance * np.abs(expected).max()
        )


@pytest.mark.parametrize("implementation", ["winograd", "fft"])
def test_checks_detect_algorithm_that_mixes_tile_elements(implementation):
    with pytest.raises(AssertionError, match=r"^(y|dx|dw) "):
        check_guarantees(dataclasses.replace(WIDE_LAYER, implementation=implementation), case_count=50)
