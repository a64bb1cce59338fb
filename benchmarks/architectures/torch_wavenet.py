"""The PyTorch port of the WaveNet stack."""

import torch
from torch import Tensor, nn

from benchmarks.architectures.wavenet import DILATIONS, QUANTIZATION_LEVELS, RESIDUAL_CHANNELS, SKIP_CHANNELS


def _build_causal_conv(in_channels: int, out_channels: int, dilation: int) -> nn.Module:
    return nn.Sequential(nn.ConstantPad1d((dilation, 0), 0), nn.Conv1d(in_channels, out_channels, 2, dilation=dilation))


class _WaveNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = _build_causal_conv(1, RESIDUAL_CHANNELS, 1)
        self.dilated = nn.ModuleList(
            _build_causal_conv(RESIDUAL_CHANNELS, 2 * RESIDUAL_CHANNELS, dilation) for dilation in DILATIONS
        )
        self.skips = nn.ModuleList(nn.Conv1d(RESIDUAL_CHANNELS, SKIP_CHANNELS, 1) for _ in DILATIONS)
        self.residuals = nn.ModuleList(nn.Conv1d(RESIDUAL_CHANNELS, RESIDUAL_CHANNELS, 1) for _ in DILATIONS[:-1])
        self.head = nn.Sequential(
            nn.ReLU(),
            nn.Conv1d(SKIP_CHANNELS, SKIP_CHANNELS, 1),
            nn.ReLU(),
            nn.Conv1d(SKIP_CHANNELS, QUANTIZATION_LEVELS, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        x, skip_sum = self.stem(x), 0
        for index, (dilated, skip) in enumerate(zip(self.dilated, self.skips, strict=True)):
            filtered, gate = dilated(x).chunk(2, dim=1)
            gated = torch.tanh(filtered) * torch.sigmoid(gate)
            skip_sum = skip_sum + skip(gated)
            if index < len(self.residuals):
                x = x + self.residuals[index](gated)
        return self.head(skip_sum)


def build_model() -> nn.Module:
    return _WaveNet()
