"""Reads mels as users save them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from genexport.errors import InputError
from genexport.runtime.arrays import HOST
from genexport.runtime.files.inputs import read_array

LAYOUTS = ("frames-first", "bands-first")
MEL_NAMES = ("mel", "mels", "feats", "c")


def read_mel(path: Path, config: Mapping[str, Any], layout: str | None) -> np.ndarray:
    """(bands, frames), float32 and finite."""
    if layout not in (None, *LAYOUTS):
        raise InputError(f"The layout is {' or '.join(LAYOUTS)}, not {layout!r}.")
    mel = read_array(path, MEL_NAMES)
    bands = config["cin_channels"]
    shape = mel.shape
    while mel.ndim > 2 and len(mel) == 1:
        mel = mel[0]
    if not mel.size:
        raise InputError(f"{path} has no frames: its shape is {shape}.")
    like_channels_of_audio = mel.ndim == 2 and min(mel.shape) <= 2 and max(mel.shape) > 512 and bands not in mel.shape
    if mel.ndim == 1 or like_channels_of_audio:
        raise InputError(f"{path} has shape {shape}, like a waveform; expected a mel of {bands} bands by frames.")
    if mel.ndim != 2:
        raise InputError(f"{path} has shape {shape}; expected one mel of {bands} bands by frames. Save each alone.")
    bands_by_layout = {"frames-first": mel.shape[1], "bands-first": mel.shape[0]}
    fitting = [name for name, size in bands_by_layout.items() if size == bands and layout in (None, name)]
    if not fitting:
        asked = f", {layout}" if layout else ""
        raise InputError(f"{path} has shape {shape}, but the model takes {bands} bands{asked}.")
    if len(fitting) > 1 and bands > 1:
        raise InputError(
            f"{path} is square ({bands} × {bands}).\nSay which way it lies: --layout {' or '.join(LAYOUTS)}"
        )
    checked: np.ndarray = HOST.floats(mel.T if fitting[0] == "frames-first" else mel, str(path))
    return checked


def require_usual_range(mel: np.ndarray, path: Path, family: str) -> None:
    low = mel.min()
    high = mel.max()
    mean = mel.mean(dtype=np.float64)
    spread = mel.std(dtype=np.float64)
    if family == "r9y9-0.1" and (low < -0.5 or high > 1.5):
        expected = "values between 0 and 1"
    # Short clips stray further from the data set's mean than whole utterances do.
    elif family == "r9y9-0.2" and (abs(mean) > (1.5 if mel.shape[1] >= 40 else 3) or spread > 3):
        expected = "about zero mean and unit variance, from the training set's statistics"
    else:
        return
    raise InputError(
        f"{path} runs from {low:.3g} to {high:.3g}, with mean {mean:.3g} and deviation {spread:.3g}, "
        f"but {family} models expect {expected}. The result would be noise.\n"
        f"Normalise it as in training, or go on with --any-range."
    )
