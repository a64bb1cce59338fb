"""The PyTorch port of a `Network`'s training step."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.harness.networks import Network, Params
from benchmarks.harness.torch_formats import copy_to_tensor


class TorchTrainer:
    def __init__(self, network: Network, params: Params, images: Any, labels: Any, memory_format: str) -> None:
        self.network = network
        self.memory_format = memory_format
        self.images = self._transpose_to_tensor(images, (0, 3, 1, 2))
        self.labels = torch.tensor(np.array(labels, np.int64))
        self.params = {
            name: [
                self._transpose_to_tensor(layer["w"], (3, 2, 0, 1) if "conv" in name else (1, 0)),
                self._transpose_to_tensor(layer["b"], (0,)),
            ]
            for name, layer in params.items()
        }
        leaves = [leaf.requires_grad_() for layer in self.params.values() for leaf in layer]
        self.optimizer = torch.optim.Adagrad(leaves, lr=1e-3, eps=1e-4, fused=True)

    def _transpose_to_tensor(self, array: Any, axes: tuple[int, ...]) -> Any:
        return copy_to_tensor(np.transpose(array, axes), self.memory_format)

    def compute_loss(self, training: bool = True) -> Any:
        network, x = self.network, self.images
        for index, block in enumerate(network.blocks, start=1):
            x = F.relu(F.conv2d(x, *self.params[f"conv{index}"], block.stride, block.padding, 1, block.groups))
            x = F.local_response_norm(x, *network.lrn_args) if block.has_lrn else x
            x = F.max_pool2d(x, *block.pool) if block.pool else x
        x = x.permute(0, 2, 3, 1).flatten(1)
        for index in range(1, len(network.dense_widths)):
            x = F.dropout(F.relu(F.linear(x, *self.params[f"dense{index}"])), network.dropout_rate, training)
        return F.cross_entropy(F.linear(x, *self.params[f"dense{len(network.dense_widths)}"]), self.labels)

    def make_step(self, use_compile: bool) -> Callable[[], None]:
        compute_loss = torch.compile(self.compute_loss, dynamic=False) if use_compile else self.compute_loss

        def run_step() -> None:
            self.optimizer.zero_grad()
            compute_loss().backward()
            self.optimizer.step()

        return run_step
