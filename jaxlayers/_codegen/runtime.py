"""Runs a kernel's tasks on XLA's thread pool. It is generated once, and every kernel's handler calls it.

The calling thread is one of the workers, and workers claim tasks in order. A worker therefore only waits for tasks
that are already running, so a busy or absent pool cannot cause a deadlock.
"""

import contextlib
import ctypes
import mmap
import time
from collections.abc import Iterator
from ctypes import c_int64, c_void_p
from typing import Any

from llvmlite import ir

from jaxlayers._codegen import ffi, structs
from jaxlayers._codegen.control_flow import Variable, loop, loop_while, when
from jaxlayers._codegen.emitter import INT32, INT64, POINTER, VOID, emit_call, emit_function, get_builder
from jaxlayers._codegen.structs import get_field_address, load_int64, load_pointer, offset_bytes, store_field
from jaxlayers._codegen.values import Condition, Index, Int, clamp, is_equal, maximum, minimum, to_ir, where
from jaxlayers._core.integers import ceil_div

MAX_PHASES, MAX_BUFFERS = 4, 8
ENTRY = "jaxlayers_run"
ENTRY_TYPE = ir.FunctionType(POINTER, [POINTER] * 3)  # takes the call frame, the schedule and the task function
TASK_TYPE = ir.FunctionType(VOID, [INT64, POINTER, POINTER])  # takes the task index, the buffers and the scratch

# XLA's buffers come fresh from malloc, and faulting them in page by page can take as long as a conv.
_HUGE_PAGE_BYTES = 2 << 20
# A worker polls this long before it sleeps. Waking takes tens of microseconds, so a shorter wait is not worth a sleep,
# and a longer one suggests that the other worker has been preempted.
_SPIN_NANOSECONDS = 100_000
# Holds a pthread_mutex_t or a pthread_cond_t. Each takes at most 64 bytes on Linux and macOS.
_PthreadObject = c_int64 * 16


class Schedule(ctypes.Structure):
    """The constant description of a kernel."""

    _fields_ = (
        ("thread_count", c_int64),
        ("scratch_bytes", c_int64),  # each thread's part of the last result
        ("task_count", c_int64),
        ("phase_starts", c_int64 * MAX_PHASES),  # the first task index of each phase, padded with zeros
        ("result_bytes", c_int64 * MAX_BUFFERS),
    )


class _Timespec(ctypes.Structure):
    _fields_ = (("seconds", c_int64), ("nanoseconds", c_int64))


class _Job(ctypes.Structure):
    """The state of one call. It is on the heap, since a worker may start after the call has returned."""

    _fields_ = (
        ("schedule", c_void_p),
        ("run_task", c_void_p),
        ("scratch", c_void_p),
        ("buffers", c_void_p * MAX_BUFFERS),
        ("worker_count", c_int64),
        ("mutex", _PthreadObject),  # these two also keep the counters out of the read-only fields' cache lines
        ("phase_finished", _PthreadObject),
        ("claimed_tasks", c_int64),
        ("finished_tasks", c_int64),
        ("started_workers", c_int64),
        ("exited_workers", c_int64),
    )


def _fetch_and_increment(job: ir.Value, counter: Any) -> Index:
    return Index(get_builder().atomic_rmw("add", get_field_address(job, counter), INT64(1), "acq_rel"))


def _read_nanoseconds() -> Int:
    now = structs.allocate_on_stack(_Timespec)
    emit_call("clock_gettime", INT32, INT32(time.CLOCK_MONOTONIC), now)
    return load_int64(now, _Timespec.seconds) * 1_000_000_000 + load_int64(now, _Timespec.nanoseconds)


@contextlib.contextmanager
def _lock_mutex(job: ir.Value) -> Iterator[None]:
    emit_call("pthread_mutex_lock", INT32, get_field_address(job, _Job.mutex))
    yield
    emit_call("pthread_mutex_unlock", INT32, get_field_address(job, _Job.mutex))


def _wait_for_tasks(job: ir.Value, task_count: Int) -> None:
    """Waits until `task_count`, a phase boundary, have finished. A yield would lose a time slice on a busy machine."""

    def is_pending() -> Condition:
        counter = get_field_address(job, _Job.finished_tasks)
        return Index(get_builder().load_atomic(counter, "acquire", 8, typ=INT64)) < task_count

    with when(is_pending()):
        deadline = _read_nanoseconds() + _SPIN_NANOSECONDS
        with loop_while(is_pending), when(_read_nanoseconds() > deadline), _lock_mutex(job), loop_while(is_pending):
            condition, mutex = get_field_address(job, _Job.phase_finished), get_field_address(job, _Job.mutex)
            emit_call("pthread_cond_wait", INT32, condition, mutex)


def _find_phase(schedule: ir.Value, task_index: Int) -> tuple[Int, Int]:
    """Returns the start and stop of the range of task indices of the phase that holds `task_index`."""
    start: Int = 0
    stop = load_int64(schedule, Schedule.task_count)
    for phase in range(1, MAX_PHASES):
        boundary = load_int64(schedule, Schedule.phase_starts, phase)
        start = where(boundary > task_index, start, maximum(boundary, start))
        stop = where(boundary > task_index, minimum(boundary, stop), stop)
    return start, stop


def _run_tasks(job: ir.Value) -> None:
    schedule, buffers = load_pointer(job, _Job.schedule), get_field_address(job, _Job.buffers)
    scratch_offset = _fetch_and_increment(job, _Job.started_workers) * load_int64(schedule, Schedule.scratch_bytes)
    scratch = offset_bytes(load_pointer(job, _Job.scratch), scratch_offset)
    task_index: Variable[Int] = Variable(_fetch_and_increment(job, _Job.claimed_tasks))
    with loop_while(lambda: task_index.value < load_int64(schedule, Schedule.task_count)):
        phase_start, phase_stop = _find_phase(schedule, task_index.value)
        _wait_for_tasks(job, phase_start)
        structs.call_indirect(load_pointer(job, _Job.run_task), TASK_TYPE, to_ir(task_index.value), buffers, scratch)
        with when(is_equal(_fetch_and_increment(job, _Job.finished_tasks) + 1, phase_stop)), _lock_mutex(job):
            emit_call("pthread_cond_broadcast", INT32, get_field_address(job, _Job.phase_finished))
        task_index.value = _fetch_and_increment(job, _Job.claimed_tasks)


def _count_workers(frame: ir.Value, schedule: ir.Value) -> Int:
    """Returns the schedule's thread count, limited to the size of XLA's pool."""
    worker_count = Variable(load_int64(schedule, Schedule.thread_count))
    with when(worker_count.value > 1):
        output, function = structs.allocate_on_stack(c_int64), ffi.Api.XLA_FFI_ThreadPool_NumThreads
        has_failed = ffi.call_thread_pool(frame, function, ffi.NumThreads, num_threads=output)
        pool_size: Int = Index(get_builder().load(output, typ=INT64))
        worker_count.value = where(has_failed, 1, clamp(pool_size, 1, worker_count.value))
    return worker_count.value


def _create_job(frame: ir.Value, schedule: ir.Value, run_task: ir.Value) -> ir.Value:
    job = emit_call("calloc", POINTER, INT64(1), INT64(ctypes.sizeof(_Job)))
    store_field(job, _Job.schedule, schedule)
    store_field(job, _Job.run_task, run_task)
    store_field(job, _Job.worker_count, to_ir(_count_workers(frame, schedule)))
    emit_call("pthread_mutex_init", INT32, get_field_address(job, _Job.mutex), POINTER(None))
    emit_call("pthread_cond_init", INT32, get_field_address(job, _Job.phase_finished), POINTER(None))
    inputs, results = get_field_address(frame, ffi.CallFrame.args), get_field_address(frame, ffi.CallFrame.rets)
    input_count = load_int64(inputs, ffi.Arguments.size)
    for index in loop(input_count):
        store_field(job, _Job.buffers, ffi.load_buffer_data(load_pointer(inputs, ffi.Arguments.args), index), index)
    for index in loop(load_int64(results, ffi.Results.size)):
        result = ffi.load_buffer_data(load_pointer(results, ffi.Results.rets), index)
        store_field(job, _Job.buffers, result, input_count + index)
        store_field(job, _Job.scratch, result)  # which is the last result
        _advise_huge_pages(result, load_int64(schedule, Schedule.result_bytes, index))
    return job


def _release_job(job: ir.Value) -> None:
    """Frees `job` if this is its last worker."""
    worker_count = load_int64(job, _Job.worker_count)  # another worker may free the job right after the increment
    with when(is_equal(_fetch_and_increment(job, _Job.exited_workers) + 1, worker_count)):
        emit_call("pthread_cond_destroy", INT32, get_field_address(job, _Job.phase_finished))
        emit_call("pthread_mutex_destroy", INT32, get_field_address(job, _Job.mutex))
        emit_call("free", VOID, job)


def _advise_huge_pages(buffer: ir.Value, byte_count: Int) -> None:
    """Advises only the whole pages inside `buffer`, since the advice splits any mapping that it partly covers."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with when(byte_count > _HUGE_PAGE_BYTES):
            address = Index(get_builder().ptrtoint(buffer, INT64))
            start = ceil_div(address, mmap.PAGESIZE) * mmap.PAGESIZE - address
            length = (byte_count - start) // mmap.PAGESIZE * mmap.PAGESIZE
            emit_call("madvise", INT32, offset_bytes(buffer, start), to_ir(length), INT32(mmap.MADV_HUGEPAGE))


def build_runtime_module() -> ir.Module:
    module = ir.Module("runtime")
    worker = ir.Function(module, ir.FunctionType(VOID, [POINTER]), "jaxlayers_worker")
    with emit_function(worker, lane_count=1):
        _run_tasks(*worker.args)
        _release_job(*worker.args)
        get_builder().ret_void()
    entry = ir.Function(module, ENTRY_TYPE, ENTRY)
    with emit_function(entry, lane_count=1):
        frame, schedule, run_task = entry.args
        ffi.handle_metadata_request(frame)
        job, function = _create_job(frame, schedule, run_task), ffi.Api.XLA_FFI_ThreadPool_Schedule
        for _ in loop(load_int64(job, _Job.worker_count) - 1):
            with when(ffi.call_thread_pool(frame, function, ffi.Schedule, task=worker, data=job)):
                _release_job(job)  # on behalf of the worker, which will never start
        _run_tasks(job)
        _wait_for_tasks(job, load_int64(schedule, Schedule.task_count))
        _release_job(job)
        get_builder().ret(POINTER(None))
    return module
