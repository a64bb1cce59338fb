"""Adds PyTorch's times to the results files. They include launch overhead, and do not affect dispatch."""

import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu import timer
from benchmarks.gpu.cases import ConvCase, Trial, make_trials
from benchmarks.gpu.results import Results


def _make_call(trial: Trial, device: str) -> Callable[[], Any]:
    case, dtype = trial.case, getattr(torch, trial.dtype)
    x, *dy = (torch.randn(aval.shape, dtype=dtype, device=device) for aval in case.get_operand_types(trial.dtype))
    if isinstance(case, ConvCase) or case.axis == -1:
        x, *dy = (tensor.permute(0, 3, 1, 2) for tensor in (x, *dy))
    if isinstance(case, ConvCase):
        w = x.new_zeros(case.out_channels, case.in_channels // case.groups, case.kernel_size, case.kernel_size)
        w = w.to(memory_format=torch.channels_last)
        options = [case.stride] * 2, [case.padding] * 2, [1, 1], False, [0, 0], case.groups, [False, True, case.bias]
        return functools.partial(torch.ops.aten.convolution_backward, *dy, x, w, [case.out_channels], *options)
    forward = functools.partial(torch.nn.functional.local_response_norm, x.requires_grad_(case.backward), 5, 1.0)
    return functools.partial(torch.autograd.grad, forward(), x, dy, retain_graph=True) if case.backward else forward


def _measure_min_ms(call: Callable[[], Any], device: str) -> float:
    round_seconds = []
    for _ in range(timer.ROUND_COUNT):
        start_time = time.perf_counter()
        for _ in range(timer.CALLS_PER_ROUND):
            call()
        getattr(torch, device).synchronize()
        round_seconds.append(time.perf_counter() - start_time)
    return 1e3 * min(round_seconds) / timer.CALLS_PER_ROUND


def add_pytorch_times(path: Path) -> None:
    results = Results.read_json(path)
    device, trials = "cuda" if results.platform == "gpu" else results.platform, make_trials(results.family)
    results.versions["torch"] = torch.__version__
    for measurement in results.measurements:
        measurement.rivals["pytorch"] = _measure_min_ms(_make_call(trials[measurement.case], device), device)
        results.write_json(path)


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    for argument in sys.argv[1:]:
        add_pytorch_times(Path(argument))
