"""Times whole Flax and Equinox models before and after `jaxlayers.accelerate()`, against PyTorch and torch.compile."""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

import jaxlayers as jl
from benchmarks.architectures import convnext, mobilenet, resnet, unet, wav2vec2, wavenet
from benchmarks.harness import cli, timing
from benchmarks.harness.jax_models import Model, TrainState, wrap_equinox_module, wrap_flax_module
from benchmarks.harness.xla_profile import measure_xla_fraction

# Each entry is (module name in architectures/, wrapper, model class, shape of a training batch).
MODELS: dict[str, tuple[str, Callable[[Any, Array], Model], Any, tuple[int, ...]]] = {
    "ResNet-18": ("resnet", wrap_flax_module, resnet.ResNet18, (8, 224, 224, 3)),
    "MobileNetV2": ("mobilenet", wrap_flax_module, mobilenet.MobileNetV2, (8, 224, 224, 3)),
    "U-Net": ("unet", wrap_flax_module, unet.UNet, (4, 128, 128, 3)),
    "ConvNeXt": ("convnext", wrap_flax_module, convnext.ConvNeXtStage, (4, 224, 224, 3)),
    "WaveNet": ("wavenet", wrap_equinox_module, wavenet.WaveNet, (4, 1, 4096)),
    "wav2vec2": ("wav2vec2", wrap_equinox_module, wav2vec2.FrontEnd, (2, 1, 32000)),
}
_IS_ACCELERATED = {"plain JAX": False, "jaxlayers": True}
_COLUMNS = ("jaxlayers", "plain JAX", "PyTorch", "torch.compile")
_TRAINING_ROUND_SECONDS, _INFERENCE_ROUND_SECONDS = 0.3, 0.1
# Rounding flips some of a deep network's ReLUs, which changes its gradient far more than its output.
_GRADIENT_TOLERANCE, _OUTPUT_TOLERANCE = 0.1, 1e-4


def _compile_candidates(function: Callable[..., Any], *args: Any, **jit_options: Any) -> tuple[timing.Row, ...]:
    """Compiles `function` with and without `accelerate`. Returns the executables, compile seconds and temporary MB."""
    executables, compile_seconds, memory_mb = {}, {}, {}
    for candidate, is_accelerated in _IS_ACCELERATED.items():
        jl.accelerate(is_accelerated)
        jax.clear_caches()
        executables[candidate], compile_seconds[candidate], memory_mb[candidate] = timing.measure_compilation(
            function, *args, **jit_options
        )
    jl.accelerate(False)
    return executables, compile_seconds, memory_mb


def _build_speedup_row(times: dict[str, float]) -> timing.Row:
    times = timing.select_fastest_variants(times)
    row = {candidate: times[candidate] for candidate in _COLUMNS if candidate in times}
    row["x plain JAX"] = times["plain JAX"] / times["jaxlayers"]
    if torch_times := [ms for candidate, ms in times.items() if candidate not in _IS_ACCELERATED]:
        row["x faster PyTorch"] = min(torch_times) / times["jaxlayers"]
    return row


def _flatten_first_gradient(state: TrainState) -> np.ndarray:
    """Returns the momentum in `state` as one vector. After exactly one step, it equals the gradient."""
    return np.concatenate([np.ravel(np.asarray(leaf)) for leaf in jax.tree.leaves(state.optimizer_state)])


def measure_training(name: str, model: Model, torch_port: Any, x: Array) -> tuple[timing.Row, timing.Row]:
    target = timing.sample_normal(*jax.eval_shape(model.run_inference, model.params, model.batch_stats, x).shape)
    state = model.init_state()
    executables, compile_seconds, memory_mb = _compile_candidates(
        model.run_train_step, state, x, target, donate_argnums=0
    )
    candidates = {
        candidate: timing.make_stateful_call(executable, state, x, target)
        for candidate, executable in executables.items()
    }
    candidates |= torch_port.make_training_candidates(x, target) if torch_port else {}

    def check_results(states: timing.Row) -> None:
        actual, expected = _flatten_first_gradient(states["jaxlayers"]), _flatten_first_gradient(states["plain JAX"])
        timing.assert_close(f"{name}'s gradient", actual, expected, _GRADIENT_TOLERANCE)

    times = timing.run_checked_benchmark(candidates, check_results, _TRAINING_ROUND_SECONDS)
    costs = {
        "Model": name,
        "Batch": len(x),
        "Parameters": model.parameter_count,
        **{f"{candidate} compile, s": duration for candidate, duration in compile_seconds.items()},
        "compile / plain JAX's": compile_seconds["jaxlayers"] / compile_seconds["plain JAX"],
        "memory / plain JAX's": memory_mb["jaxlayers"] / memory_mb["plain JAX"],
        "time fraction in XLA": measure_xla_fraction(executables["jaxlayers"], candidates["jaxlayers"]),
    }
    return {"Training step": name, **_build_speedup_row(times)}, costs


def measure_inference(name: str, model: Model, torch_port: Any, x: Array) -> timing.Row:
    arguments = model.params, model.batch_stats, x
    executables, *_ = _compile_candidates(model.run_inference, *arguments)
    candidates = {
        candidate: timing.make_blocking_call(executable, *arguments) for candidate, executable in executables.items()
    }
    candidates |= torch_port.make_inference_candidates(x) if torch_port else {}

    def check_results(outputs: timing.Row) -> None:
        timing.assert_close(f"{name}'s output", outputs["jaxlayers"], outputs["plain JAX"], _OUTPUT_TOLERANCE)

    times = timing.run_checked_benchmark(candidates, check_results, _INFERENCE_ROUND_SECONDS)
    return {"Inference": name, **_build_speedup_row(times)}


def _build_case(name: str, options: argparse.Namespace) -> tuple[Model, Any, Array]:
    """Returns the model `name`, its PyTorch port (None with `--no-torch`) and an input batch."""
    module_name, wrap_module, module_type, (batch_size, *example_shape) = MODELS[name]
    x = timing.sample_normal(options.batch or batch_size, *example_shape)
    model = wrap_module(module_type, x)
    if options.no_torch:
        return model, None, x
    from benchmarks.harness.torch_models import TorchPort

    return model, TorchPort(module_name, model, use_compile=not options.no_compile), x


def main() -> None:
    parser = cli.create_parser(__doc__, MODELS)
    parser.add_argument("--no-torch", action="store_true", help="skip PyTorch and torch.compile")
    parser.add_argument("--no-compile", action="store_true", help="skip torch.compile")
    parser.add_argument("--mode", choices=["training", "inference"], help="time only this mode")
    parser.add_argument("--batch", type=int, help="override each model's training batch size")
    options = cli.parse_and_configure_malloc(parser)
    training_results, inference_rows = [], []
    for name in cli.track_progress(options.only):
        model, torch_port, x = _build_case(name, options)
        if options.mode != "inference":
            training_results.append(measure_training(name, model, torch_port, x))
        if options.mode != "training":
            inference_rows.append(measure_inference(name, model, torch_port, x[:1]))
    if training_results:
        times, costs = zip(*training_results, strict=True)
        cli.print_table("One training step, ms", times, ["x plain JAX", "x faster PyTorch"])
        cli.print_table("Compile time, memory and profile of the training step", costs)
    if inference_rows:
        cli.print_table("Inference on one example, ms", inference_rows, ["x plain JAX", "x faster PyTorch"])


if __name__ == "__main__":
    main()
