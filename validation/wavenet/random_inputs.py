"""Random mels and noise for a WaveNet's checks."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from genexport.reference.wavenet import output
from genexport.reference.wavenet.config import WaveNetConfig
from genexport.runtime.arrays import HOST
from genexport.runtime.wavenet.feed import NoiseSource


class Take(NamedTuple):
    """The inputs of one utterance."""

    mel: np.ndarray
    noise: np.ndarray
    speaker: int | None
    recording: np.ndarray | None = None  # that the mel was made from, if the user gave it

    def arrays(self) -> dict[str, np.ndarray]:
        """To save, if a check fails on it."""
        arrays = {"mel": self.mel, "noise": self.noise}
        if self.speaker is not None:
            arrays["speaker"] = np.asarray(self.speaker)
        return arrays


def frames_for(config: WaveNetConfig, samples: int) -> int:
    return math.ceil(samples / config.hop_size)


def random_mel(config: WaveNetConfig, random: np.random.Generator, frames: int) -> np.ndarray:
    """Noise in the family's range, with a level for each band and each frame."""
    bands = config.cin_channels
    mel = sum(random.normal(size=shape) for shape in ((bands, frames), (bands, 1), (1, frames))) / 3**0.5
    if config.family == "r9y9-0.1":
        mel = np.clip(0.5 + 0.2 * mel, 0, 1)
    return np.asarray(mel, np.float32)


def random_noise(config: WaveNetConfig, random: np.random.Generator, samples: int) -> np.ndarray:
    normal = config.output_distribution == "Normal"
    return np.asarray(NoiseSource(HOST, normal, int(random.integers(2**63)), None).take(samples))


def random_take(config: WaveNetConfig, random: np.random.Generator, samples: int) -> Take:
    """Of whole frames, and at least this long."""
    frames = frames_for(config, samples)
    speaker = int(random.integers(config.n_speakers)) if config.n_speakers else None
    mel = random_mel(config, random, frames)
    return Take(mel, random_noise(config, random, frames * config.hop_size), speaker)


def random_forward_inputs(
    config: WaveNetConfig, random: np.random.Generator, batch: int, samples: int
) -> dict[str, Any]:
    """The arguments of `forward`."""
    frames = frames_for(config, samples)
    shape = (batch, frames * config.hop_size)
    draws = random.uniform(-1, 1, shape) if config.scalar_input else random.integers(config.out_channels, size=shape)
    inputs = {
        "x": output.as_input(config, torch.from_numpy(draws).float()).numpy(),
        "mel": np.stack([random_mel(config, random, frames + 2 * config.cin_pad) for _ in range(batch)]),
    }
    if config.n_speakers:
        inputs["speaker"] = random.integers(config.n_speakers, size=batch)
    return inputs
