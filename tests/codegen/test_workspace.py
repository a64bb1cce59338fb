"""Workspace stays under 64 MB plus twice the weights for any batch and image size. No kernel is executed."""

import dataclasses
import math

import pytest
from cpu_cases import CHANNELS_FIRST, make_conv_case, make_unary_case, make_winograd_case
from cpu_harness import generate_programs
from support.cpu_configs import requires_kernels

pytestmark = requires_kernels

LARGE_CASES = {
    "batch": make_conv_case((100_000, 56, 56, 64), (3, 3), 64, "y dw"),
    "winograd": make_winograd_case((16, 4096, 4096, 512), (3, 3), 512, "y dw"),
    "few channels": make_conv_case((1, 30_000, 30_000, 3), (7, 7), 1, "dx", stride=2, **CHANNELS_FIRST),
    "depthwise": make_conv_case((512, 1024, 1024, 1024), (3, 3), 1024, "dw", groups=1024),
    "lrn": make_unary_case("lrn", (64, 65_536, 4096), "dx", axis=1),
    "pool": make_unary_case("max_pool", (256, 2048, 2048, 64), "dx", window=64, stride=32),
}


def count_bytes(arrays):
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)


@pytest.mark.parametrize("threads", [1, 64])
@pytest.mark.parametrize("name", LARGE_CASES)
def test_workspace_is_bounded(name, threads):
    case = dataclasses.replace(LARGE_CASES[name], threads=threads)
    weights = case.get_argument_types()[2:3]
    for program in generate_programs(case):
        assert count_bytes(program.results[-2:]) < 64_000_000 + 2 * count_bytes(weights)
