"""Compiles GPU kernels to machine code without a GPU, and prints one line of JSON for each.

Usage: compile_cubins.py ARCHITECTURE '[[FAMILY, CASE, DTYPE, PRECISION, BLOCKS], ...]'

It is a separate script because a process compiles for one architecture, and reads its flags when JAX initializes.
"""

import json
import sys
from functools import partial

from kernel_harness import override_gpu_blocks

from benchmarks.gpu.cubins import compile_kernel
from benchmarks.machine_code import ALL_CASES


def main(architecture, requests_json):
    for family, name, dtype, precision, blocks in json.loads(requests_json):
        case = ALL_CASES[name]
        with override_gpu_blocks(family, blocks):
            cubin = compile_kernel(
                architecture, partial(case.run_pass, "pallas_gpu", precision=precision), case.get_operand_types(dtype)
            )
        print(json.dumps(cubin))


if __name__ == "__main__":
    main(*sys.argv[1:])
