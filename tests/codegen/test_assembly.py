"""The kernels cross-compile for each CPU model, and their microkernels do not spill registers."""

import dataclasses
import re
from functools import cache
from unittest import mock

import pytest
from cpu_cases import CASES
from cpu_harness import generate_programs
from support.cpu_configs import requires_kernels

from jaxlayers._codegen import compiler
from jaxlayers._codegen.cpu_info import CpuInfo

pytestmark = requires_kernels

CPU_MODELS = {
    "AVX2": CpuInfo("x86_64-unknown-linux-gnu", "haswell", "", lane_count=8, register_count=16, thread_count=3),
    "AVX-512": CpuInfo(
        "x86_64-unknown-linux-gnu", "skylake-avx512", "", lane_count=16, register_count=32, thread_count=3
    ),
    "AArch64": CpuInfo(
        "aarch64-unknown-linux-gnu", "generic", "+neon", lane_count=4, register_count=32, thread_count=3
    ),
}
# One case and its passes for each kind of kernel.
CONV_CASES = {
    "vectorized over outputs": "dx",
    "vectorized over groups": "dw",
    "vectorized over blocks and inputs": "y dw",
    "depthwise unpacked": "y dw",
    "winograd": "y dw",
}
OTHER_CASES = {"lrn on an inner axis": "dx", "max": "dx", "separable mean, channels first": "y"}
KNOWN_SPILLS = [("depthwise unpacked", "AVX2"), ("depthwise unpacked", "AVX-512")]

LOOP = re.compile(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\t(?:j\w+|b\.\w+|cbn?z)\t.*\1$", re.MULTILINE)
MULTIPLY_ADD = re.compile(r"\t(vfmadd|fmla)")
OTHER_ARITHMETIC = re.compile(r"\t(v(add|sub|mul|fnmadd|fmsub)|f(add|sub|mul|mls|neg))")
VECTOR_ON_STACK = re.compile(r"\tv.*\(%rsp\).*|\t(?:ld|st)\w+\tq.*\[sp.*")
CALL = re.compile(r"\t(?:callq?|blr?)\t.*")


@cache
def compile_to_assembly(name, cpu_model):
    """Returns the assembly of each pass of the case `name`, compiled for `cpu_model`."""
    cpu_info, case = CPU_MODELS[cpu_model], dataclasses.replace(CASES[name], passes=(CONV_CASES | OTHER_CASES)[name])
    with mock.patch("jaxlayers._dispatch.target.detect_cpu_info", return_value=cpu_info):
        programs = generate_programs(case)
    return [
        compiler.get_target_machine(cpu_info).emit_assembly(compiler.optimize_module(program.text, cpu_info))
        for program in programs
    ]


def find_microkernel_loops(text):
    """Returns the innermost loops whose only arithmetic is multiply-adds."""
    return [body for _, body in LOOP.findall(text) if MULTIPLY_ADD.search(body) and not OTHER_ARITHMETIC.search(body)]


@pytest.mark.parametrize("cpu_model", CPU_MODELS)
@pytest.mark.parametrize("name", CONV_CASES | OTHER_CASES)
def test_kernel_uses_full_vector_width_and_no_library_calls(name, cpu_model):
    """LLVM lowers an unsupported operation, such as a float16 conversion, to a library call that may not resolve."""
    for text in compile_to_assembly(name, cpu_model):
        assert {"AVX2": "%ymm", "AVX-512": "%zmm", "AArch64": ".4s"}[cpu_model] in text
        assert len(CALL.findall(text)) == 1  # the handler calls the runtime


@pytest.mark.parametrize("cpu_model", CPU_MODELS)
@pytest.mark.parametrize("name", CONV_CASES)
def test_microkernel_does_not_spill(name, cpu_model, request):
    if (name, cpu_model) in KNOWN_SPILLS:
        reason = "LLVM hoists every row's load above the multiply-adds"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    for text in compile_to_assembly(name, cpu_model):
        loops = find_microkernel_loops(text)
        assert loops
        assert VECTOR_ON_STACK.findall("".join(loops)) == []
