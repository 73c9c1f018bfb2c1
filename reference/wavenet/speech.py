"""Mels of speech and of its pauses, fitted to any WaveNet's bands and scale.

A trained voice is surest of itself in a pause, where it may predict a sample to within two steps of 16-bit audio. An
error that loud speech hides is large there, and random mels never get that quiet.
"""

from importlib.resources import files

import numpy as np

from genexport.reference.wavenet.config import WaveNetConfig

# For each family: the usual mean and deviation of a mel of speech, and its least and greatest value.
SCALES = {
    "r9y9-0.2": (0.0, 1.0, -np.inf, np.inf),
    "r9y9-0.1": (0.45, 0.17, 0.0, 1.0),
    "amphion": (-5.0, 2.0, np.log(1e-5), np.inf),
}
# Of the built-in sentence: the first frame, the frame after the last, and by how many deviations to lower them.
STRETCHES = {
    "speech": (67, 115, 0.0),
    "quiet speech": (67, 115, 2.0),
    "a pause": (48, 67, 0.0),
    "silence": (56, 67, 2.0),
}


def in_family_scale(config: WaveNetConfig, standardised: np.ndarray) -> np.ndarray:
    """From a log-mel of about zero mean and unit variance."""
    mean, deviation, least, greatest = SCALES[config.family]
    return np.asarray(np.clip(mean + deviation * standardised, least, greatest), np.float32)


def speech_mel(config: WaveNetConfig, stretch: str, frames: int) -> np.ndarray:
    """(bands, frames). The stretch is played faster or slower to fill them."""
    first, end, lowered_by = STRETCHES[stretch]
    with files(__package__).joinpath("voice", "hello-feats.npy").open("rb") as file:
        sentence = np.load(file).T
    bands = np.linspace(0, len(sentence) - 1, config.cin_channels).round().astype(int)
    times = np.linspace(first, end - 1, frames).round().astype(int)
    return in_family_scale(config, sentence[np.ix_(bands, times)] - lowered_by)
