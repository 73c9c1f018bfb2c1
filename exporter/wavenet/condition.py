"""The upsampler and the speaker look-up, as matrix multiplications: a GPU would run convolutions in TF32."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from genexport.exporter.graph import Constants
from genexport.reference.wavenet.model import WaveNet
from genexport.reference.wavenet.upsample import Smooth, TransposedStage


def _windows(x: Tensor, width: int, axis: int) -> Tensor:
    """Each run of `width` steps along axis 1 or 2 of a 3-D tensor, on a new last axis."""
    cuts = [slice(i, i + 1 - width or None) for i in range(width)]
    return torch.cat([(x[:, cut] if axis == 1 else x[:, :, cut]).unsqueeze(3) for cut in cuts], 3)


class SmoothedStretch(Constants):
    """Repeat-then-filter: each output phase is a mix of three neighbouring input steps."""

    phases: Tensor

    def __init__(self, eager: Smooth) -> None:
        super().__init__()
        scale = eager.scale
        kernel = eager.kernel().flatten()
        sources = (torch.arange(2 * scale + 1)[:, None] + torch.arange(scale)) // scale  # (tap, phase)
        self.constant("phases", torch.stack([((sources == i) * kernel[:, None]).sum(0) for i in range(3)]))

    def forward(self, c: Tensor, mask: Tensor) -> Tensor:
        inside = (c.reshape(c.size(0), c.size(1), mask.size(2), -1) * mask.unsqueeze(3)).flatten(2, 3)
        return torch.matmul(_windows(F.pad(inside, (1, 1)), 3, axis=2), self.phases).flatten(2, 3)


class BandMixingStretch(Constants):
    """The transposed convolution: each output phase is a mix of neighbouring bands. It never looks across time."""

    phases: Tensor
    bias: Tensor

    def __init__(self, eager: TransposedStage) -> None:
        super().__init__()
        self.bands = eager.bands
        self.constant("phases", eager.kernel()[0, 0].flip(0))
        self.constant("bias", cast(Tensor, eager.bias))

    def forward(self, c: Tensor, mask: Tensor) -> Tensor:
        windows = _windows(F.pad(c, (0, 0, self.bands // 2, self.bands // 2)), self.bands, axis=1)
        return (torch.matmul(windows, self.phases) + self.bias).relu().flatten(2, 3)


class Condition(Constants):
    """mel (batch, bands, frames + 2 * pad) -> (frames * hop, batch, bands + speaker channels).

    `mask` (batch, frames + 2 * pad) is 0 outside the utterance, so that a window gives the whole mel's values.
    """

    conv_in: Tensor
    speakers: Tensor

    def __init__(self, eager: WaveNet) -> None:
        super().__init__()
        self.config = eager.config
        self.stages = nn.ModuleList(
            SmoothedStretch(stage) if isinstance(stage, Smooth) else BandMixingStretch(stage)
            for stage in eager.modules()
            if isinstance(stage, Smooth | TransposedStage)
        )
        if self.config.family != "r9y9-0.1":
            self.constant("conv_in", eager.upsample_net.conv_in.weight.flatten(1).T)
        if eager.embed_speakers is not None:
            self.constant("speakers", eager.embed_speakers.weight)

    def forward(self, mel: Tensor, mask: Tensor, speaker: Tensor | None = None) -> tuple[Tensor]:
        config, pad = self.config, self.config.cin_pad
        mask = mask.unsqueeze(1)
        c = mel * mask
        if config.family == "amphion":
            c = F.pad(c, (pad, pad))
        elif pad:
            mask = mask[:, :, : -2 * pad] * mask[:, :, 2 * pad :]
        if config.family != "r9y9-0.1":
            frames = _windows(c, 2 * pad + 1, axis=2).permute(0, 2, 1, 3).flatten(2, 3)
            c = torch.matmul(frames, self.conv_in).permute(0, 2, 1)
        for stage in self.stages:
            c = stage(c, mask)
        if config.family == "amphion" and pad:
            c = c[:, :, pad * config.hop_size : -pad * config.hop_size]
        c = c.permute(2, 0, 1)
        if speaker is not None:
            # ONNX would read a negative index from the end; an index past the end fails in every format.
            vectors = F.embedding(torch.where(speaker < 0, config.n_speakers, speaker), self.speakers)
            c = torch.cat([c, c[:, :, :1] * 0.0 + vectors], 2)
        return (c,)
