"""What a check offers the HTML report to draw and to play."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:  # `build` reports without torch when it has nothing to do
    from torch import Tensor


class ErrorChart(NamedTuple):
    caption: str
    errors: np.ndarray  # one for each draw
    tolerances: np.ndarray  # the same


class Recording(NamedTuple):
    caption: str
    audio: np.ndarray
    sample_rate: int


class Picture(NamedTuple):
    caption: str
    levels: np.ndarray  # (height, width, 3), from 0 to 255


@dataclass(frozen=True)
class Exhibits:
    chart: ErrorChart
    recordings: tuple[Recording, ...] = ()
    pictures: tuple[Picture, ...] = ()


def log_probability_chart(errors: "Tensor", tolerances: "Tensor") -> ErrorChart:
    """For fp32, where each draw has a tolerance of its own."""
    caption = "The error of each draw's log-probability"
    return ErrorChart(caption, errors.abs().flatten().cpu().numpy(), tolerances.flatten().cpu().numpy())


def divergence_chart(divergence: "Tensor", most_bits: float) -> ErrorChart:
    """For a lower precision, where only the mean over all draws is limited. `divergence` is in nats."""
    accumulated = divergence.flatten().cumsum(0).cpu().numpy() / divergence.numel() / np.log(2)
    caption = "The mean KL divergence in bits, as the draws add up to it"
    return ErrorChart(caption, accumulated, np.full_like(accumulated, most_bits))
