"""One utterance's conditioning and noise, handed out in order as its mel arrives."""

from typing import NamedTuple

import numpy as np

from genexport.errors import InputError
from genexport.runtime.arrays import Array, Arrays
from genexport.runtime.noise import generator, open_unit
from genexport.runtime.sessions.session import Session
from genexport.runtime.wavenet.geometry import Geometry

LOGISTIC_MARGIN = 1e-5


class NoiseSource:
    """Rows of (uniform, unit variate). They do not depend on how many are taken at a time."""

    def __init__(self, arrays: Arrays, normal: bool, seed: int | None, given: Array | None) -> None:
        self.arrays = arrays
        self.normal = normal
        self.given = given
        self.random = generator(seed, given)
        self.position = 0

    def take(self, count: int) -> Array:
        self.position += count
        if self.given is not None:
            if self.position > len(self.given):
                raise InputError(f"noise has {len(self.given)} rows, but the mel needs at least {self.position}.")
            return self.given[self.position - count : self.position]
        uniform, first, second = self.random.random((count, 3)).T
        if self.normal:
            variate = np.sqrt(-2 * np.log1p(-first)) * np.cos(2 * np.pi * second)
        else:
            inner = LOGISTIC_MARGIN + first * (1 - 2 * LOGISTIC_MARGIN)
            variate = np.log(inner / (1 - inner))
        return self.arrays.move(np.stack([open_unit(uniform), variate.astype(np.float32)], axis=1))


class Window(NamedTuple):
    made_from: tuple[int, int, bool]  # its index, and the conditioner's `frames` and `closed` at the time
    condition: Array


class Conditioner:
    """Upsamples in windows of one shape at fixed places, so the values never depend on how the mel was cut."""

    def __init__(self, session: Session, geometry: Geometry, arrays: Arrays, speaker: int | None) -> None:
        self.session = session
        self.geometry = geometry
        self.arrays = arrays
        self.speaker_input = {} if speaker is None else {"speaker": arrays.move(np.array([speaker], np.int64))}
        self.mel: Array = None  # frames from `dropped` on
        self.dropped = 0  # frames that are no longer needed
        self.frames = 0  # frames that have arrived
        self.position = 0  # samples that have been taken
        self.closed = False  # whether the last frame has arrived
        self.repeated = geometry.pad  # edge frames that are ours to supply
        self.window: Window | None = None  # the last one that was upsampled

    def push(self, mel: Array) -> None:
        if self.mel is None:
            self.mel = mel
        else:
            geometry = self.geometry
            behind = self.position // geometry.hop - geometry.window_frames
            drop = max(behind - self.dropped, 0)
            self.mel = self.arrays.join([self.mel[:, drop:], mel], axis=1)
            self.dropped = self.dropped + drop
        self.frames += mel.shape[1]

    def whole(self, mel: Array, padded: bool = False) -> "Conditioner":
        """Take a complete mel. A `padded` one already has its context frames at both ends."""
        self.push(mel)
        self.closed = True
        if padded:
            self.repeated = 0
        return self

    @property
    def ready(self) -> int:
        """How many more samples the frames so far decide."""
        hop, pad = self.geometry.hop, self.geometry.pad
        if self.closed:
            return (self.frames + 2 * (self.repeated - pad)) * hop - self.position
        return max((self.frames - pad) * hop - self.geometry.reach - self.position, 0)

    def take(self, count: int) -> Array:
        """(count, channels)"""
        per_window = self.geometry.kept_frames * self.geometry.hop
        parts = []
        while count:
            index, first = divmod(self.position, per_window)
            parts.append(self._upsampled(index)[first : first + count])
            self.position += len(parts[-1])
            count -= len(parts[-1])
        return self.arrays.join(parts)

    def _upsampled(self, index: int) -> Array:
        made_from = (index, self.frames, self.closed)
        if self.window is None or self.window.made_from != made_from:
            self.window = Window(made_from, self._upsample(index))
        return self.window.condition

    def _upsample(self, index: int) -> Array:
        geometry = self.geometry
        first = index * geometry.kept_frames - geometry.context_frames - self.repeated
        frames = np.arange(first, first + geometry.window_frames)
        inside = (frames >= -self.repeated) & (frames < self.frames + self.repeated)
        columns = self.arrays.move(frames.clip(0, self.frames - 1) - self.dropped)  # this repeats the edge frames
        inputs = {"mel": self.mel[:, columns][None], "mask": self.arrays.move(inside[None].astype(np.float32))}
        upsampled = self.session.run(inputs | self.speaker_input)["condition"][:, 0]
        if len(upsampled) != (geometry.window_frames - 2 * geometry.pad) * geometry.hop:
            raise InputError("The manifest's upsample_scales and cin_pad do not fit its graphs.\nExport it again.")
        first_kept = geometry.context_frames * geometry.hop
        return upsampled[first_kept : first_kept + geometry.kept_frames * geometry.hop]
