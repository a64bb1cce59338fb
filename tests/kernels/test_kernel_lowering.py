"""Tests that the kernels lower for CUDA and for three TPU generations, at the full sizes of AlexNet and ResNet."""

from functools import partial

import jax
import pytest
from kernel_harness import SWEEP_SIZE, estimate_vmem_bytes, lower_for_cuda, trace_for_tpu, walk_equations

import jaxlayers as jl
from benchmarks.gpu.cases import CASES, DTYPES, ConvCase, LrnCase, Trial
from benchmarks.gpu.measure import TrialRunner

TPU_KINDS = ["TPU v4", "TPU v5 lite", "TPU v6 lite"]
MIN_VMEM_BYTES = 16 * 2**20
# The dtypes alternate, with a phase shift every four cases so that both LRN passes are tested in each.
FULL_SIZE_CASES = [
    (name, dtype) for i, name in enumerate(CASES) for dtype in (DTYPES if SWEEP_SIZE else [DTYPES[(i + i // 4) % 2]])
]


@pytest.mark.parametrize(("name", "dtype"), FULL_SIZE_CASES)
def test_lowers_for_cuda(name, dtype):
    case = CASES[name]
    text = lower_for_cuda(partial(case.run_pass, "pallas_gpu"), *case.get_operand_types(dtype))
    assert text.count("custom_call @mosaic_gpu") == 1
    assert "stablehlo.convolution" not in text


def check_tpu_lowering(device_kind, case, dtype, **options):
    return check_tpu_program_lowering(
        device_kind, partial(case.run_pass, "pallas_tpu", **options), case.get_operand_types(dtype)
    )


def check_tpu_program_lowering(device_kind, program, operands):
    jaxpr, text = trace_for_tpu(device_kind, program, *operands)
    assert text.count("custom_call @tpu_custom_call") == 1
    sizes = [estimate_vmem_bytes(call) for call in walk_equations(jaxpr) if call.primitive.name == "pallas_call"]
    assert 0 < max(sizes) <= MIN_VMEM_BYTES
    return jaxpr


@pytest.mark.parametrize(("name", "dtype"), FULL_SIZE_CASES)
def test_lowers_for_tpu_and_fits_in_vmem(name, dtype):
    for device_kind in TPU_KINDS:
        check_tpu_lowering(device_kind, CASES[name], dtype)


@pytest.mark.parametrize(
    "name", CASES if SWEEP_SIZE else ["lrn55_first_backward", "depthwise112", "alex1", "res28_stride2"]
)
def test_non_default_tpu_blocks_lower_and_fit_in_vmem(name):
    for dtype in DTYPES if SWEEP_SIZE else ["float32"]:
        runner = TrialRunner(name, Trial(CASES[name], dtype), "pallas_tpu")
        for blocks in runner.variants[1:]:
            check_tpu_program_lowering(TPU_KINDS[0], runner.make_program(blocks), runner.operand_types)


@pytest.mark.parametrize(
    "case",
    [
        LrnCase(image_size=7, channels=5000, axis=1, backward=True),
        LrnCase(image_size=1, channels=100_000, axis=-1, backward=True),
        ConvCase(image_size=64, in_channels=512, out_channels=512, kernel_size=31, batch_size=1),
        ConvCase(image_size=1024, in_channels=32, out_channels=32, kernel_size=2, stride=100, batch_size=1),
        ConvCase(image_size=224, in_channels=3, out_channels=768, kernel_size=32, stride=32),
    ],
    ids=str,
)
def test_extreme_shapes_fit_in_vmem(case):
    check_tpu_lowering(TPU_KINDS[0], case, "float32")


@pytest.mark.parametrize(("precision", "expected"), [(None, "DEFAULT"), ("high", "HIGHEST"), ("highest", "HIGHEST")])
def test_tpu_matmul_uses_requested_precision(precision, expected):
    """The interpreter multiplies in float32 regardless of `precision`, so this inspects the jaxpr, not values."""
    jaxpr = check_tpu_lowering(TPU_KINDS[1], CASES["res14"], "float32", precision=precision)
    (matmul,) = (equation for equation in walk_equations(jaxpr) if equation.primitive.name == "dot_general")
    assert matmul.params["precision"][0].name == expected


def test_nested_vmap_stays_within_cuda_grid_limits():
    """CUDA allows 2**31 programs along one axis of a grid, but only 65,535 along the others."""
    x = jax.ShapeDtypeStruct((4, 65536, 1, 4, 64), "float32")

    def apply_layers(x):
        y = jl.lrn(x, implementation="pallas_gpu")
        return jl.conv_weight_grad(x, y, 1, groups=64, implementation="pallas_gpu")

    jaxpr = jax.make_jaxpr(jax.vmap(jax.vmap(apply_layers)))(x)
    grids = [mesh.grid for equation in walk_equations(jaxpr) for mesh in equation.params.get("meshes", ())]
    assert [len(grid) for grid in grids] == [1, 1]


def test_dense_kernel_lowers_inside_shard_map():
    case, specs = CASES["res14"], jax.P("batch")
    mesh = jax.sharding.AbstractMesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(partial(case.run_pass, "pallas_gpu"), mesh=mesh, in_specs=specs, out_specs=specs)
    assert "custom_call @mosaic_gpu" in lower_for_cuda(mapped, *case.get_operand_types("bfloat16"))
