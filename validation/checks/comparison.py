"""Compares an artifact's results with the eager model's."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from genexport.validation.checks.outcome import Outcome
from genexport.validation.checks.tolerances import distance

# The gate for lower precisions, in bits per sample or channel.
MAX_KL = 0.01
MAX_LIKELIHOOD_CHANGE = 0.01


def first_true(mask: Tensor, axes: Sequence[str]) -> dict[str, int]:
    """The earliest place, by step if there is such an axis."""
    order = sorted(range(len(axes)), key=lambda i: axes[i] != "step")
    ordered = mask.permute(order)
    index = np.unravel_index(int(ordered.flatten().byte().argmax()), ordered.shape)
    return {axes[axis]: int(at) for axis, at in zip(order, index, strict=True)}


def compare(name: str, actual: Tensor, expected: Tensor, allowed: float | Tensor, axes: Sequence[str]) -> Outcome:
    """NaN never passes."""
    if actual.shape != expected.shape:
        return Outcome(False, f"{name} has shape {tuple(actual.shape)}; expected {tuple(expected.shape)}")
    errors = distance(actual, expected)
    limits = torch.as_tensor(allowed, dtype=errors.dtype, device=errors.device).expand_as(errors)
    bad = ~(errors <= limits)
    if not bad.any():
        worst = (errors / limits).nan_to_num(0.0).argmax()
        return Outcome(True, name, float(errors.flatten()[worst]), float(limits.flatten()[worst]))
    where = first_true(bad, axes)
    at = tuple(where[axis] for axis in axes)
    detail = (
        f"{name} is {float(actual[at]):.7g} where eager has {float(expected[at]):.7g}; "
        f"{int(bad.sum()):,} of {bad.numel():,} values are off, by up to {float(errors.max()):.2g}"
    )
    return Outcome(False, detail, float(errors[at]), float(limits[at]), where)


def gate(divergence: Tensor, likelihood_change: Tensor) -> Outcome:
    """Judge a lower precision. Both are in nats per item."""
    kl, changes = float(divergence.mean()) / np.log(2), likelihood_change.flatten() / np.log(2)
    # The change is a mean over random items, so it gets the benefit of its own uncertainty.
    change, doubt = float(changes.mean()), 3 * float(changes.std()) / len(changes) ** 0.5
    passed = kl <= MAX_KL and abs(change) <= MAX_LIKELIHOOD_CHANGE + doubt
    return Outcome(bool(passed), f"KL {kl:.2g} bits, likelihood {change:+.2g} bits", float(kl), MAX_KL)


def wanting_headroom(outcome: Outcome, factor: float) -> Outcome:
    """Marks a pass that this many times the error would fail. An export then tries a more careful way first."""
    narrow = outcome.passed and factor * (outcome.error or 0.0) > (outcome.tolerance or 0.0)
    return replace(outcome, narrow=narrow)


def worst(outcomes: Sequence[Outcome], summary: str) -> Outcome:
    """The earliest failure; or, under `summary`, the pass that came closest to its tolerance."""
    if failed := [outcome for outcome in outcomes if not outcome.passed]:
        return min(failed, key=lambda outcome: outcome.where.get("step", 0))
    closest = max(outcomes, key=lambda o: o.error / o.tolerance if o.error and o.tolerance else 0.0)
    excused = sum(outcome.excused for outcome in outcomes)
    detail = f"{summary}; {closest.detail}" if closest.detail.startswith("KL") else summary
    return Outcome(True, detail, closest.error, closest.tolerance, {}, excused, exhibits=outcomes[0].exhibits)
