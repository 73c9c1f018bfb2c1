"""From the network's output to a draw, and from draws to a waveform."""

import math

import torch
from torch import Tensor

from genexport.reference.sampling import pick
from genexport.reference.wavenet.config import WaveNetConfig


def class_logits(config: WaveNetConfig, logits: Tensor) -> Tensor:
    """The logits of the choice that the uniform makes: a class or a mixture component. Channels are last."""
    if not config.scalar_input:
        return logits
    return logits[..., : config.out_channels // 3] if config.out_channels > 2 else logits[..., :1] * 0.0


def components(config: WaveNetConfig, logits: Tensor) -> tuple[Tensor, Tensor]:
    """The means and floored log-scales of a scalar output."""
    count = max(config.out_channels // 3, 1)
    means = logits[..., -2 * count : -count]
    log_scales = logits[..., -count:]
    return means, log_scales if config.log_scale_min is None else log_scales.clamp(min=config.log_scale_min)


def choose(config: WaveNetConfig, logits: Tensor, uniform: Tensor) -> Tensor:
    if config.scalar_input and config.out_channels <= 3:
        return (uniform * 0.0).long()
    return pick(class_logits(config, logits).softmax(-1), uniform)


def value_of(config: WaveNetConfig, logits: Tensor, choice: Tensor, variate: Tensor) -> Tensor:
    """The raw draw for a choice (..., 1): the class itself, or a value of that component."""
    if not config.scalar_input:
        return choice.to(logits.dtype)
    means, log_scales = components(config, logits)
    return (means.gather(-1, choice) + log_scales.gather(-1, choice).exp() * variate).clamp(-1.0, 1.0)


def log_probability(config: WaveNetConfig, logits: Tensor, choice: Tensor, variate: Tensor) -> Tensor:
    """Of the class; or the joint log-density of the component and its value before clipping."""
    chosen = class_logits(config, logits).log_softmax(-1).gather(-1, choice)
    if not config.scalar_input:
        return chosen
    return chosen + unit_log_density(config, variate) - components(config, logits)[1].gather(-1, choice)


def unit_log_density(config: WaveNetConfig, variate: Tensor) -> Tensor:
    if config.output_distribution == "Normal":
        return variate * variate * -0.5 - 0.5 * math.log(2 * math.pi)
    tail = -variate.abs()
    return tail - (tail.exp() + 1.0).log() * 2.0


def expand(config: WaveNetConfig, draws: Tensor) -> Tensor:
    """Undo the mu-law companding, if there is any."""
    if config.input_type == "raw":
        return draws
    y = draws if config.scalar_input else draws * (2 / config.mu) - 1.0
    return y.sign() * ((y.abs() * math.log1p(config.mu)).exp() - 1.0) / config.mu


def decode(config: WaveNetConfig, draws: Tensor) -> Tensor:
    """Raw draws (batch, time) -> waveform."""
    audio = expand(config, draws)
    if config.deemphasis:
        steps = list(audio.unbind(-1))
        for t in range(1, len(steps)):
            steps[t] = steps[t] + config.deemphasis * steps[t - 1]
        audio = torch.stack(steps, dim=-1)
    return (audio / config.gain).clamp(-1.0, 1.0)


def emphasise(config: WaveNetConfig, audio: Tensor) -> Tensor:
    """Waveform (..., time) -> the signal that the model was trained on, before companding."""
    x = audio * config.gain
    return x - config.deemphasis * torch.nn.functional.pad(x, (1, -1))


def compand(config: WaveNetConfig, signal: Tensor) -> Tensor:
    if config.input_type == "raw":
        return signal
    return signal.sign() * torch.log1p(config.mu * signal.abs()) / math.log1p(config.mu)


def encode(config: WaveNetConfig, signal: Tensor) -> Tensor:
    """An emphasised signal -> the raw draws that expand to it."""
    y = compand(config, signal.clamp(-1.0, 1.0))
    return y if config.scalar_input else ((y + 1) / 2 * config.mu).round().clamp(max=config.out_channels - 1)


def noise_from(config: WaveNetConfig, uniform: Tensor) -> Tensor:
    """Two uniforms (..., 2) -> the noise of one draw: the first, and the variate that the second stands for."""
    normal = config.output_distribution == "Normal"
    variate = torch.special.ndtri(uniform[..., 1]) if normal else uniform[..., 1].logit()
    return torch.stack([uniform[..., 0], variate], dim=-1)


def as_input(config: WaveNetConfig, draws: Tensor) -> Tensor:
    """Raw draws (batch, ...) -> network input (batch, channels, ...)."""
    if config.scalar_input:
        return draws[:, None]
    return torch.nn.functional.one_hot(draws.long(), config.out_channels).to(draws.dtype).movedim(-1, 1)
