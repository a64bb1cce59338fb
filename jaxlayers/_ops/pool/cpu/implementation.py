"""The "cpu" implementation of pooling. Kernels are imported on first use, because they import llvmlite."""

import functools
import math
from collections.abc import Callable

from jax import Array

from jaxlayers._codegen.cpu_info import CpuInfo
from jaxlayers._dispatch.cpu import make_cpu_implementation
from jaxlayers._ops.pool.descriptor import PoolDescriptor

_WORK_PER_ELEMENT = 32  # the time per element of x, in multiply-adds


@functools.lru_cache(maxsize=256)  # the support check and the lowering both need the block search
def _select_kernel(pool: PoolDescriptor, cpu: CpuInfo) -> Callable[..., Array] | None:
    """Returns the function that runs `pool`, or None if its window does not fit in scratch memory."""
    from jaxlayers._ops.pool.cpu import blocked_pool, global_pool, row_pool

    if global_pool.is_supported(pool, cpu):
        return global_pool.GlobalPool(pool, cpu).call_kernel
    if row_pool.is_supported(pool, cpu):
        return row_pool.RowPool(pool, cpu).call_kernel
    blocked = blocked_pool.BlockedPool(pool, cpu)
    return blocked.call_kernel if blocked.is_within_scratch_limit() else None


def _run_pool(pool: PoolDescriptor, cpu: CpuInfo, *operands: Array) -> list[Array]:
    call_kernel = _select_kernel(pool, cpu)
    assert call_kernel is not None, f"window={pool.window} should have failed the support check"
    return [call_kernel(*operands)]


def _get_unsupported_reason(pool: PoolDescriptor, cpu: CpuInfo) -> str | None:
    return None if _select_kernel(pool, cpu) else f"needs a smaller window than {pool.window} to fit its workspace"


CPU = make_cpu_implementation(
    "cpu",
    _run_pool,
    estimate_work=lambda pool: _WORK_PER_ELEMENT * math.prod(pool.x.shape),
    check_support=_get_unsupported_reason,
)
