"""Runs layers with large results beside other mappings, and prints as JSON which addresses got huge-page advice."""

import json
import mmap
import re
import tempfile
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from cpu_harness import parse_kernel_names

import jaxlayers as jl

# The small mappings fill the gaps in the address space, so that the result is allocated next to a mapping.
MAPPING_SIZES = [256 << 20, *[48 << 20] * 64]
# Each result takes 50 MB, which malloc maps separately.
X_SHAPE = (3, 512, 512, 16)
LAYERS = {
    "conv": lambda x: jl.conv(x, jnp.ones((1, 1, 16, 16))),
    "lrn": jl.lrn,
    "max_pool": partial(jl.max_pool, window=2, stride=1),
}


def list_advised_ranges():
    """Returns (start, stop) for each mapping that has the flag of MADV_HUGEPAGE."""
    pattern = r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$"
    mappings = re.findall(pattern, Path("/proc/self/smaps").read_text(errors="replace"), re.MULTILINE | re.DOTALL)
    return {(int(start, 16), int(stop, 16)) for start, stop, flags in mappings if "hg" in flags.split()}


def map_temporary_file(size):
    with tempfile.TemporaryFile() as file:
        file.truncate(size)
        return mmap.mmap(file.fileno(), size)


def run_beside_mappings(layer, x):
    program = jax.jit(layer).lower(x)
    assert parse_kernel_names(program.as_text())
    executable = program.compile()
    mappings = [map_temporary_file(size) for size in MAPPING_SIZES]
    previous_ranges = list_advised_ranges()
    y = executable(x).block_until_ready()
    advised_ranges = sorted(list_advised_ranges() - previous_ranges)
    for mapping in mappings:
        with mapping:
            mapping.resize(2 * len(mapping))  # raises if advice has split the mapping
    start = y.unsafe_buffer_pointer()
    return {"result_range": (start, start + y.nbytes), "advised_ranges": advised_ranges}


def main():
    jax.config.update("jax_platforms", "cpu")
    x = jnp.ones(X_SHAPE).block_until_ready()
    print(json.dumps({name: run_beside_mappings(layer, x) for name, layer in LAYERS.items()}))


if __name__ == "__main__":
    main()
