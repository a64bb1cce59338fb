"""Wraps generated CPU kernels as implementations."""

from collections.abc import Callable

from jax import Array

from jaxlayers._codegen.cpu_info import CpuInfo
from jaxlayers._dispatch.descriptor import ArrayType, OpDescriptor
from jaxlayers._dispatch.implementation import Implementation
from jaxlayers._dispatch.target import Target

_DTYPES = ("float32", "bfloat16", "float16")
# In multiply-adds. XLA does less in tens of microseconds, so a kernel would not amortise its compile time.
_MIN_WORK = 1 << 17
# In multiply-adds, about 20 microseconds. A thread with less work would not amortise the time that it takes to wake.
_MIN_WORK_PER_THREAD = 1 << 20
_FMAS_PER_CYCLE = 2


def make_cpu_implementation[T: OpDescriptor](
    name: str,
    run: Callable[..., list[Array]],
    estimate_cycles: Callable[[T, CpuInfo], float] | None = None,
    *,
    estimate_work: Callable[[T], int],
    check_support: Callable[[T, CpuInfo], str | None] = lambda op, cpu: None,
    is_profitable: Callable[[T], bool] = lambda op: True,
) -> Implementation[T]:
    """`run(op, cpu, *operands)` takes and returns arrays in memory order. `estimate_work` counts multiply-adds."""

    def get_cpu_info(op: T, target: Target) -> CpuInfo:
        cpu = target.cpu_info
        assert cpu is not None, "the support check rejects a target with no CpuInfo"
        return cpu._replace(thread_count=max(min(estimate_work(op) // _MIN_WORK_PER_THREAD, cpu.thread_count), 1))

    def run_kernel(op: T, target: Target, *operands: Array) -> list[Array]:
        results = run(op, get_cpu_info(op, target), *map(ArrayType.to_memory_order, op.operands, operands))
        return list(map(ArrayType.from_memory_order, op.results, results))

    def check_kernel_support(op: T, target: Target) -> str | None:
        if target.is_portable:
            return "is compiled for this process's CPU back end, and cannot be exported or offloaded by compute_on"
        if not op.is_static:
            return "needs every size to be known, not symbolic"
        for array in (*op.operands, *op.results):
            if array.dtype.name not in _DTYPES:
                return f"takes float32, bfloat16 and float16, not {array.dtype}"
        if target.cpu_info is None:
            return "needs Linux or macOS, a CPU with AVX2 or NEON, and JAXLAYERS_CPU_KERNELS not to be 0"
        return check_support(op, get_cpu_info(op, target))

    def estimate_cost(op: T, target: Target) -> float:
        if estimate_cycles is None:
            return estimate_work(op)
        cpu = get_cpu_info(op, target)
        return estimate_cycles(op, cpu) * cpu.thread_count * _FMAS_PER_CYCLE * cpu.lane_count

    return Implementation(
        name=name,
        run=run_kernel,
        estimate_cost=estimate_cost,
        check_support=check_kernel_support,
        is_automatic=lambda op, target: op.is_static and estimate_work(op) >= _MIN_WORK and is_profitable(op),
        is_preferred=True,
        platform="cpu",
        needs_one_device=True,
    )
