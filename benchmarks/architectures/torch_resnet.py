"""The PyTorch port of ResNet-18."""

from torch import Tensor, nn

from benchmarks.architectures.resnet import CLASS_COUNT, STAGES, STEM_CHANNELS
from benchmarks.architectures.torch_layers import build_classifier, build_conv_norm


class _Block(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        conv1, conv2 = (
            build_conv_norm(in_channels, out_channels, 3, stride),
            build_conv_norm(out_channels, out_channels, 3),
        )
        self.body = nn.Sequential(conv1, nn.ReLU(inplace=True), conv2)
        self.shortcut = nn.Identity() if stride == 1 else build_conv_norm(in_channels, out_channels, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


def build_model() -> nn.Module:
    layers, in_channels = (
        [build_conv_norm(3, STEM_CHANNELS, 7, stride=2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, padding=1)],
        STEM_CHANNELS,
    )
    for out_channels, stride in STAGES:
        layers += [_Block(in_channels, out_channels, stride), _Block(out_channels, out_channels, 1)]
        in_channels = out_channels
    return nn.Sequential(*layers, *build_classifier(in_channels, CLASS_COUNT))
