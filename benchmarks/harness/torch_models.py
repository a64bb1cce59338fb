"""Builds the training and inference candidates for the PyTorch ports in `benchmarks.architectures`."""

import importlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jax import Array

from benchmarks.harness import timing, torch_formats
from benchmarks.harness.jax_models import LEARNING_RATE, MOMENTUM, Model


class TorchPort:
    def __init__(self, name: str, jax_model: Model, use_compile: bool) -> None:
        self.name, self.jax_model, self.use_compile = name, jax_model, use_compile

    def make_training_candidates(self, x: Array, target: Array) -> timing.Candidates:
        def make_call(memory_format: str, use_compile: bool) -> timing.Call:
            model = self._build_model(memory_format).train()
            inputs, targets = self._copy_to_tensor(x, memory_format), self._copy_to_tensor(target, memory_format)
            optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM, fused=True)

            def compute_loss() -> Any:
                y = model(inputs)
                assert y.shape == targets.shape, f"{self.name}: the output shapes of PyTorch and JAX differ"
                return F.mse_loss(y, targets)

            run_loss = torch.compile(compute_loss, dynamic=False) if use_compile else compute_loss

            def run_step() -> None:
                optimizer.zero_grad()
                run_loss().backward()
                optimizer.step()

            return run_step

        return self._make_candidates(make_call, x)

    def make_inference_candidates(self, x: Array) -> timing.Candidates:
        def make_call(memory_format: str, use_compile: bool) -> timing.Call:
            model, inputs = self._build_model(memory_format).eval(), self._copy_to_tensor(x, memory_format)
            run_model = torch.compile(model, dynamic=False) if use_compile else model

            def run_inference() -> Any:
                with torch.inference_mode():
                    return run_model(inputs)

            return run_inference

        return self._make_candidates(make_call, x)

    def _make_candidates(self, make_call: Callable[[str, bool], timing.Call], x: Array) -> timing.Candidates:
        # PyTorch has no channels-last format for a 1-D model.
        memory_formats = torch_formats.MEMORY_FORMATS if x.ndim == 4 else ("contiguous",)
        return torch_formats.make_candidates(make_call, self.use_compile, memory_formats)

    def _copy_to_tensor(self, array: Array, memory_format: str) -> Any:
        values = np.moveaxis(np.asarray(array), -1, 1) if self.jax_model.is_channels_last else array
        return torch_formats.copy_to_tensor(values, memory_format)

    def _build_model(self, memory_format: str) -> Any:
        model = importlib.import_module(f"benchmarks.architectures.torch_{self.name}").build_model()
        actual, expected = sum(param.numel() for param in model.parameters()), self.jax_model.parameter_count
        assert actual == expected, f"{self.name} has {actual} parameters in PyTorch, but {expected} in JAX"
        for weight in model.parameters():
            if weight.ndim > 1:  # PyTorch's smaller default scale can make deep activations subnormal, which is slow
                torch.nn.init.normal_(weight, std=1 / math.sqrt(weight[0].numel()))
        return model.to(memory_format=torch.channels_last) if memory_format == "channels last" else model
