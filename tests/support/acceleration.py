"""Runs a function with and without `accelerate`, and parses the selected implementations from the debug log."""

import contextlib
import logging
import logging.handlers
import re
import sys

import jax
import numpy as np
import pytest

import jaxlayers as jl
from support.arrays import assert_close, jit_unoptimized

requires_cpu = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="accelerate changes only the CPU lowering rules"
)


def draw_numpy_normals(*shapes, dtype=np.float32):
    """Draws NumPy arrays, because JAX would recompile its array copies each time that `accelerate` is toggled."""
    return [np.random.default_rng(seed).standard_normal(shape).astype(dtype) for seed, shape in enumerate(shapes)]


@contextlib.contextmanager
def enable_acceleration():
    """Enables `accelerate` and yields a list that receives the debug log's lines when the block exits."""
    logger, handler = logging.getLogger("jaxlayers"), logging.handlers.BufferingHandler(sys.maxsize)
    previous_level, log_lines = logger.level, []
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    jl.accelerate()
    try:
        yield log_lines
    finally:
        jl.accelerate(False)
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        log_lines += [record.getMessage() for record in handler.buffer]


def parse_kernel_passes(log_lines):
    """Returns the passes that ran on a generated kernel, such as "conv forward"."""
    matches = (re.match(r'(\w+) x\(.*, ([\w ]+): "cpu', line) for line in log_lines)
    return {" ".join(match.groups()) for match in matches if match}


def assert_same_when_accelerated(function, *args, tolerance=2e-5):
    """Asserts that `accelerate` preserves the result's types and values. Returns the accelerated run's log lines."""
    expected = jit_unoptimized(function)(*args)
    with enable_acceleration() as log_lines:
        actual = jit_unoptimized(function)(*args)
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    assert_close(actual, expected, tolerance)
    return log_lines
