"""Cuts an utterance into overlapping segments that are generated side by side, and joins them again."""

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from genexport.runtime.arrays import Array, Arrays

MAX_PRIMING = 1024  # samples of silence before a segment
WARM_UP = 256  # samples that a segment spends finding the signal from silence; they are thrown away
FADE = 256
SHORTEST = 4096
SEGMENTS = 48  # the same on every machine, so that a seed gives the same audio everywhere
ROUND_SAMPLES = 2**20  # how much of an utterance is held at once


def cut(first: int, last: int) -> list[int]:
    """The boundaries of equal segments."""
    count = max(min(SEGMENTS, (last - first) // SHORTEST), 1)
    return [first + (last - first) * i // count for i in range(count + 1)]


def rounds(samples: int) -> Iterator[list[tuple[int, int]]]:
    """Batches of segments, each from its first sample to its last. All but the first start early."""
    count = math.ceil(samples / ROUND_SAMPLES)
    for i in range(count):
        bounds = cut(samples * i // count, samples * (i + 1) // count)
        yield [(max(first - WARM_UP - FADE, 0), last) for first, last in itertools.pairwise(bounds)]


def joined(segments: Iterable[Array], arrays: Arrays) -> Iterator[Array]:
    # Two takes of the same samples have unrelated phases, so it is their power that must add up to one.
    angle = ((np.arange(FADE) + 0.5) * (np.pi / 2 / FADE)).astype(np.float32)
    falling = arrays.move(np.cos(angle))
    rising = arrays.move(np.sin(angle))
    ending = None
    for audio in segments:
        if ending is not None:
            yield (ending * falling + audio[WARM_UP : WARM_UP + FADE] * rising).clip(-1.0, 1.0)
            audio = audio[WARM_UP + FADE :]
        yield audio[:-FADE]
        ending = audio[-FADE:]
    yield ending
