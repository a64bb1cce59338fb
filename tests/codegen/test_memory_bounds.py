"""No kernel accesses memory outside its buffers or reads uninitialised memory. GUARD_CASES adds random layers."""

import json
import os
import subprocess

import pytest
from cpu_cases import CASES
from cpu_harness import make_subprocess_options
from random_cases import draw_random_case
from support.cpu_configs import requires_kernels

pytestmark = requires_kernels


class Worker:
    """A subprocess that checks cases, and is restarted if a case crashes it."""

    def __init__(self):
        self._process = None

    def check_case(self, name):
        self._process = self._process or subprocess.Popen(
            **make_subprocess_options("guard_pages.py"), stdin=subprocess.PIPE
        )
        print(name, file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        return json.loads(reply) if reply else f"the worker exited with status {self.stop_process()}"

    def stop_process(self):
        process, self._process = self._process, None
        if process:
            process.communicate()
            return process.returncode


@pytest.fixture(scope="module")
def worker():
    worker = Worker()
    yield worker
    assert not worker.stop_process()


@pytest.mark.parametrize("name", CASES)
def test_kernel_stays_in_bounds(worker, name):
    if error := worker.check_case(name):
        pytest.fail(error)


@pytest.mark.parametrize("seed", range(int(os.environ.get("GUARD_CASES", 1))))
def test_random_kernel_stays_in_bounds(worker, seed):
    if error := worker.check_case(seed):
        pytest.fail(f"{draw_random_case(seed)}\n{error}")
