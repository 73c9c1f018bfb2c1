"""The networks that bring a mel from frame rate to sample rate."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from genexport.reference.wavenet.layers import WeightNormed


class Stretch(nn.Module):
    """Repeats each time step."""

    def __init__(self, scale: int) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, c: Tensor) -> Tensor:
        return c.repeat_interleave(self.scale, dim=-1)


class Smooth(WeightNormed):
    """Filters every band along time with one kernel of 2 * scale + 1 taps."""

    def __init__(self, scale: int) -> None:
        super().__init__(torch.full((1, 1, 1, 2 * scale + 1), 1 / (2 * scale + 1)), None)
        self.scale = scale

    def forward(self, c: Tensor) -> Tensor:
        return F.conv2d(c, self.kernel(), padding=(0, self.scale))


class UpsampleNetwork(nn.Module):
    """Stretches and smooths, once per scale."""

    def __init__(self, scales: Sequence[int]) -> None:
        super().__init__()
        self.up_layers = nn.Sequential(*(layer for scale in scales for layer in (Stretch(scale), Smooth(scale))))

    def forward(self, c: Tensor) -> Tensor:
        upsampled: Tensor = self.up_layers(c[:, None])
        return upsampled[:, 0]


class ConvInUpsampleNetwork(nn.Module):
    """(batch, bands, frames + 2 * cin_pad) -> (batch, bands, frames * hop).

    r9y9 drops the padding frames in `conv_in`. Amphion (`crop_last`) upsamples them too and cuts them afterwards.
    """

    def __init__(self, upsample_scales: Sequence[int], cin_pad: int, cin_channels: int, crop_last: bool = True) -> None:
        super().__init__()
        self.cropped_frames = cin_pad if crop_last else 0
        self.conv_in = nn.Conv1d(cin_channels, cin_channels, 2 * cin_pad + 1, padding=self.cropped_frames, bias=False)
        self.upsample = UpsampleNetwork(upsample_scales)

    def forward(self, mel: Tensor) -> Tensor:
        frames = self.conv_in(mel)
        c: Tensor = self.upsample(frames)
        crop = self.cropped_frames * (c.size(-1) // frames.size(-1))
        return c[:, :, crop : c.size(-1) - crop]


class TransposedStage(WeightNormed):
    """One stage of r9y9 0.1: spreads each step over `scale` steps, mixing neighbouring bands."""

    def __init__(self, scale: int, bands: int) -> None:
        super().__init__(torch.full((1, 1, bands, scale), 1 / bands), 1)
        self.scale = scale
        self.bands = bands

    def forward(self, c: Tensor) -> Tensor:
        return F.conv_transpose2d(c, self.kernel(), self.bias, stride=(1, self.scale), padding=(self.bands // 2, 0))
