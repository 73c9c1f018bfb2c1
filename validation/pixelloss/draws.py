"""Judges the pixels that a head drew, against the eager head."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from genexport.validation.checks.comparison import MAX_KL, compare, gate
from genexport.validation.checks.draws import check_choices, check_choices_roughly
from genexport.validation.checks.exhibits import ErrorChart, divergence_chart, log_probability_chart
from genexport.validation.checks.outcome import Outcome
from genexport.validation.checks.tolerances import EPSILON, ROUNDING_FACTOR

AXES = ["row", "channel"]


class Sampling(NamedTuple):
    temperature: float
    cfg: Any  # a number, or a tensor with one for each pixel
    threshold: float


class Drawn(NamedTuple):
    """What an artifact drew, and what eager would draw each colour from, given the artifact's earlier colours."""

    ids: Tensor  # (pixels, 3)
    log_probs: Tensor  # (pixels, 3)
    uniform: Tensor  # (pixels, 3, 1)
    eager_logits: Tensor  # (pixels, 3, 256)


def _cfg_and_gain(drawn: Drawn, settings: Sampling) -> tuple[Tensor, Tensor]:
    """Each is (pixels or 1, 1). The gain is how much the settings magnify an error of the logits."""
    cfg = torch.as_tensor(settings.cfg).to(drawn.eager_logits).reshape(-1, 1)
    return cfg, abs(settings.temperature) * (cfg.abs() + (cfg - 1).abs())


def exact_draws(
    drawn: Drawn, settings: Sampling, conditional_logits: Tensor, logit_error: float
) -> tuple[list[Outcome], ErrorChart]:
    """For fp32. The logits and their allowed error are those before the temperature and the guidance."""
    ids, log_probs, uniform, eager_logits = drawn
    cfg, gain = _cfg_and_gain(drawn, settings)
    expected = log_probs_of(eager_logits, ids)
    allowed = gain * logit_error + ROUNDING_FACTOR * EPSILON * (1 + eager_logits.abs().amax(-1))

    # The threshold is a boundary too: a level within rounding of it may fall on either side.
    conditional = (conditional_logits * settings.temperature).log_softmax(-1)
    from_threshold = (conditional - math.log(max(settings.threshold, 1e-300))).abs()
    doubtful = (from_threshold < logit_error * settings.temperature).any(-1) & (cfg != 1)
    forgiven = doubtful & ((log_probs - expected).abs() > allowed) & log_probs.isfinite()
    log_probs = log_probs.where(~forgiven, expected)

    guided_error = gain[..., None] * logit_error
    chosen = check_choices(ids[..., None], eager_logits.softmax(-1), uniform, guided_error, AXES, forgiven[..., None])
    outcomes = [
        replace(chosen, excused=max(chosen.excused, int(forgiven.sum()))),
        compare("a log-probability", log_probs, expected, allowed, AXES),
    ]
    return outcomes, log_probability_chart(log_probs - expected, allowed)


def gated_draws(drawn: Drawn, settings: Sampling) -> tuple[list[Outcome], ErrorChart]:
    """For a lower precision. The gate is on the error before the temperature and the guidance magnify it."""
    gain = _cfg_and_gain(drawn, settings)[1].clamp(min=1.0)
    mean_gain = float(gain.mean())
    log_ratio = (drawn.log_probs - log_probs_of(drawn.eager_logits, drawn.ids)) / gain
    log_ratio = log_ratio.clamp(-1.0, 1.0)  # a level that crosses the threshold is an outlier
    divergence = log_ratio.square() / 2
    gated = gate(divergence, -log_ratio)
    if mean_gain > 1:
        gated = replace(gated, detail=f"{gated.detail}, with errors divided by {mean_gain:.3g}")
    follows = check_choices_roughly(drawn.ids[..., None], drawn.eager_logits.softmax(-1), drawn.uniform, mean_gain)
    return [gated, follows], divergence_chart(divergence, MAX_KL)


def log_probs_of(logits: Tensor, ids: Tensor) -> Tensor:
    return torch.log_softmax(logits, -1).gather(-1, ids[..., None])[..., 0]
