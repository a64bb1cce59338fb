"""The compilation target of an op."""

import dataclasses
from typing import Literal

import jax
import numpy as np

from jaxlayers._codegen.cpu_info import CpuInfo, detect_cpu_info
from jaxlayers._codegen.shapes import FLOAT_BYTES
from jaxlayers._core.dtypes import get_accumulator_dtype

Platform = Literal["cpu", "cuda", "rocm", "tpu", "other"]
# "one_device": an implementation receives arrays that are local to one device, possibly shards of larger arrays.
# "automatic": it receives global arrays, which XLA partitions later with shardings that are unknown here.
Sharding = Literal["one_device", "automatic"]

_DEFAULT_VECTOR_BYTES = 32  # AVX2's, for a CPU that is not detected because it gets no kernels


@dataclasses.dataclass(frozen=True)
class Target:
    """The inputs to dispatch other than the op. Every field is part of the autotune cache key."""

    platform: Platform
    sharding: Sharding = "one_device"
    is_portable: bool = False  # exported or offloaded, so generated kernels are unavailable

    @property
    def is_local_cpu(self) -> bool:
        """Whether the program runs on one CPU device of this machine."""
        return self.platform == "cpu" and self.sharding == "one_device" and not self.is_portable

    @property
    def cpu_info(self) -> CpuInfo | None:
        """The CPU's features and thread count, or None if generated kernels cannot run on this target."""
        return detect_cpu_info() if self.is_local_cpu else None

    @property
    def device_kind(self) -> str | None:
        """The device's model name, or None if the platform has no local device."""
        try:
            return jax.local_devices(backend=self.platform)[0].device_kind
        except RuntimeError:
            return None

    def count_lanes(self, dtype: np.dtype) -> int:
        """Returns how many accumulators for `dtype` a vector of the CPU holds."""
        cpu = self.cpu_info
        vector_bytes = cpu.lane_count * FLOAT_BYTES if cpu else _DEFAULT_VECTOR_BYTES
        return vector_bytes // get_accumulator_dtype(dtype).itemsize


def get_default_platform() -> Platform:
    device = jax.local_devices()[0]
    if device.platform == "gpu":
        return "rocm" if "rocm" in device.client.platform_version else "cuda"
    return device.platform if device.platform in ("cpu", "tpu") else "other"
