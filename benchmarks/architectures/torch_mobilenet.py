"""The PyTorch port of MobileNetV2."""

from torch import Tensor, nn

from benchmarks.architectures.mobilenet import BLOCKS, CLASS_COUNT, HEAD_CHANNELS, STEM_CHANNELS
from benchmarks.architectures.torch_layers import build_classifier, build_conv_norm


class _Block(nn.Module):
    def __init__(self, in_channels: int, expansion: int, out_channels: int, stride: int) -> None:
        super().__init__()
        hidden_channels = expansion * in_channels
        expand = [] if expansion == 1 else [build_conv_norm(in_channels, hidden_channels, 1), nn.ReLU6(inplace=True)]
        depthwise = [
            build_conv_norm(hidden_channels, hidden_channels, 3, stride, groups=hidden_channels),
            nn.ReLU6(inplace=True),
        ]
        self.body = nn.Sequential(*expand, *depthwise, build_conv_norm(hidden_channels, out_channels, 1))
        self.is_residual = stride == 1 and in_channels == out_channels

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x) if self.is_residual else self.body(x)


def build_model() -> nn.Module:
    layers, in_channels = [build_conv_norm(3, STEM_CHANNELS, 3, stride=2), nn.ReLU6(inplace=True)], STEM_CHANNELS
    for expansion, out_channels, stride in BLOCKS:
        layers.append(_Block(in_channels, expansion, out_channels, stride))
        in_channels = out_channels
    return nn.Sequential(
        *layers,
        build_conv_norm(in_channels, HEAD_CHANNELS, 1),
        nn.ReLU6(inplace=True),
        *build_classifier(HEAD_CHANNELS, CLASS_COUNT),
    )
