"""Compiles a GPU kernel to machine code without a GPU. It requires JAX's CUDA plugin and the CUDA toolkit."""

import contextlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

CUDA_ROOT = Path(os.environ.get("CUDA_ROOT", "/usr/local/cuda"))
PTXAS = CUDA_ROOT / "bin/ptxas"
ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "CUDA_ROOT": str(CUDA_ROOT),
    "XLA_FLAGS": f"--xla_gpu_cuda_data_dir={CUDA_ROOT}",
    "MOSAIC_GPU_DUMP_PTX": "1",
    "MOSAIC_GPU_DUMP_PTXAS": "1",
}
"""The variables to set before JAX initializes. One process can compile for only one architecture."""

# XLA needs a description of the target GPU. Only the compute capability matters to a Mosaic kernel.
_TARGET_CONFIG_TEMPLATE = """
platform_name: "CUDA"
device_description_str: "sm_{major}{minor}"
dnn_version_info {{ major: 9 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.7
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  device_memory_size: 80000000000 memory_bandwidth: 3000000000000 l2_cache_size: 50000000
}}
"""


class Cubin(NamedTuple):
    """A compiled kernel. `log` is the output of ptxas, and `temporary_bytes` is the size of XLA's temporary buffers."""

    ptx: str
    log: str
    temporary_bytes: int

    @property
    def architecture(self) -> str:
        return re.findall(r"Compiling entry function .* for '(\w+)'", self.log)[0]

    @property
    def register_count(self) -> int:
        return int(re.findall(r"Used (\d+) registers", self.log)[0])

    @property
    def spilled_bytes(self) -> int:
        return max(map(int, re.findall(r"(\d+) bytes (?:spill stores|stack frame)", self.log)))


def _find_disassembler() -> str | None:
    """Returns the path of nvdisasm in the CUDA toolkit, on PATH, or in the nvidia-cuda-nvdisasm package."""
    directories = [CUDA_ROOT / "bin", *os.get_exec_path(), *(Path(entry, "nvidia/cu13/bin") for entry in sys.path)]
    return shutil.which("nvdisasm", path=os.pathsep.join(map(str, directories)))


def find_missing_dependency(*, needs_disassembler: bool = False) -> str | None:
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        return "requires jax-cuda13-plugin and jax-cuda13-pjrt"
    if not PTXAS.exists():
        return f"no CUDA toolkit in {CUDA_ROOT}: set CUDA_ROOT"
    if needs_disassembler and not _find_disassembler():
        return "requires nvdisasm: pip install nvidia-cuda-nvdisasm"
    return None


@contextlib.contextmanager
def _redirect_stdout(file: IO[str]) -> Iterator[None]:
    """Redirects descriptor 1, which Mosaic's C++ writes to, to `file`. A dump directory would also log every pass."""
    sys.stdout.flush()
    saved_stdout = os.dup(1)
    os.dup2(file.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(saved_stdout, 1)
        os.close(saved_stdout)


def compile_kernel(architecture: str, function: Callable[..., Any], operands: Sequence[jax.ShapeDtypeStruct]) -> Cubin:
    """Compiles `function` for `architecture`. It must call exactly one kernel, not yet compiled in this process."""
    major, minor = divmod(int(re.sub(r"\D", "", architecture)), 10)
    target_config = _TARGET_CONFIG_TEMPLATE.format(
        major=major, minor=minor, features="ACCELERATED_FEATURES" if major >= 9 else "NONE"
    )
    device = topologies.get_topology_desc(platform="cuda", topology="1x1x1", target_config=target_config).devices[0]
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], "device"), jax.P())
    jitted = jax.jit(function, out_shardings=sharding)
    # With no GPU attached, Mosaic would assume Hopper.
    architecture_patch = mock.patch("jax.experimental.mosaic.gpu.utils._infer_arch", lambda: (major, minor))
    with tempfile.TemporaryFile("w+") as file:
        with architecture_patch, _redirect_stdout(file):
            memory_stats = jitted.lower(*operands).compile().memory_analysis()
        file.seek(0)
        output = file.read()
    assert memory_stats is not None
    kernels = re.findall(r"^\.version.*?(?=^ptxas )", output, re.DOTALL | re.MULTILINE)
    assert len(kernels) == 1, f"expected 1 kernel, but Mosaic compiled {len(kernels)}; it skips cached kernels"
    ptx = kernels[0]
    return Cubin(ptx, output.partition(ptx)[2], memory_stats.temp_size_in_bytes)


def disassemble_kernel(cubin: Cubin) -> list[str]:
    """Returns the SASS instructions and labels that ptxas generates from `cubin.ptx`."""
    with tempfile.TemporaryDirectory() as directory:
        source, binary = Path(directory, "kernel.ptx"), Path(directory, "kernel.cubin")
        source.write_text(cubin.ptx)
        subprocess.run([PTXAS, f"-arch={cubin.architecture}", source, "-o", binary], check=True)
        listing = subprocess.check_output([str(_find_disassembler()), "--print-code", binary], text=True)
    lines = re.findall(r"^\s+/\*[0-9a-f]+\*/\s+(.*?)\s*;|^(\.L_\w+:)", listing, re.MULTILINE)
    return [instruction or label for instruction, label in lines]
