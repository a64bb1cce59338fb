"""Single-pass LRN on GPU. It uses ordinary loads rather than TMA, so it supports any row stride, on sm_80 and later.

`register_kernel` handles channels-first arrays with a small window, and `smem_kernel` handles all other cases.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.gpu.common import get_gpu_unsupported_reason
from pallas_kernels.gpu.lrn import register_kernel, smem_kernel
from pallas_kernels.gpu.lrn.grid import LrnDescriptor
from pallas_kernels.window_sums import Formula, get_halo_size, get_window_radius

BLOCKS: Mapping[str, int] = {"medium": 16, "large": 24, "small": 8}
"""The elements per thread, where the shape allows a choice. Larger values hide memory latency better."""


def _approximate_power(base: jax.Array, exponent: float) -> jax.Array:
    """Computes `base ** exponent` in 3 instructions, where two roots take 10. The error grows with log(`base`)."""
    return jnp.exp2(exponent * jnp.log2(base))


def _make_descriptor(formula: Formula, operand_count: int, shape: Sequence[int], dtype: np.dtype) -> LrnDescriptor:
    outer_size, channel_count, inner_size = shape
    halo, radius = get_halo_size(formula, operand_count, channel_count), get_window_radius(formula, operand_count)
    return LrnDescriptor(outer_size, channel_count, inner_size, np.dtype(dtype).itemsize, halo, radius)


def get_unsupported_reason(formula: Formula, operand_count: int, shape: Sequence[int], dtype: np.dtype) -> str | None:
    lrn = _make_descriptor(formula, operand_count, shape, dtype)
    reason = get_gpu_unsupported_reason(dtype, math.prod(shape), needs_wgmma=False)
    return reason or smem_kernel.get_unsupported_reason(lrn)


def compute_lrn(formula: Formula, *arrays: jax.Array, blocks: str = "medium") -> jax.Array:
    """Evaluates `formula(window_sum, *arrays)` in float32, for non-empty `arrays` of shape (outer, channels, inner)."""
    lrn = _make_descriptor(formula, len(arrays), arrays[0].shape, arrays[0].dtype)
    kernel = register_kernel if register_kernel.is_supported(lrn) else smem_kernel
    return kernel.compute_lrn(partial(formula, power=_approximate_power), arrays, lrn, BLOCKS[blocks])
