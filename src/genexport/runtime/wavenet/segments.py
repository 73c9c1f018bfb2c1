"""Cuts an utterance into overlapping segments that are generated side by side, and joins them again."""

import numpy as np

from genexport.runtime.arrays import Array, Arrays

WARM_UP = 512  # samples that a segment spends finding the signal from silence; they are thrown away
FADE = 256
SHORTEST = 4096


def cut(first: int, last: int, most: int) -> list[int]:
    """The boundaries of up to `most` equal segments."""
    count = max(min(most, (last - first) // SHORTEST), 1)
    return [first + (last - first) * i // count for i in range(count + 1)]


def lead_in(boundary: int) -> int:
    """How many samples before its boundary a segment starts."""
    return WARM_UP + FADE if boundary else 0


def cross_fade(ending: Array, beginning: Array, arrays: Arrays) -> Array:
    """Two takes of the same FADE samples. Their phases are unrelated, so it is their power that must add up to one."""
    angle = ((np.arange(FADE) + 0.5) * (np.pi / 2 / FADE)).astype(np.float32)
    return (ending * arrays.move(np.cos(angle)) + beginning * arrays.move(np.sin(angle))).clip(-1.0, 1.0)
