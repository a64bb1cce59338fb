"""Times whole training steps against plain JAX, PyTorch and torch.compile."""

import argparse
import functools
import statistics
import subprocess
import sys
from collections.abc import Callable
from subprocess import PIPE
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

import jaxlayers as jl
from benchmarks.harness import cli, jax_baseline, malloc, networks, timing

_SCAN_LENGTH = 4
_ROUND_SECONDS = 0.25
_PAIRED_ROUND_COUNT = 24  # the difference under test is about as small as the noise
_TOLERANCE = 5e-2  # rounding can flip a ReLU or an argmax, which changes a gradient by far more than rounding


def _compute_loss(
    compute_logits: Callable[..., Array], params: Any, images: Array, labels: Array, key: Array | None
) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(compute_logits(params, images, key), labels).mean()


def _run_step(compute_loss: Callable[..., Array], optimizer: Any, state: Any, images: Array, labels: Array) -> Any:
    params, optimizer_state, key = state
    key, dropout_key = jax.random.split(key)
    grads = jax.grad(compute_loss)(params, images, labels, dropout_key)
    updates, optimizer_state = optimizer.update(grads, optimizer_state)
    return optax.apply_updates(params, updates), optimizer_state, key


def _compile_trainer(step: Callable[..., Any], state: Any, *batch: Array) -> tuple[timing.Call, float, float]:
    """Returns a call that runs `step` once, the compile seconds and the temporary memory in MB.

    `state` is donated, since PyTorch also updates in place.
    """
    compiled, compile_seconds, memory_mb = timing.measure_compilation(step, state, *batch, donate_argnums=0)
    return timing.make_stateful_call(compiled, state, *batch), compile_seconds, memory_mb


def _make_torch_candidates(
    network: networks.Network, params: Any, batch: Any, expected: Any, use_compile: bool
) -> timing.Candidates:
    from benchmarks.harness import torch_formats
    from benchmarks.harness.torch_network import TorchTrainer

    expected_loss, expected_grads = expected
    trainers = {name: TorchTrainer(network, params, batch[0], batch[1], name) for name in torch_formats.MEMORY_FORMATS}
    for trainer in trainers.values():
        (loss := trainer.compute_loss(training=False)).backward()
        conv1_grad = trainer.params["conv1"][0].grad.permute(2, 3, 1, 0)
        timing.assert_close(
            "PyTorch", (expected_loss, expected_grads["conv1"]["w"]), (loss.item(), conv1_grad.numpy()), _TOLERANCE
        )
    return torch_formats.make_candidates(lambda name, compiled: trainers[name].make_step(compiled), use_compile)


def _create_params_and_batch(network: networks.Network) -> tuple[Any, tuple[Array, Array]]:
    labels = jax.random.randint(jax.random.key(0), network.input_shape[:1], 0, network.dense_widths[-1])
    return networks.init_params(network), (timing.sample_normal(*network.input_shape), labels)


def _make_loss_function(network: networks.Network, layers: Any) -> Callable[..., Array]:
    return functools.partial(_compute_loss, functools.partial(networks.compute_logits, network, layers))


def _make_step_and_state(network: networks.Network, layers: Any, params: Any) -> tuple[Callable[..., Any], Any]:
    optimizer = jl.adagrad(1e-3) if layers is jl else optax.adagrad(1e-3, 0.0, 1e-8)
    step = functools.partial(_run_step, _make_loss_function(network, layers), optimizer)
    return step, (params, optimizer.init(params), jax.random.key(0))


def _compile_scan_trainer(step: Callable[..., Any], state: Any, *batch: Array) -> timing.Call:
    def run_steps(state: Any, *batches: Array) -> Any:
        return lax.scan(lambda state, batch: (step(state, *batch), None), state, batches)[0]

    return _compile_trainer(run_steps, state, *(jnp.stack([array] * _SCAN_LENGTH) for array in batch))[0]


def measure_network(name: str, options: argparse.Namespace) -> tuple[timing.Row, timing.Row]:
    network = networks.NETWORKS[name]
    params, batch = _create_params_and_batch(network)
    jaxlayers_result, baseline_result = (
        jax.jit(jax.value_and_grad(_make_loss_function(network, module)))(params, *batch, None)
        for module in (jl, jax_baseline)
    )
    timing.assert_close(name, jaxlayers_result, baseline_result, _TOLERANCE)
    candidates = {}
    costs: timing.Row = {"Network": name}
    jax.clear_caches()
    for candidate, layers in [("jaxlayers", jl), ("plain JAX", jax_baseline)]:
        trainer = _compile_trainer(*_make_step_and_state(network, layers, params), *batch)
        candidates[candidate], costs[f"{candidate} compile, s"], costs[f"{candidate} memory, MB"] = trainer
    candidates["scan"] = _compile_scan_trainer(*_make_step_and_state(network, jl, params), *batch)
    if not options.no_torch:
        candidates |= _make_torch_candidates(
            network, params, batch, jaxlayers_result, use_compile=not options.no_compile
        )
    times = timing.select_fastest_variants(timing.run_benchmark(candidates, _ROUND_SECONDS))
    scan_ratio = times.pop("scan") / _SCAN_LENGTH / times["jaxlayers"]
    return {"Network": name, **times, **timing.compute_speedups(times), "in scan / outside": scan_ratio}, costs


def _run_worker(name: str) -> None:
    """Times one round of the jaxlayers step of network `name` for each line on stdin, and prints its minimum in ms."""
    network = networks.NETWORKS[name]
    params, batch = _create_params_and_batch(network)
    trainer = _compile_trainer(*_make_step_and_state(network, jl, params), *batch)[0]
    for _ in sys.stdin:
        print(timing.measure_min_time(trainer, _ROUND_SECONDS), flush=True)


def compare_processes(name: str, commands: dict[str, list[str]]) -> timing.Row:
    """Times network `name` in a worker process for each of two `commands`, so no baseline affects their heaps."""

    def start_worker(command: list[str]) -> subprocess.Popen[str]:
        command = [*command, "--alone", "--only", name]
        return subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=malloc.get_default_environment())

    def request_round(process: subprocess.Popen[str]) -> float:
        assert process.stdin and process.stdout
        print(file=process.stdin, flush=True)
        return float(process.stdout.readline())

    reference, variant = map(start_worker, commands.values())
    with reference, variant:
        rounds = [(request_round(reference), request_round(variant)) for _ in range(_PAIRED_ROUND_COUNT)]
    times = dict(zip(commands, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    # Machine noise affects both times of a round alike, so it cancels in their ratio.
    ratio = statistics.median(variant_ms / reference_ms for reference_ms, variant_ms in rounds)
    return {"Network": name, **times, "ratio": ratio}


def main() -> None:
    parser = cli.create_parser(__doc__, networks.NETWORKS)
    parser.add_argument("--no-torch", action="store_true", help="skip PyTorch and torch.compile")
    parser.add_argument("--no-compile", action="store_true", help="skip torch.compile")
    parser.add_argument("--mallocs", action="store_true", help="compare the two malloc settings, without baselines")
    parser.add_argument("--python", help="compare with another interpreter, which has a different JAX version")
    parser.add_argument("--alone", action="store_true", help=argparse.SUPPRESS)  # worker mode for those two options
    options = cli.parse_and_configure_malloc(parser)
    if options.alone:
        _run_worker(*options.only)
    elif options.mallocs or options.python:
        module_args = ["-m", "benchmarks.step"]
        variant_command = [options.python or sys.executable, *module_args, *["--default-malloc"] * options.mallocs]
        commands = {"reference": [sys.executable, *module_args], "variant": variant_command}
        rows = [compare_processes(name, commands) for name in options.only]
        cli.print_table("The jaxlayers training step, ms", rows, ["ratio"])
    else:
        times, costs = zip(*(measure_network(name, options) for name in cli.track_progress(options.only)), strict=True)
        cli.print_table("One training step, ms", times)
        cli.print_table("Compile time and temporary memory", costs)


if __name__ == "__main__":
    main()
