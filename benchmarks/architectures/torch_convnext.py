"""The PyTorch port of the ConvNeXt stage."""

import torch
from torch import Tensor, nn

from benchmarks.architectures.convnext import BLOCK_COUNT, CHANNELS, EPSILON, EXPANSION, PATCH_SIZE


class _ChannelsLastSequential(nn.Sequential):
    """Applies layers that expect NHWC to an NCHW tensor."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        hidden_channels = EXPANSION * CHANNELS
        self.depthwise = nn.Conv2d(CHANNELS, CHANNELS, 7, padding=3, groups=CHANNELS)
        self.mlp = _ChannelsLastSequential(
            nn.LayerNorm(CHANNELS, EPSILON),
            nn.Linear(CHANNELS, hidden_channels),
            nn.GELU(),
            nn.Linear(hidden_channels, CHANNELS),
        )
        self.scale = nn.Parameter(torch.ones(CHANNELS))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.scale[:, None, None] * self.mlp(self.depthwise(x))


def build_model() -> nn.Module:
    stem = nn.Conv2d(3, CHANNELS, PATCH_SIZE, PATCH_SIZE), _ChannelsLastSequential(nn.LayerNorm(CHANNELS, EPSILON))
    return nn.Sequential(*stem, *(_Block() for _ in range(BLOCK_COUNT)))
