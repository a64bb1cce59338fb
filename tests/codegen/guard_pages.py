"""Runs generated kernels on buffers surrounded by inaccessible guard pages.

An out-of-bounds access kills the process, so the tests run this file as a script. Each line of stdin is the name of a
case or the seed of a random one. Each reply on stdout is a line of JSON: null, or the traceback.
"""

import ctypes
import faulthandler
import json
import math
import mmap
import sys
import traceback
from ctypes import CFUNCTYPE, c_void_p
from unittest import mock

import jax
import numpy as np
from cpu_cases import CASES
from random_cases import draw_random_case
from support import oracles
from support.arrays import assert_close, jit_unoptimized

from jaxlayers._codegen import compiler, ffi, kernel

# Larger than any array here, so that a wrong stride also faults. It consumes only address space.
GUARD_BYTES = 64 << 20
PROT_NONE = 0
# Fill bytes that form a NaN and a large number in every dtype. Winograd's recomputation would hide a stray NaN.
NAN_BYTE, LARGE_BYTE = 0xFF, 0x7B
# Each fill byte with each buffer alignment. Each variant also has a different thread pool.
VARIANTS = [
    {"fill_byte": NAN_BYTE, "at_end": False, "pool_size": None, "accepts_tasks": False},
    {"fill_byte": NAN_BYTE, "at_end": True, "pool_size": 128, "accepts_tasks": True},
    {"fill_byte": LARGE_BYTE, "at_end": False, "pool_size": 128, "accepts_tasks": False},
    {"fill_byte": LARGE_BYTE, "at_end": True, "pool_size": 2, "accepts_tasks": True},
]

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = c_void_p, ctypes.c_size_t, ctypes.c_int


class GuardedArray:
    """An array that starts or ends at a guard page. All its pages are initialised with `fill_byte`."""

    def __init__(self, array_type, at_end, fill_byte):
        size = math.prod(array_type.shape) * array_type.dtype.itemsize
        mapped_size = size + -size % mmap.PAGESIZE
        memory = mmap.mmap(-1, mapped_size + 2 * GUARD_BYTES, mmap.MAP_PRIVATE)
        mapping = np.frombuffer(memory, np.uint8)
        assert _mprotect(mapping.ctypes.data, mapping.size, PROT_NONE) == 0
        self._pages = mapping[GUARD_BYTES:-GUARD_BYTES]
        self.set_protection(mmap.PROT_READ | mmap.PROT_WRITE)
        self._pages[:] = fill_byte
        offset = mapped_size - size if at_end else 0
        self.array = self._pages[offset:][:size].view(array_type.dtype).reshape(array_type.shape)

    def set_protection(self, protection):
        assert _mprotect(self._pages.ctypes.data, self._pages.size, protection) == 0


def call_handler(handler, inputs, results, pool_size, accepts_tasks):
    """Calls `handler` as XLA does, with no thread pool if `pool_size` is None.

    Returns the worker tasks that it tried to schedule, none of which has started.
    """
    worker_tasks, reported_errors, destroyed_errors = [], [], []

    def report_error():
        reported_errors.append(len(reported_errors) + 1)  # an opaque, non-null handle
        return reported_errors[-1]

    @CFUNCTYPE(c_void_p, ctypes.POINTER(ffi.Schedule))
    def schedule_task(request):
        worker_tasks.append((request[0].task, request[0].data))
        return None if accepts_tasks else report_error()

    @CFUNCTYPE(c_void_p, ctypes.POINTER(ffi.NumThreads))
    def count_threads(request):
        if pool_size is None:
            return report_error()
        ctypes.c_int64.from_address(request[0].num_threads).value = pool_size
        return None

    @CFUNCTYPE(None, ctypes.POINTER(ffi.DestroyError))
    def destroy_error(request):
        destroyed_errors.append(request[0].error)

    buffers = [ffi.Buffer(data=guarded.array.ctypes.data) for guarded in (*inputs, *results)]
    addresses = np.array([ctypes.addressof(buffer) for buffer in buffers], np.uintp)
    api = ffi.Api(
        XLA_FFI_ThreadPool_Schedule=ctypes.cast(schedule_task, c_void_p),
        XLA_FFI_ThreadPool_NumThreads=ctypes.cast(count_threads, c_void_p),
        XLA_FFI_Error_Destroy=ctypes.cast(destroy_error, c_void_p),
    )
    frame = ffi.CallFrame(
        api=ctypes.addressof(api),
        args=ffi.Arguments(size=len(inputs), args=addresses.ctypes.data),
        rets=ffi.Results(size=len(results), rets=addresses[len(inputs) :].ctypes.data),
    )
    assert CFUNCTYPE(c_void_p, c_void_p)(handler)(ctypes.addressof(frame)) is None
    assert destroyed_errors == reported_errors
    return worker_tasks


def run_guarded(handler, program, arrays, at_end, fill_byte, pool_size, accepts_tasks):
    """Runs all tasks on the calling thread with one thread's scratch, so that using another thread's faults too."""
    *types, scratch = program.results
    inputs = [GuardedArray(array, at_end, fill_byte) for array in arrays]
    results = [GuardedArray(buffer, at_end, fill_byte) for buffer in (*types, scratch.update(shape=scratch.shape[1:]))]
    for guarded, array in zip(inputs, arrays, strict=True):
        guarded.array[...] = array
        guarded.set_protection(mmap.PROT_READ)
    worker_tasks = call_handler(handler, inputs, results, pool_size, accepts_tasks)
    assert len(worker_tasks) + 1 == min(scratch.shape[0], pool_size or 1), "each thread needs scratch and a pool thread"
    values = [buffer.array.copy() for buffer in results[:-2]]
    for buffer in (*inputs, *results):
        buffer.set_protection(PROT_NONE)
    for task, data in worker_tasks if accepts_tasks else []:  # a busy pool starts them after XLA frees the buffers
        CFUNCTYPE(None, c_void_p)(task)(data)
    return values


_handlers = {}


def call_guarded(kernel_spec, cpu_info, *inputs):
    """Replaces `kernel.call_kernel`, running the kernel in each of VARIANTS."""
    program = kernel.generate_module(kernel_spec, cpu_info, inputs)
    if program.name not in _handlers:
        _handlers[program.name] = compiler.load_function(program.name, program.text, kernel.HANDLER, cpu_info)

    def run_variants(*arrays):
        first, *others = (
            run_guarded(_handlers[program.name], program, list(map(np.asarray, arrays)), **variant)
            for variant in VARIANTS
        )
        for other in others:
            np.testing.assert_equal(
                _cast_to_float32(other), _cast_to_float32(first), "results depend on uninitialised memory"
            )
        return first

    return jax.pure_callback(run_variants, list(kernel_spec.results), *inputs)


def _cast_to_float32(arrays):
    return [array.astype(np.float32) for array in arrays]


def check_case(case):
    arguments = case.make_arguments()
    with case.override_environment(), mock.patch.object(kernel, "call_kernel", side_effect=call_guarded) as call:
        actual = jit_unoptimized(case.make_function())(*arguments)
    if case in CASES.values():  # a random conv may read only padding and need no kernel
        assert call.call_count == case.kernel_count
    assert_close(actual, jit_unoptimized(case.make_function(oracles))(*_cast_to_float32(arguments)))


def main():
    faulthandler.enable()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # avoids a deadlock in callbacks
    for count, line in enumerate(sys.stdin, 1):
        name = line.strip()
        try:
            check_case(CASES[name] if name in CASES else draw_random_case(int(name)))
            print(json.dumps(None), flush=True)
        except Exception:
            print(json.dumps(traceback.format_exc()), flush=True)
        if count % 100 == 0:
            jax.clear_caches()  # stay below the process's limit on memory mappings


if __name__ == "__main__":
    main()
