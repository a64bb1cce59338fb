"""Configures JAX and jaxlayers for all tests and doctests."""

import gc
import os
import tempfile
from typing import Any

import jax
import pytest
from jax._src import compiler

import jaxlayers

# Isolate the tests from the user's autotune cache.
_cache_directory = tempfile.TemporaryDirectory()
os.environ["JAXLAYERS_CACHE_DIR"] = _cache_directory.name
jax.config.update("jax_num_cpu_devices", 8)
# Tracing allocates many long-lived objects, which the default threshold makes the collector rescan too often.
gc.set_threshold(50_000)

# Most test programs run once on tiny arrays, so XLA's code generation dominates the time. These options reduce its
# optimisation level. They affect neither the HLO passes nor jaxlayers' generated kernels.
_FAST_COMPILE_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 0}
# The accuracy tests and the two long training runs use XLA's default options. Entries are substrings of node ids.
_FULLY_OPTIMIZED_TESTS = (
    "test_guarantees.py",
    "test_edge_case_values.py",
    "test_long_sums_stay_accurate",
    "test_learns_scores_every_image",
    "test_beats_the_bigram_model",
)


@pytest.fixture(autouse=True)
def _fast_compilation(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    """Patches in the options per test: JAX has no public scoped setting, and XLA_FLAGS would apply to all tests."""
    if jax.default_backend() != "cpu" or any(name in request.node.nodeid for name in _FULLY_OPTIMIZED_TESTS):
        return
    get_default_options = compiler.get_compile_options

    def get_fast_options(*args: Any, env_options_overrides: dict[str, Any] | None = None, **kwargs: Any) -> Any:
        return get_default_options(
            *args, env_options_overrides=_FAST_COMPILE_OPTIONS | (env_options_overrides or {}), **kwargs
        )

    monkeypatch.setattr(compiler, "get_compile_options", get_fast_options)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # inherited by subprocesses


@pytest.fixture(autouse=True)
def _doctest_globals(doctest_namespace: dict[str, Any]) -> None:
    doctest_namespace.update(jax=jax, jnp=jax.numpy, jl=jaxlayers)
