"""Measures of WaveNet draws against eager's logits (samples, channels), all in float64."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from genexport.reference.wavenet import output
from genexport.reference.wavenet.config import WaveNetConfig
from genexport.reference.wavenet.model import WaveNet
from genexport.runtime.wavenet.rollout import Rollout
from genexport.validation.checks.comparison import MAX_KL, compare, gate, worst
from genexport.validation.checks.draws import check_choices, check_choices_roughly
from genexport.validation.checks.exhibits import Exhibits, Recording, divergence_chart, log_probability_chart
from genexport.validation.checks.outcome import Outcome
from genexport.validation.checks.tolerances import EPSILON, ROUNDING_FACTOR, tolerance

USUAL_RATE = 22050  # to play audio at, if the config gives no rate
PCM_STEP = 2 / 65535  # scalar outputs are scored as 16-bit audio


def teacher_inputs(model: WaveNet, mel: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """From a mel (bands, frames) and its draws (samples,): the x and mel with which `forward` predicts each draw."""
    previous = torch.cat([draws.new_full((1,), model.config.first_draw), draws[:-1]])
    return output.as_input(model.config, previous[None]), model.pad_mel(mel[None])


def rollout_parity(config: WaveNetConfig, drawn: Rollout, logits: Tensor, noise: Tensor, allowed: Tensor) -> Outcome:
    """`allowed` is the tolerance of each channel of the logits."""
    uniform, variate = noise.chunk(2, 1)
    choices = drawn.choices[:, None]
    values = output.value_of(config, logits, choices, variate)
    log_probs = output.log_probability(config, logits, choices, variate)
    class_error = float(output.class_logits(config, allowed).max())
    value_error = torch.zeros_like(values)
    log_prob_error = class_error + ROUNDING_FACTOR * EPSILON * (1 + log_probs.abs() + variate.square())
    if config.scalar_input:
        # A value is a mean plus a scale times the variate, and the scale is the exponential of a logit.
        mean_error, scale_error = (x[choices] for x in output.components(replace(config, log_scale_min=None), allowed))
        spread = _scales(config, logits, choices) * variate.abs()
        value_error = mean_error + spread * (scale_error + ROUNDING_FACTOR * EPSILON)
        log_prob_error = log_prob_error + scale_error
    outcomes = [
        check_choices(choices, output.class_logits(config, logits).softmax(-1), uniform, class_error, ["step"]),
        compare("a draw", drawn.draws, values[:, 0], value_error[:, 0], ["step"]),
        compare("a log-probability", drawn.log_probs, log_probs[:, 0], log_prob_error[:, 0], ["step"]),
    ]
    chart = log_probability_chart(drawn.log_probs - log_probs[:, 0], log_prob_error)
    return replace(worst(outcomes), exhibits=Exhibits(chart))


def decoding(config: WaveNetConfig, drawn: Rollout) -> Outcome:
    """The audio is the decoded draws, at every precision."""
    draws = drawn.draws.cpu()[None]
    expected = output.decode(config, draws)[0]
    # Decoding rounds values as large as full scale, and the filter and the gain magnify that.
    floor = ROUNDING_FACTOR * EPSILON / config.gain / (1 - config.deemphasis)
    allowed = max(tolerance(output.decode(config, draws.float())[0], expected), floor)
    return compare("the audio", drawn.audio.cpu(), expected, allowed, ["step"])


def rollout_gate(config: WaveNetConfig, drawn: Rollout, logits: Tensor, noise: Tensor) -> Outcome:
    choices = drawn.choices[:, None]
    ratio = drawn.log_probs[:, None] - _log_probability_of(config, logits, choices, drawn.draws[:, None], noise[:, 1:])
    follows = check_choices_roughly(choices, output.class_logits(config, logits).softmax(-1), noise[:, :1])
    divergence = ratio.square() / 2
    outcome = gate(divergence, -ratio) if follows.passed else follows
    return replace(outcome, exhibits=Exhibits(divergence_chart(divergence, MAX_KL)))


def logits_gate(config: WaveNetConfig, actual: Tensor, expected: Tensor, noise: Tensor) -> Outcome:
    """Draw from eager's distribution, and score the draws under both."""
    uniform, variate = noise.chunk(2, 1)
    choices = output.choose(config, expected, uniform)
    values = output.value_of(config, expected, choices, variate)
    ratio = _log_probability_of(config, actual, choices, values, variate)
    ratio = ratio - output.log_probability(config, expected, choices, variate)
    # For close distributions, half the mean square of the log-ratio is their KL divergence, with little variance.
    return gate(ratio.square() / 2, ratio)


def recordings(
    config: WaveNetConfig, drawn: Rollout, logits: Tensor, noise: Tensor, target: np.ndarray | None
) -> tuple[Recording, ...]:
    uniform, variate = noise.chunk(2, 1)
    eager_draws = output.value_of(config, logits, output.choose(config, logits, uniform), variate)
    audio_by_caption = {
        "Exported": drawn.audio.cpu().numpy(),
        "Eager: its draw at each step, given the export's past": output.decode(config, eager_draws.T.cpu())[0].numpy(),
    }
    if target is not None:
        audio_by_caption["Target: the recording"] = target[: len(drawn.audio)]
    rate = config.sample_rate or USUAL_RATE
    return tuple(Recording(caption, audio, rate) for caption, audio in audio_by_caption.items())


def _scales(config: WaveNetConfig, logits: Tensor, choices: Tensor) -> Tensor:
    return output.components(config, logits)[1].gather(-1, choices).exp()


def _log_probability_of(
    config: WaveNetConfig, logits: Tensor, choices: Tensor, values: Tensor, variate: Tensor
) -> Tensor:
    """Of draws that another model made with this variate."""
    if config.scalar_input:
        shift = values - output.value_of(config, logits, choices, variate)
        variate = variate + shift / _scales(config, logits, choices).clamp(min=PCM_STEP)
    return output.log_probability(config, logits, choices, variate)
