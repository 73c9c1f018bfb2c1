"""Advances utterances through the generation graph, as the rows of one batch."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from genexport.errors import InputError
from genexport.runtime.arrays import Array, Arrays
from genexport.runtime.bundle.signature import Signature
from genexport.runtime.sessions.session import Session
from genexport.runtime.wavenet.feed import Conditioner, NoiseSource

PRIMING_CALL = 128


class Rollout(NamedTuple):
    """Generated samples, each (samples,)."""

    audio: Array
    draws: Array  # what is fed back: the class, or the value before decoding
    choices: Array  # the class or mixture component that the uniform picked
    log_probs: Array

    @classmethod
    def joined(cls, pieces: Iterable["Rollout"], arrays: Arrays) -> "Rollout":
        return cls(*(arrays.join(list(parts)) for parts in zip(*pieces, strict=True)))


@dataclass
class Utterance:
    index: int
    conditioner: Conditioner
    noise: NoiseSource
    limit: float = float("inf")  # the sample at which to stop, if before the mel's end

    @property
    def ready(self) -> int:
        return int(min(self.conditioner.ready, self.limit - self.conditioner.position))


class Batch:
    """Utterances, longest first, and their state."""

    def __init__(self, session: Session, signature: Signature, arrays: Arrays, rows: list[Utterance], shrinks: bool):
        self.session = session
        self.stride = signature.stride
        self.arrays = arrays
        self.rows = rows
        self.shrinks = shrinks
        self.state = arrays.zeros(len(rows), int(signature.input("state").shape[1]))
        self.channels = int(signature.input("condition").shape[2])

    def prime(self, forward: Session, input_channels: int, samples: int) -> None:
        """Give each row a silent past. A blank one, in mid-utterance, can kick a model into a lasting whistle."""
        rows = len(self.rows)
        x = self.arrays.zeros(PRIMING_CALL, len(self.rows), input_channels)
        if input_channels > 1:  # one-hot, and the middle class is silence
            x[:, :, input_channels // 2] = 1.0
        condition = self.arrays.zeros(PRIMING_CALL, rows, self.channels)
        for i, row in enumerate(self.rows):
            condition[:, i] = row.conditioner.take(1)
            row.conditioner.position -= 1
        for _ in range(math.ceil(samples / PRIMING_CALL)):
            self.state = forward.run({"x": x, "condition": condition, "state": self.state})["next_state"]

    def advance(self, most: int) -> list[tuple[int, Rollout]]:
        """Up to `most` more samples of each row. A count that is not a multiple of the stride ends its row."""
        counts = [min(row.ready, most) for row in self.rows]
        if self.shrinks and not counts[-1]:
            active = counts.index(0)
            self.rows = self.rows[:active]
            self.state = self.state[:active]
            counts = counts[:active]
        samples = math.ceil(counts[0] / self.stride) * self.stride
        condition, noise = (self.arrays.zeros(samples, len(counts), width) for width in (self.channels, 2))
        active_rows = [(i, row, count) for i, (row, count) in enumerate(zip(self.rows, counts, strict=True)) if count]
        for i, row, count in active_rows:
            condition[:count, i] = row.conditioner.take(count)
            noise[:count, i] = row.noise.take(count)
        outputs = self.session.run({"condition": condition, "noise": noise, "state": self.state})
        self.state = outputs["next_state"]
        if self.arrays.xp.isnan(outputs["audio"] + outputs["log_probs"]).any():
            raise InputError("Generation gave NaN: the mel or the noise is too large for this model and precision.")
        pieces = []
        for i, row, count in active_rows:
            pieces.append((row.index, Rollout(*(outputs[name][:count, i] for name in Rollout._fields))))
        return pieces
