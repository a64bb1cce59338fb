"""Times LRN, forward and backward, against plain JAX, PyTorch, torch.compile and oneDNN.

The oneDNN baseline needs g++ and the oneDNN 2 headers (libdnnl-dev on Debian 12).
"""

import functools
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax import Array

import jaxlayers as jl
from benchmarks.harness import cli, jax_baseline, timing


class LrnCase(NamedTuple):
    batch_size: int
    image_size: int
    channels: int
    size: int
    beta: float
    axis: int

    @property
    def shape(self) -> list[int]:
        shape = [self.batch_size, self.image_size, self.image_size]
        return [*shape, self.channels] if self.axis == -1 else [shape[0], self.channels, *shape[1:]]


_ROUND_SECONDS = 0.06
_CASE_ARGS = [
    (16, 55, 96, 5, 0.75),
    (16, 27, 256, 5, 0.75),
    (64, 28, 32, 3, 0.5),
    (32, 16, 64, 9, 0.75),
    (8, 28, 128, 7, 0.6),
]
CASES = {
    f"c{args[2]}_size{args[3]}_beta{args[4]}_{layout}": LrnCase(*args, axis)
    for layout, axis in (("last", -1), ("first", 1))
    for args in _CASE_ARGS
}


def _make_torch_candidates(case: LrnCase, dy: Array, x: Array, expected: Any) -> timing.Candidates:
    import torch

    torch.compiler.reset()
    inputs, grad_output = (torch.tensor(np.array(array)).movedim(case.axis, 1) for array in (x, dy))

    def apply_lrn(x: Any) -> Any:
        return torch.nn.functional.local_response_norm(x, case.size, 1.0, case.beta)

    def run_forward_backward(apply_lrn: Any) -> Any:
        y = apply_lrn(inputs.requires_grad_())
        return y, *torch.autograd.grad(y, inputs, grad_output)

    results = [tensor.detach().movedim(1, case.axis).numpy() for tensor in run_forward_backward(apply_lrn)]
    timing.assert_close("PyTorch", expected, results)
    compiled = torch.compile(apply_lrn, dynamic=False)
    return {
        "PyTorch": functools.partial(run_forward_backward, apply_lrn),
        "torch.compile": functools.partial(run_forward_backward, compiled),
    }


def _time_onednn(driver: Path, case: LrnCase, dy: Array, x: Array, expected: Any) -> float:
    driver_args = case.batch_size, case.channels, case.image_size, int(case.axis == -1), case.size, case.beta
    output = subprocess.check_output([driver, *map(str, driver_args)], input=x.tobytes() + dy.tobytes())
    values = np.frombuffer(output, np.float32)
    timing.assert_close("oneDNN", expected, list(values[:-1].reshape(2, *x.shape)))
    return float(values[-1])


def measure_case(name: str, driver: Path | None, use_torch: bool) -> dict[str, Any]:
    case = CASES[name]
    arrays = timing.sample_normal(*case.shape), timing.sample_normal(*case.shape)
    lrn_kwargs: Any = {"size": case.size, "beta": case.beta, "axis": case.axis}
    candidates = {
        candidate: timing.compile_call(
            timing.make_forward_backward(functools.partial(module.lrn, **lrn_kwargs)), *arrays
        )
        for candidate, module in [("jaxlayers", jl), ("plain JAX", jax_baseline)]
    }
    expected = candidates["jaxlayers"]()
    timing.assert_close(name, expected, candidates["plain JAX"]())
    candidates |= _make_torch_candidates(case, *arrays, expected) if use_torch else {}
    times = timing.run_benchmark(candidates | {"copy": timing.compile_call(lambda x: -x, arrays[0])}, _ROUND_SECONDS)
    copy_ms = times.pop("copy")
    times |= {"oneDNN": _time_onednn(driver, case, *arrays, expected)} if driver else {}
    return {"Case": name, **times, **timing.compute_speedups(times), "time / copy": times["jaxlayers"] / copy_ms}


def main() -> None:
    parser = cli.create_parser(__doc__, CASES)
    parser.add_argument("--no-torch", action="store_true", help="skip PyTorch")
    parser.add_argument("--no-onednn", action="store_true", help="skip oneDNN")
    options = cli.parse_and_configure_malloc(parser)
    with tempfile.TemporaryDirectory() as build_directory:
        driver = None if options.no_onednn else Path(build_directory, "driver")
        if driver:
            source = Path(__file__).parent / "harness/onednn_lrn.cpp"
            subprocess.run(["g++", "-O2", source, "-ldnnl", "-o", driver], check=True)
        rows = [measure_case(name, driver, not options.no_torch) for name in cli.track_progress(options.only)]
    cli.print_table("LRN forward and backward, ms", rows, ["x plain JAX", "x fastest baseline", "time / copy"])


if __name__ == "__main__":
    main()
