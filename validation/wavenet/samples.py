"""Reads the user's mels, and the recordings that they were made from."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from genexport.errors import InputError, first_line
from genexport.runtime.arrays import HOST
from genexport.runtime.files.inputs import ARRAY_SUFFIXES, read_array
from genexport.runtime.wavenet.driver import require_speaker
from genexport.runtime.wavenet.mel_files import read_mel, require_usual_range
from genexport.validation.checks.scoring import Sample

MAX_PADDING_FRAMES = 8  # tools differ in how they pad a recording for its mel


def read_samples(
    config: Mapping[str, Any],
    inputs: Sequence[Path],
    targets: Sequence[Path],
    speaker: int | None = None,
    layout: str | None = None,
    any_range: bool = False,
) -> list[Sample]:
    require_speaker(config, speaker)
    samples = []
    for i, path in enumerate(inputs):
        mel = read_mel(path, config, layout)
        audio = None
        if targets:
            if not any_range:  # such a mel would make a right config look wrong
                require_usual_range(mel, path, config["family"])
            audio = _recording_of(mel, path, targets[i], config)
        samples.append(Sample(path.name, mel, audio, label=speaker))
    return samples


def _recording_of(mel: np.ndarray, mel_path: Path, path: Path, config: Mapping[str, Any]) -> np.ndarray:
    """The recording at `path`, with its first sample at the mel's first frame."""
    changed_for_training = config["postprocess"] or config["global_gain_scale"] != 1 or config["input_type"] != "raw"
    if path.name.endswith("-wave.npy") and changed_for_training:
        raise InputError(
            f"{path} is named like r9y9's training targets, which have the gain, pre-emphasis or companding applied.\n"
            f"Give the recording itself."
        )
    audio = _read_recording(path, config)
    hop = int(np.prod(config["upsample_scales"]))
    shortfall = mel.shape[1] * hop - len(audio)
    if abs(shortfall) > MAX_PADDING_FRAMES * hop or len(audio) < hop:
        raise InputError(f"{path} has {len(audio):,} samples, but {mel_path} covers {mel.shape[1] * hop:,}.")
    if config["family"] == "r9y9-0.1" and shortfall > hop:  # its analysis puts whole hops of zeros before the audio
        return np.pad(audio, (shortfall // hop * hop, 0))
    return audio


def _read_recording(path: Path, config: Mapping[str, Any]) -> np.ndarray:

    if path.suffix.lower() in ARRAY_SUFFIXES:
        audio = read_array(path, ("audio", "wav")).squeeze()
        rate = config["sample_rate"]
    else:
        try:
            audio, rate = soundfile.read(path, dtype="float32")
        except soundfile.SoundFileError as error:
            raise InputError(f"{path} cannot be read as audio: {first_line(error)}") from error
    if config["sample_rate"] not in (None, rate):
        raise InputError(f"{path} is at {rate:,} Hz, but the model is at {config['sample_rate']:,} Hz.")
    checked: np.ndarray = HOST.floats(audio, str(path))
    if checked.ndim != 1 or np.abs(checked).max(initial=0) > 1.001:
        raise InputError(f"{path} must be one channel of audio between -1 and 1.")
    return checked
