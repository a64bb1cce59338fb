"""Inspects the kernels that a program calls, and runs scripts in subprocesses."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
from support.paths import REPOSITORY_ROOT, TESTS_DIRECTORY

from jaxlayers._codegen import kernel


def parse_kernel_names(text):
    """Returns the names of the generated kernels that the lowered program `text` calls."""
    return re.findall(r"custom_call @(jaxlayers_\w+)", text)


def generate_programs(case):
    """Returns the generated, uncompiled kernel program for each pass of `case`."""
    programs = []

    def record_program(kernel_spec, cpu_info, *inputs):
        programs.append(kernel.generate_module(kernel_spec, cpu_info, inputs))
        return [jnp.zeros(result.shape, result.dtype) for result in kernel_spec.results]

    with case.override_environment(), mock.patch.object(kernel, "call_kernel", record_program):
        jax.jit(case.make_function()).lower(*case.get_argument_types())
    assert len(programs) == case.kernel_count
    return programs


def make_subprocess_options(name, *arguments):
    """Returns the `subprocess` keywords that run the script `name` from this directory and capture its stdout."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [TESTS_DIRECTORY, REPOSITORY_ROOT]))}
    command = [sys.executable, Path(__file__).with_name(name), *arguments]
    return {"args": command, "env": environment, "stdout": subprocess.PIPE, "text": True}
