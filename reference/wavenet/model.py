"""The eager WaveNet: the oracle for every export."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from genexport.errors import InputError
from genexport.reference.wavenet import output
from genexport.reference.wavenet.config import WaveNetConfig
from genexport.reference.wavenet.layers import CausalConv1d, Conv1d1x1, ResidualConv1dGLU, WeightNormed, convolve
from genexport.reference.wavenet.upsample import ConvInUpsampleNetwork, TransposedStage


class WaveNet(nn.Module):
    """A mel-conditioned WaveNet. `cfg` is a WaveNetConfig, or Amphion's object with a VOCODER section."""

    def __init__(self, cfg: Any) -> None:
        super().__init__()
        self.cfg = cfg
        self.config = config = cfg if isinstance(cfg, WaveNetConfig) else WaveNetConfig.from_amphion(cfg)
        self.scalar_input = config.scalar_input
        self.out_channels = config.out_channels
        self.layers = config.layers
        self.stacks = config.stacks
        self.kernel_size = config.kernel_size
        self.cin_channels = config.cin_channels
        self.mel_frame_pad = config.cin_pad
        self.upsample_scales = config.upsample_scales
        self.receptive_field = config.receptive_field
        self.residual_channels = config.residual_channels
        self.gate_channels = config.gate_channels
        self.skip_out_channels = config.skip_out_channels
        self.dropout = config.dropout

        skip = config.skip_out_channels
        self.first_conv = Conv1d1x1(config.in_channels, config.residual_channels)
        self.conv_layers = nn.ModuleList(
            ResidualConv1dGLU(
                config.residual_channels,
                config.gate_channels,
                config.kernel_size,
                skip,
                config.cin_channels,
                config.gin_channels,
                dilation,
                config.dropout,
                condition_bias=config.family == "r9y9-0.1",
            )
            for dilation in config.dilations
        )
        self.last_conv_layers = nn.ModuleList(
            [nn.ReLU(), Conv1d1x1(skip, skip), nn.ReLU(), Conv1d1x1(skip, config.out_channels)]
        )
        self.embed_speakers = nn.Embedding(config.n_speakers, config.gin_channels) if config.n_speakers else None
        if config.family == "r9y9-0.1":
            stages = [TransposedStage(scale, config.freq_axis_kernel_size) for scale in config.upsample_scales]
            self.upsample_conv = nn.Sequential(*(layer for stage in stages for layer in (stage, nn.ReLU())))
        else:
            self.upsample_net = ConvInUpsampleNetwork(
                config.upsample_scales, config.cin_pad, config.cin_channels, crop_last=config.family == "amphion"
            )

    def forward(self, x: Tensor, mel: Tensor, softmax: bool = False, speaker: Tensor | None = None) -> Tensor:
        """x (batch, channels, frames * hop), mel (batch, bands, frames + 2 * pad) -> (batch, out, frames * hop)."""
        c = self.upsample(mel)
        g = self._speaker_vectors(speaker)
        if c.size(-1) != x.size(-1):
            raise InputError(f"The mel covers {c.size(-1)} samples, but x has {x.size(-1)}.")
        logits = self._network(x, c, None if g is None else g[:, :, None], step=False)
        return logits.softmax(dim=1) if softmax else logits

    def upsample(self, mel: Tensor) -> Tensor:
        c: Tensor = (
            self.upsample_conv(mel[:, None])[:, 0] if self.config.family == "r9y9-0.1" else self.upsample_net(mel)
        )
        return c

    def pad_mel(self, mel: Tensor) -> Tensor:
        """Repeat the edge frames, so that n frames give n * hop samples."""
        return F.pad(mel, (self.config.cin_pad, self.config.cin_pad), mode="replicate")

    @torch.no_grad()
    def draw(self, mel: Tensor, noise: Tensor, speaker: Tensor | None = None) -> Tensor:
        """Raw draws (batch, time), one at a time, from mel (batch, bands, frames) and noise (batch, time, 2)."""
        c = self.upsample(self.pad_mel(mel))
        g = self._speaker_vectors(speaker)
        draws = [mel.new_full((mel.size(0),), self.config.first_draw)]
        self.clear_buffer()
        for t in range(c.size(-1)):
            logits = self._network(output.as_input(self.config, draws[-1]), c[:, :, t], g, step=True)
            choice = output.choose(self.config, logits, noise[:, t, :1])
            draws.append(output.value_of(self.config, logits, choice, noise[:, t, 1:])[:, 0])
        self.clear_buffer()
        return torch.stack(draws[1:], dim=1)

    def generate(self, mel: Tensor, noise: Tensor | None = None, speaker: Tensor | None = None) -> Tensor:
        """The waveform (batch, frames * hop). Without `noise`, torch's generator supplies it."""
        if noise is None:
            uniform = mel.new_empty(mel.size(0), mel.size(2) * self.config.hop_size, 2).uniform_(1e-5, 1 - 1e-5)
            noise = output.noise_from(self.config, uniform)
        return output.decode(self.config, self.draw(mel, noise, speaker))

    def clear_buffer(self) -> None:
        """Forget the past steps of sample-by-sample generation."""
        for module in self.modules():
            if isinstance(module, CausalConv1d):
                module.clear_buffer()

    def make_generation_fast_(self) -> None:
        """Fold weight norm into plain weights."""
        for module in self.modules():
            if isinstance(module, WeightNormed):
                module.fold_()

    def _speaker_vectors(self, speaker: Tensor | None) -> Tensor | None:
        if (speaker is None) != (self.embed_speakers is None):
            raise InputError(f"This model has {self.config.n_speakers} speakers, but speaker is {speaker}.")
        return None if self.embed_speakers is None or speaker is None else self.embed_speakers(speaker.reshape(-1))

    def _network(self, x: Tensor, c: Tensor, g: Tensor | None, step: bool) -> Tensor:
        x = convolve(self.first_conv, x, step)
        skips = x.new_zeros(())
        for layer, scale in zip(self.conv_layers, self.config.skip_scales, strict=True):
            x, skip = layer(x, c, g, step)
            skips = skips + skip * scale
        for layer in self.last_conv_layers:
            skips = convolve(layer, skips, step)
        return skips
