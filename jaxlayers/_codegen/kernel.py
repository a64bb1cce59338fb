"""Generates a kernel's LLVM module, and calls it from a JAX program."""

import contextlib
import gc
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct
from llvmlite import ir

from jaxlayers._codegen import compiler, runtime
from jaxlayers._codegen.control_flow import define_constant, when
from jaxlayers._codegen.cost_model import MAX_SCRATCH_BYTES
from jaxlayers._codegen.cpu_info import CpuInfo
from jaxlayers._codegen.emitter import INT64, POINTER, emit_function, get_builder
from jaxlayers._codegen.memory import FLOAT32, Ref, open_scratch_scope
from jaxlayers._codegen.shapes import CACHE_LINE_BYTES, FLOAT_BYTES
from jaxlayers._codegen.values import Index

HANDLER = "handler"


class Phase(NamedTuple):
    """Tasks that may run in any order and in parallel. They start once the previous phase has finished."""

    task_count: int
    emit_task: Callable[..., None]  # takes the task index, and a `Ref` to each input, each result and the shared memory


class Kernel(NamedTuple):
    phases: Sequence[Phase]
    results: Sequence[ShapeDtypeStruct]
    shared_bytes: int = 0  # the float32 memory through which a phase passes data to later ones


class KernelModule(NamedTuple):
    text: str  # LLVM IR
    results: list[ShapeDtypeStruct]  # the kernel's results, then the shared memory and the threads' scratch

    @property
    def name(self) -> str:
        """The FFI target. It depends on the code alone, so JAX's persistent cache can keep a program that calls it."""
        return f"jaxlayers_{hashlib.sha256(self.text.encode()).hexdigest()[:32]}"


def call_kernel(kernel: Kernel, cpu: CpuInfo, *inputs: Array) -> list[Array]:
    """Compiles `kernel` and returns its results for `inputs`. Call it from a CPU lowering rule."""
    with _pause_garbage_collector():
        module = generate_module(kernel, cpu, inputs)
    compiler.register_handler(module.name, module.text, HANDLER, cpu)
    return list(jax.ffi.ffi_call(module.name, module.results)(*inputs)[: len(kernel.results)])


@contextlib.contextmanager
def _pause_garbage_collector() -> Iterator[None]:
    """A module is many small objects. Surviving one collection, they would soon trigger one of the whole heap."""
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def generate_module(kernel: Kernel, cpu: CpuInfo, inputs: Sequence[Array | ShapeDtypeStruct]) -> KernelModule:
    module = ir.Module(f"{cpu.model} {cpu.lane_count}")
    results = [*kernel.results, ShapeDtypeStruct((max(kernel.shared_bytes, CACHE_LINE_BYTES) // FLOAT_BYTES,), FLOAT32)]
    *phase_starts, task_count = [0, *itertools.accumulate(phase.task_count for phase in kernel.phases)]
    run_task = ir.Function(module, runtime.TASK_TYPE, "run_task")
    run_task.linkage = "internal"
    with emit_function(run_task, cpu.lane_count) as emitter:
        index_argument, buffers, emitter.scratch = run_task.args
        task_index = Index(index_argument)
        for phase, start in zip(kernel.phases, phase_starts, strict=True):
            with when((task_index > start - 1) & (task_index < start + phase.task_count)), open_scratch_scope():
                refs = (_load_buffer(buffers, index, array.dtype) for index, array in enumerate([*inputs, *results]))
                phase.emit_task(task_index - start, *refs)
        get_builder().ret_void()
    scratch_bytes = max(emitter.peak_scratch_bytes, CACHE_LINE_BYTES)
    max_task_count = max(phase.task_count for phase in kernel.phases)
    thread_count = max(1, min(cpu.thread_count, max_task_count, MAX_SCRATCH_BYTES // scratch_bytes))
    results.append(ShapeDtypeStruct((thread_count, scratch_bytes // FLOAT_BYTES), FLOAT32))
    assert len(inputs) + len(results) <= runtime.MAX_BUFFERS
    result_bytes = tuple(math.prod(result.shape) * result.dtype.itemsize for result in results)
    _add_handler(run_task, runtime.Schedule(thread_count, scratch_bytes, task_count, tuple(phase_starts), result_bytes))
    return KernelModule(str(module), results)


def _load_buffer(buffers: ir.Value, index: int, dtype: np.dtype) -> Ref:
    address = get_builder().gep(buffers, [INT64(index)], source_etype=POINTER)
    return Ref(get_builder().load(address, typ=POINTER), dtype)


def _add_handler(run_task: ir.Function, schedule: runtime.Schedule) -> None:
    module = run_task.module
    schedule_constant = define_constant(module, "schedule", bytes(schedule))
    entry = ir.Function(module, runtime.ENTRY_TYPE, runtime.ENTRY)
    handler = ir.Function(module, ir.FunctionType(POINTER, [POINTER]), HANDLER)
    with emit_function(handler, lane_count=1):
        get_builder().ret(get_builder().call(entry, [*handler.args, schedule_constant, run_task]))
