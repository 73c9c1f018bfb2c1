"""How frames map to samples, and how much context the upsampler needs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

MAX_CALL_SAMPLES = 1024  # bounds the memory of one call, and the wait between two reports of progress


def look_back(config: Mapping[str, Any]) -> int:
    """How many earlier samples one output depends on."""
    return int((config["kernel_size"] - 1) * config["stacks"] * (2 ** (config["layers"] // config["stacks"]) - 1))


@dataclass(frozen=True)
class Geometry:
    family: str
    pad: int  # frames repeated at each end of a mel
    scales: tuple[int, ...]

    @property
    def hop(self) -> int:
        return math.prod(self.scales)

    @property
    def reach(self) -> int:
        """How many samples the upsampling stages see to either side: one step of each stage's input."""
        if self.family == "r9y9-0.1":
            return 0
        return sum(math.prod(self.scales[i:]) for i in range(len(self.scales)))

    @property
    def context_frames(self) -> int:
        return math.ceil(self.reach / self.hop)

    @property
    def kept_frames(self) -> int:
        """The frames in the middle of a window, whose samples are used."""
        return math.ceil(MAX_CALL_SAMPLES / self.hop)

    @property
    def window_frames(self) -> int:
        return self.kept_frames + 2 * (self.context_frames + self.pad)
