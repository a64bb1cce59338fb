"""Reports how each conv layer's work is partitioned among many threads, from the kernel plans and without timing."""

import math
import os
from collections.abc import Sequence
from typing import cast
from unittest import mock

import jax

from benchmarks.harness import cli, conv_passes, timing
from benchmarks.harness.conv_layers import LAYERS, TRANSPOSED_LAYERS, ConvLayer
from jaxlayers._codegen import cpu_info, kernel
from jaxlayers._dispatch.registry import Selection, record_selections
from jaxlayers._ops.conv.cpu.implementations import plan_direct, plan_winograd
from jaxlayers._ops.conv.descriptor import ConvDescriptor

_THREAD_COUNTS = (16, 64)
_BALANCE_THRESHOLD = 0.75


def _record_dispatches(layer: ConvLayer) -> list[Selection]:
    """Returns the dispatch decision for each pass of `layer`. Generated kernels are disabled so that none compiles."""
    arrays = [jax.ShapeDtypeStruct(shape, "float32") for shape in layer.operand_shapes]
    with mock.patch.dict(os.environ, JAXLAYERS_CPU_KERNELS="0"), record_selections() as dispatches:
        jax.jit(conv_passes.make_jaxlayers_pass(layer, "all")).lower(*arrays)
    return dispatches


def _describe_plan(dispatch: Selection, thread_count: int) -> timing.Row:
    with mock.patch.object(cpu_info, "count_pool_threads", return_value=thread_count):
        name = dispatch.registry.select_by_heuristic(dispatch.descriptor, dispatch.target).name
        cpu = dispatch.target.cpu_info
    if cpu is None or name not in ("cpu", "cpu_winograd"):
        return {"Implementation": name}
    conv = cast(ConvDescriptor, dispatch.descriptor)
    plan = (plan_direct if name == "cpu" else plan_winograd)(conv, cpu)
    estimate, planned_kernel = plan.estimate_cost(), plan.build_kernel()
    operands = [operand.memory_type for operand in conv.operands]
    shared, scratch = kernel.generate_module(planned_kernel, cpu, operands).results[-2:]
    return {
        "Implementation": name,
        "Tasks": " + ".join(str(phase.task_count) for phase in planned_kernel.phases),
        "Threads used": scratch.shape[0],
        "Balance": estimate.total_cycles / thread_count / estimate.wall_cycles,
        "Workspace, MB": sum(math.prod(buffer.shape) * buffer.dtype.itemsize for buffer in (shared, scratch)) / 1e6,
    }


def _print_summary(rows: Sequence[timing.Row]) -> None:
    kernel_rows = [row for row in rows if "Balance" in row]
    print(f"Passes on generated kernels: {len(kernel_rows)} of {len(rows)}")
    if not kernel_rows:
        return
    balanced_count = sum(row["Balance"] >= _BALANCE_THRESHOLD for row in kernel_rows)
    print(f"With a balance of {_BALANCE_THRESHOLD} or more: {balanced_count}")
    worst_row = min(kernel_rows, key=lambda row: row["Balance"])
    print(f"Lowest balance: {worst_row['Balance']:.2f} ({worst_row['Layer']}, {worst_row['Pass']})")
    fraction, layer, pass_name = max((row["Workspace / bound"], row["Layer"], row["Pass"]) for row in kernel_rows)
    print(f"Largest workspace: {fraction:.2f} of the bound, 64 MB plus twice the weights ({layer}, {pass_name})")


def main() -> None:
    layers = LAYERS | TRANSPOSED_LAYERS
    tables: dict[int, list[timing.Row]] = {thread_count: [] for thread_count in _THREAD_COUNTS}
    for name in cli.track_progress(cli.create_parser(__doc__, layers).parse_args().only):
        for dispatch in _record_dispatches(layers[name]):
            for thread_count, rows in tables.items():
                row = {"Layer": name, "Pass": dispatch.descriptor.pass_name, **_describe_plan(dispatch, thread_count)}
                if "Workspace, MB" in row:
                    row["Workspace / bound"] = row["Workspace, MB"] / layers[name].workspace_bound_mb
                rows.append(row)
    for thread_count, rows in tables.items():
        cli.print_table(f"Plans for {thread_count} threads, estimated without timing", rows, ["Balance"])
        _print_summary(rows)


if __name__ == "__main__":
    main()
