"""The PyTorch port of the U-Net."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.architectures.torch_layers import build_conv_norm
from benchmarks.architectures.unet import BOTTLENECK_CHANNELS, CLASS_COUNT, LEVEL_CHANNELS


def _build_double_conv(in_channels: int, out_channels: int) -> nn.Module:
    conv1, conv2 = build_conv_norm(in_channels, out_channels, 3), build_conv_norm(out_channels, out_channels, 3)
    return nn.Sequential(conv1, nn.ReLU(inplace=True), conv2, nn.ReLU(inplace=True))


class _UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(map(_build_double_conv, (3, *LEVEL_CHANNELS), LEVEL_CHANNELS))
        self.bottleneck = _build_double_conv(LEVEL_CHANNELS[-1], BOTTLENECK_CHANNELS)
        self.upsamplers = nn.ModuleList(
            nn.ConvTranspose2d(2 * width, width, 2, 2) for width in reversed(LEVEL_CHANNELS)
        )
        self.decoders = nn.ModuleList(_build_double_conv(2 * width, width) for width in reversed(LEVEL_CHANNELS))
        self.head = nn.Conv2d(LEVEL_CHANNELS[0], CLASS_COUNT, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for encoder in self.encoders:
            skips.append(encoder(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.bottleneck(x)
        for upsampler, decoder in zip(self.upsamplers, self.decoders, strict=True):
            x = decoder(torch.cat([upsampler(x), skips.pop()], dim=1))
        return self.head(x)


def build_model() -> nn.Module:
    return _UNet()
