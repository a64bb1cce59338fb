"""Handles PyTorch's two memory formats. The benchmarks time both and report the faster."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.harness import timing

MEMORY_FORMATS = ("contiguous", "channels last")
_SELECTION_ROUND_SECONDS = 0.05
_CHANNELS_LAST_BY_RANK = {4: torch.channels_last, 5: torch.channels_last_3d}


def copy_to_tensor(array: Any, memory_format: str) -> Any:
    """Copies `array` to a tensor in `memory_format`. An array whose rank is not 4 or 5 is always contiguous."""
    tensor = torch.tensor(np.array(array, order="C"))
    if memory_format == "channels last" and tensor.ndim in _CHANNELS_LAST_BY_RANK:
        return tensor.to(memory_format=_CHANNELS_LAST_BY_RANK[tensor.ndim])
    return tensor


def make_candidates(
    make_call: Callable[[str, bool], timing.Call], use_compile: bool, memory_formats: tuple[str, ...] = MEMORY_FORMATS
) -> timing.Candidates:
    """Returns warmed-up candidates from `make_call(memory_format, use_compile)`, an eager one per memory format.

    `use_compile` adds a torch.compile candidate for the faster format only, since compiling takes minutes. Its code
    stays in torch.compile's disk cache for the next run.
    """
    eager_calls = {name: make_call(name, False) for name in memory_formats}
    times = timing.run_benchmark(eager_calls, round_seconds=_SELECTION_ROUND_SECONDS)
    candidates = {f"PyTorch: {name}": call for name, call in eager_calls.items()}
    if use_compile:
        torch.compiler.reset()
        candidates["torch.compile"] = make_call(min(times, key=lambda name: times[name]), True)
        candidates["torch.compile"]()
    return candidates
