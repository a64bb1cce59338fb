"""The PyTorch port of wav2vec 2.0's front end."""

import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.architectures.wav2vec2 import ENCODER_CHANNELS, ENCODER_CONVS, MODEL_DIM, POS_GROUPS, POS_KERNEL_SIZE


class _FrontEnd(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        first_conv, *other_convs = (
            nn.Conv1d(in_channels, ENCODER_CHANNELS, kernel_size, stride, bias=False)
            for in_channels, kernel_size, stride in ENCODER_CONVS
        )
        self.encoder = nn.Sequential(first_conv, nn.GroupNorm(ENCODER_CHANNELS, ENCODER_CHANNELS), nn.GELU())
        for conv in other_convs:
            self.encoder.extend([conv, nn.GELU()])
        self.projection = nn.Sequential(nn.LayerNorm(ENCODER_CHANNELS), nn.Linear(ENCODER_CHANNELS, MODEL_DIM))
        pos_conv = nn.Conv1d(MODEL_DIM, MODEL_DIM, POS_KERNEL_SIZE, padding=POS_KERNEL_SIZE // 2, groups=POS_GROUPS)
        self.pos_conv = nn.utils.parametrizations.weight_norm(pos_conv, dim=2)
        self.output_norm = nn.LayerNorm(MODEL_DIM)

    def forward(self, x: Tensor) -> Tensor:
        frames = self.projection(self.encoder(x).transpose(1, 2))
        positions = self.pos_conv(frames.transpose(1, 2))[:, :, :-1]
        return self.output_norm(frames + F.gelu(positions).transpose(1, 2))


def build_model() -> nn.Module:
    return _FrontEnd()
