"""A kernel advises huge pages for its own results, and for no other memory."""

import json
import subprocess
from pathlib import Path

import pytest
from cpu_harness import make_subprocess_options
from huge_pages import LAYERS
from support.cpu_configs import requires_kernels


@requires_kernels
@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs transparent huge pages")
def test_advice_stays_inside_result_and_file_mapping_can_be_resized():
    output = json.loads(subprocess.run(**make_subprocess_options("huge_pages.py"), check=True, timeout=120).stdout)
    for name in LAYERS:
        start, stop = output[name]["result_range"]
        is_inside = [start <= first and last <= stop for first, last in output[name]["advised_ranges"]]
        assert is_inside == [True], f"{name}: {output[name]}"
