"""Analyzes the GPU kernels statically, from their machine code for an H100 and from their plans. It needs no GPU.

python -m benchmarks.machine_code [CASE...] [--dtypes DTYPE...]

It requires JAX's CUDA plugin, the CUDA toolkit and nvdisasm. docs/gpu_kernels.md defines each metric.
"""

import argparse
import functools
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from tabulate import tabulate

from benchmarks.gpu import cubins
from benchmarks.gpu.cases import CASES, DTYPES, Case, ConvCase, LrnCase
from pallas_kernels.conv_descriptor import ConvDescriptor
from pallas_kernels.gpu.common import WARPGROUP_SIZE
from pallas_kernels.gpu.lrn import grid as lrn_grid
from pallas_kernels.gpu.weight_grad import dense, depthwise, few_channel
from pallas_kernels.gpu.weight_grad.gemm.plan import GemmPlan
from pallas_kernels.gpu.weight_grad.gemm.tile_config import K_TILE_BYTES
from pallas_kernels.tiling import ceil_div

BATCH_SIZES = range(8, 513)
# These shapes cover the LRN code paths that AlexNet's shapes do not.
_EXTRA_LRN_CASES = {
    f"{name}_{pass_name}": LrnCase(image_size, channels, axis, pass_name == "backward")
    for name, image_size, channels, axis in (
        ("lrn56_first", 56, 96, 1),
        ("lrn7_first", 7, 256, 1),
        ("lrn_97_last", 27, 97, -1),
    )
    for pass_name in ("forward", "backward")
}
ALL_CASES: dict[str, Case] = {**CASES, **_EXTRA_LRN_CASES}

Row = dict[str, Any]


def make_descriptor(case: ConvCase, dtype: str) -> ConvDescriptor:
    _, dy = case.get_operand_types(dtype)
    return ConvDescriptor(
        batch_size=case.batch_size,
        input_size=(case.image_size, case.image_size),
        output_size=(dy.shape[1], dy.shape[2]),
        in_channels=case.in_channels,
        out_channels=case.out_channels,
        kernel_size=(case.kernel_size, case.kernel_size),
        stride=(case.stride, case.stride),
        padding=(case.padding, case.padding),
        dilation=(1, 1),
        groups=case.groups,
        dtype=jnp.dtype(dtype),
        highest_precision=False,
    )


def make_default_plan(conv: ConvDescriptor, *, bias: bool = True) -> GemmPlan:
    kernel = dense if few_channel.get_unsupported_reason(conv) else few_channel
    return kernel.make_plan(conv, bias=bias, blocks=next(iter(kernel.BLOCKS)))


def _count_useful_macs(conv: ConvDescriptor) -> int:
    return conv.batch_size * math.prod(conv.output_size) * conv.tap_count * conv.group_in_channels * conv.out_channels


def compute_mac_ratio(conv: ConvDescriptor) -> float:
    """Returns the multiply-accumulates that the kernel issues, divided by those that `conv` requires."""
    plan = make_default_plan(conv)
    macs_per_k_tile = plan.tile.m * plan.tile.n * plan.mma_format.tile_k
    return math.prod(plan.tile_counts) * plan.k_tile_count * macs_per_k_tile / _count_useful_macs(conv)


def compute_arithmetic_intensity(conv: ConvDescriptor) -> float:
    """Returns the FLOPs that `conv` requires per byte that the kernel loads into shared memory."""
    plan = make_default_plan(conv)
    bytes_per_k_tile = (plan.tile.lhs.tile_channels + plan.tile.rhs.tile_channels) * K_TILE_BYTES
    return 2 * _count_useful_macs(conv) / (math.prod(plan.tile_counts) * plan.k_tile_count * bytes_per_k_tile)


def _compile_case(case: Case, dtype: str) -> tuple[cubins.Cubin, list[str]]:
    function = functools.partial(case.run_pass, "pallas_gpu")
    cubin = cubins.compile_kernel("sm_90a", function, case.get_operand_types(dtype))
    return cubin, cubins.disassemble_kernel(cubin)


def _get_min_access_bytes(sass: Sequence[str]) -> int:
    """Returns the bytes per thread of the narrowest global-memory load or store in `sass`."""
    widths = re.findall(r"\b(?:LD|ST)G?\.E(?:\.[US]?(\d+))?", "\n".join(sass))
    return min(int(bits or 32) for bits in widths) // 8


def _find_loops(sass: Sequence[str]) -> Iterator[str]:
    for end, instruction in enumerate(sass):
        target = re.search(r"BRA .*\((\.L_\w+)\)", instruction)
        if target and (start := sass.index(f"{target[1]}:")) < end:
            yield "\n".join(sass[start:end])


def _is_mainloop_pipelined(sass: Sequence[str]) -> bool:
    """Returns whether the wgmma loop in `sass` issues no TMA load and never waits for all of its wgmmas."""
    mainloop = min((loop for loop in _find_loops(sass) if "HGMMA" in loop), key=len)
    return "UTMALDG" not in mainloop and "DEPBAR.LE gsb0, 0x0" not in mainloop


def compute_lrn_metrics(case: LrnCase, dtype: str) -> Row:
    with mock.patch.object(lrn_grid, "launch_over_blocks", wraps=lrn_grid.launch_over_blocks) as launch_spy:
        cubin, sass = _compile_case(case, dtype)
    _, (array, *_), block_shape, *_ = launch_spy.call_args.args
    thread_count = WARPGROUP_SIZE * math.prod(map(ceil_div, array.shape, block_shape))
    instruction_count = sum(not line.startswith((".L_", "NOP")) for line in sass)
    return {
        "Bytes per access": _get_min_access_bytes(sass),
        "Registers": cubin.register_count,
        "Instructions per element": f"{instruction_count * thread_count / array.size:.1f}",
    }


def compute_gemm_metrics(case: ConvCase, dtype: str) -> Row:
    cubin, sass = _compile_case(case, dtype)
    conv = make_descriptor(case, dtype)
    plan = make_default_plan(conv)
    program_count = math.prod(plan.tile_counts) * ceil_div(plan.k_tile_count, plan.choose_split_length())
    partial_sum_bytes = program_count * plan.tile.m * plan.tile.n * jnp.dtype(jnp.float32).itemsize
    operand_bytes = sum(operand.size for operand in case.get_operand_types(dtype)) * conv.dtype.itemsize
    mac_ratios = (compute_mac_ratio(make_descriptor(case._replace(batch_size=size), dtype)) for size in BATCH_SIZES)
    return {
        "Tile": f"{plan.tile.m} x {plan.tile.n}",
        "MMA dtype": ", ".join(sorted(set(re.findall(r"HGMMA\.\w+\.F32\.(\w+)", "\n".join(sass))))).lower(),
        "Loads overlap": "yes" if _is_mainloop_pipelined(sass) else "no",
        "FLOP per byte": f"{compute_arithmetic_intensity(conv):.0f}",
        "MAC ratio": f"{compute_mac_ratio(conv):.2f}",
        "Max MAC ratio": f"{max(mac_ratios):.2f}",
        "Copies": f"{(cubin.temporary_bytes - partial_sum_bytes) / operand_bytes:.2f}",
        "Partial sums": f"{partial_sum_bytes / operand_bytes:.2f}",
    }


def _compute_metrics(case: Case, dtype: str) -> tuple[str, Row]:
    if isinstance(case, LrnCase):
        return "LRN", compute_lrn_metrics(case, dtype)
    if depthwise.get_unsupported_reason(make_descriptor(case, dtype)) is None:
        return "Depthwise", {"Registers": _compile_case(case, dtype)[0].register_count}
    return "Tensor cores", compute_gemm_metrics(case, dtype)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all of: {', '.join(ALL_CASES)}")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    arguments = parser.parse_args()
    names, dtypes = dict.fromkeys(arguments.cases or ALL_CASES), dict.fromkeys(arguments.dtypes)
    if unknown_names := names.keys() - ALL_CASES.keys():
        parser.error(f"no such case: {', '.join(unknown_names)}")
    if message := cubins.find_missing_dependency(needs_disassembler=True):
        sys.exit(message)
    os.environ.update(cubins.ENVIRONMENT)
    jax.config.update("jax_platforms", "cpu")
    tables: dict[str, list[Row]] = {}
    for name in names:
        metrics_by_dtype = [_compute_metrics(ALL_CASES[name], dtype) for dtype in dtypes]
        title, first_row = metrics_by_dtype[0]
        cells = {column: " / ".join(str(row[column]) for _, row in metrics_by_dtype) for column in first_row}
        tables.setdefault(title, []).append({"Case": name, **cells})
    for title, rows in tables.items():
        table = tabulate(rows, "keys", "github", disable_numparse=True)
        print(f"{title}, in {' / '.join(dtypes)}\n\n{table}\n")


if __name__ == "__main__":
    main()
