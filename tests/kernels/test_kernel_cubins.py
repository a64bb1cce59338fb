"""Tests the machine code of the GPU kernels. It requires JAX's CUDA plugin and the CUDA toolkit, but no GPU."""

import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import pytest
from kernel_harness import SWEEP_SIZE, load_gpu_kernel, lower_for_cuda

import jaxlayers as jl
from benchmarks import machine_code
from benchmarks.gpu import cubins
from benchmarks.gpu.cases import DTYPES, FAMILIES
from benchmarks.machine_code import ALL_CASES

TEST_DIRECTORY = Path(__file__).parent


# (family, case, dtype, precision, blocks)
REQUESTS = {
    "sm_80": [
        ("lrn", "lrn55_first_forward", "float32", None, "large"),
        ("lrn", "lrn55_last_backward", "bfloat16", None, "medium"),
        ("lrn", "lrn56_first_forward", "bfloat16", None, "medium"),
        ("depthwise", "depthwise56_stride2", "float32", None, "small"),
    ],
    "sm_90a": [
        ("depthwise", "depthwise56_stride2", "bfloat16", None, "large"),
        ("few_channel", "alex1", "float32", None, "large"),
        ("few_channel", "res_stem", "bfloat16", None, "small"),
        ("dense", "res7", "bfloat16", None, "large"),
        ("dense", "alex2_groups2", "bfloat16", None, "medium"),
        ("dense", "res14", "float32", "highest", "small"),
    ],
    "sm_120a": [
        ("depthwise", "depthwise112", "bfloat16", None, "medium"),
        ("lrn", "lrn27_last_forward", "float32", None, "small"),
        ("lrn", "lrn7_first_forward", "bfloat16", None, "medium"),
        ("lrn", "lrn_97_last_forward", "float32", None, "medium"),
    ],
}
if SWEEP_SIZE:
    REQUESTS = {
        architecture: [
            (family, name, dtype, precision, next(iter(load_gpu_kernel(family).BLOCKS)))
            for family in (FAMILIES if architecture == "sm_90a" else ("lrn", "depthwise"))
            for name in FAMILIES[family]
            for dtype, precision in [*((dtype, None) for dtype in DTYPES), ("float32", "highest")]
            if not precision or family in ("few_channel", "dense")
        ]
        for architecture in (*REQUESTS, "sm_86", "sm_89", "sm_100a")
    }


def run_python(*arguments, needs_disassembler=False):
    if message := cubins.find_missing_dependency(needs_disassembler=needs_disassembler):
        pytest.skip(message)
    environment = (
        os.environ
        | cubins.ENVIRONMENT
        | {"PYTHONPATH": os.pathsep.join([str(TEST_DIRECTORY.parent.parent), *sys.path])}
    )
    process = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-4000:]
    return process.stdout.splitlines()


@pytest.mark.parametrize("architecture", REQUESTS)
def test_compiles_without_spills(architecture):
    lines = run_python(TEST_DIRECTORY / "compile_cubins.py", architecture, json.dumps(REQUESTS[architecture]))
    for request, line in zip(REQUESTS[architecture], lines, strict=True):
        cubin, (family, name, dtype, precision, _) = cubins.Cubin(*json.loads(line)), request
        assert cubin.architecture == architecture, request
        assert cubin.spilled_bytes == 0, request
        assert "serialized" not in cubin.log, request
        if family == "lrn":
            assert cubin.temporary_bytes < 0.01 * ALL_CASES[name].get_operand_types(dtype)[0].size, request
        if family in ("few_channel", "dense"):
            mma_dtypes = set(re.findall(r"wgmma\.mma_async\S+\.(\w+)", cubin.ptx))
            assert mma_dtypes == {"tf32" if dtype == "float32" and not precision else "bf16"}, request
        if name == "alex2_groups2" and dtype == "bfloat16":
            # XLA's only temporaries are the partial sums, which are smaller than x.
            x, _ = ALL_CASES[name].get_operand_types(dtype)
            assert cubin.temporary_bytes < x.size * x.dtype.itemsize
        if "setmaxnreg" in cubin.ptx:
            # A consumer that requests more registers than the thread block was allocated deadlocks.
            producer_registers, consumer_registers = (
                int(re.search(rf"setmaxnreg\.{action}\S+\s+(\d+)", cubin.ptx)[1]) for action in ("dec", "inc")
            )
            assert producer_registers + 3 * consumer_registers <= 4 * cubin.register_count, request


@pytest.mark.skipif(SWEEP_SIZE, reason="a sweep compiles every layer with the default blocks instead")
def test_requests_cover_all_block_sizes():
    compiled = {(family, blocks) for requests in REQUESTS.values() for family, *_, blocks in requests}
    assert compiled == {(family, blocks) for family in FAMILIES for blocks in load_gpu_kernel(family).BLOCKS}


@pytest.mark.parametrize(
    ("shape", "size"),
    [((500, 1000), 3), ((500, 96), 61), ((3, 37, 45), 3)],
    ids=["segments_with_halo", "window_not_unrolled", "odd_row_stride"],
)
def test_uncommon_lrn_code_paths_lower(shape, size):
    x = jax.ShapeDtypeStruct(shape, "bfloat16")
    assert "@mosaic_gpu" in lower_for_cuda(partial(jl.lrn, size=size, axis=1, implementation="pallas_gpu"), x)


def test_machine_code_metrics_meet_targets():
    names = "lrn55_last_forward", "lrn27_first_backward", "res14"
    metrics = {}
    for line in run_python("-m", "benchmarks.machine_code", *names, "--dtypes", "bfloat16", needs_disassembler=True):
        name, *cells = (cell.strip() for cell in line.strip("|").split("|"))
        if name == "Case":
            columns = cells
        elif name in names:
            metrics[name] = dict(zip(columns, cells, strict=True))
    for name, max_instructions in zip(names, (25, 45), strict=False):
        assert float(metrics[name]["Instructions per element"]) <= max_instructions
        assert int(metrics[name]["Registers"]) <= 128
        assert metrics[name]["Bytes per access"] == ("16" if "last" in name else "2")
    assert metrics["res14"]["MMA dtype"] == "bf16"
    assert metrics["res14"]["Loads overlap"] == "yes"
    assert float(metrics["res14"]["Copies"]) < 0.01


@pytest.mark.parametrize("name", ["res14", "res7"])
def test_dense_arithmetic_intensity_is_at_least_80(name):
    assert machine_code.compute_arithmetic_intensity(machine_code.make_descriptor(ALL_CASES[name], "bfloat16")) >= 80


@pytest.mark.parametrize("dtype", DTYPES)
def test_dense_mac_ratio_is_bounded_for_all_batch_sizes(dtype):
    for name, case in FAMILIES["dense"].items():
        for batch_size in range(8, 70):
            conv = machine_code.make_descriptor(case._replace(batch_size=batch_size), dtype)
            assert machine_code.compute_mac_ratio(conv) <= 1.3, (name, batch_size)
