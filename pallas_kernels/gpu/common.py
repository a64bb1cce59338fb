"""Hardware constants and support checks that all GPU kernels share."""

import math
from typing import Any

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.conv_descriptor import ConvDescriptor

WARPGROUP_SIZE = 128
"""The CUDA threads per Pallas thread. The size of an array in registers is a multiple of this."""

WARP_SIZE = 32

MAX_VECTOR_BYTES = 16
"""The widest load or store of one thread. Its address must be a multiple of this, as must TMA strides."""

SM_COUNT = 132
"""The SM count of an H100. Reductions are split for it on every GPU, so summation order depends only on the shape."""


def store_unoptimized(ref: Any, values: jax.Array) -> None:
    """Stores `values` to `ref` in any access pattern. Where JAX has `plgpu.store`, assignment rejects slow patterns."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, values, optimized=False)
    else:
        ref[...] = values


def get_gpu_unsupported_reason(dtype: np.dtype, element_count: int, *, needs_wgmma: bool) -> str | None:
    if dtype.name not in ("float32", "bfloat16", "float16"):
        return f"supports only float32, bfloat16 and float16, not {dtype.name}"
    if element_count >= 2**31 - 2**16:
        return f"uses 32-bit indices, which cannot address an array of {element_count} elements"
    # With no GPU attached, Pallas compiles for Hopper.
    capability = getattr(jax.local_devices()[0], "compute_capability", "9.0")
    major = int(capability.split(".")[0]) if capability[0].isdigit() else 0
    if major < 8 or (needs_wgmma and major != 9):
        required = "9.0 (Hopper) for this layer" if needs_wgmma else "8.0 or later"
        return f"requires an NVIDIA GPU of compute capability {required}, not {capability}"
    return None


def get_conv_unsupported_reason(conv: ConvDescriptor, *, needs_wgmma: bool) -> str | None:
    example_sizes = math.prod(conv.input_size) * conv.in_channels, math.prod(conv.output_size) * conv.out_channels
    return get_gpu_unsupported_reason(conv.dtype, conv.batch_size * max(example_sizes), needs_wgmma=needs_wgmma)
