"""Hardware constants, the dtype check and the `pallas_call` wrapper that all TPU kernels share."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

LANES = 128
SUBLANES = 8
VMEM_BUDGET_BYTES = 12 * 2**20
"""The VMEM available for blocks and temporaries. A v4 core has 16 MiB, which is also the default limit on v5e."""


def get_vreg_rows(dtype: np.dtype) -> int:
    """Returns the rows of `dtype` in one vector register (vreg). Blocks of whole vregs need no relayout."""
    return SUBLANES * 4 // dtype.itemsize


def get_dtype_unsupported_reason(dtype: np.dtype) -> str | None:
    return None if dtype.name in ("float32", "bfloat16") else f"supports only float32 and bfloat16, not {dtype.name}"


def launch_kernel(
    kernel: Callable[..., None],
    operands: Sequence[Any],
    outputs: Sequence[tuple[Sequence[int], Any]],
    *,
    dimension_semantics: Sequence[Any],
    **call_options: Any,
) -> Sequence[jax.Array]:
    """Runs `kernel` on `operands` with `pl.pallas_call`. `outputs` gives the (shape, dtype) of each result."""
    # Inside `shard_map`, each output must declare that it varies over the same mesh axes as the operands.
    axis_type = jax.typeof(jax.tree.leaves(operands)[0]).manual_axis_type
    output_types = [jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=axis_type) for shape, dtype in outputs]
    compiler_params = pltpu.CompilerParams(dimension_semantics=dimension_semantics)
    # With x64 enabled, loop counters and Python ints would be traced as int64, which Mosaic does not support.
    with jax.enable_x64(False):
        return pl.pallas_call(kernel, output_types, compiler_params=compiler_params, **call_options)(*operands)
