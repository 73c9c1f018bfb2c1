"""How far an fp32 artifact may be from the eager model in float64. That follows from eager's own rounding error."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from genexport.errors import ValidationError

EPSILON = float(np.finfo(np.float32).eps)
LARGEST = float(np.finfo(np.float32).max)
# An artifact sums in another order than the eager model, so it may be this many times as far from float64.
ROUNDING_FACTOR = 16
# No tolerance passes this share of the largest value. An eager model that is further from itself is not just rounding.
MAX_SHARE = 1e-3
# A value's tolerance ignores those that are over 2 ** FAR_LARGER times as large.
FAR_LARGER = 10
FEWEST_NEIGHBOURS = 8


def distance(actual: Tensor, expected: Tensor) -> Tensor:
    """Equal infinities are no distance apart; NaN stays NaN.

    Masks are often the most negative number of their type, so float64's counts as float32's.
    """
    expected = expected.double()
    expected = torch.where(expected.isfinite(), expected.clamp(-LARGEST, LARGEST), expected)
    return (actual.double() - expected).abs().masked_fill(actual == expected, 0.0)


def _bounded(name: str, own_error: Tensor, size: Tensor, peak: Tensor) -> Tensor:
    """From eager's largest error among some values, their largest size, and the size that bounds the tolerance."""
    limit = (MAX_SHARE * peak).expand_as(own_error)
    if not own_error.isfinite().all():
        raise ValidationError(f"the eager model gives NaN or overflows in {name}, so nothing can be compared with it")
    if (own_error > limit).any():
        worst = (own_error - limit).argmax()
        raise ValidationError(
            f"the eager model disagrees with itself: in float32 and in float64, {name} differs by "
            f"{float(own_error[worst]):.2g} among values of up to {float(limit[worst]) / MAX_SHARE:.2g}, which is more "
            f"than rounding. Look for randomness, a path that depends on the type, or unstable arithmetic"
        )
    return torch.minimum(ROUNDING_FACTOR * torch.maximum(own_error, EPSILON * size), limit)


def channel_tolerances(single: Tensor, double: Tensor) -> Tensor:
    """For each column of (rows, channels), from the eager model's outputs in float32 and float64."""
    sizes = double.abs().amax(0)
    return _bounded("the output", (single.double() - double).abs().amax(0), sizes, sizes.max())


def tolerance(single: Tensor, double: Tensor) -> float:
    return float(channel_tolerances(single.reshape(-1, 1), double.reshape(-1, 1)))


def _sizes(values: Tensor) -> Tensor:
    return values.abs().nan_to_num(0.0, posinf=0.0).clamp(max=LARGEST)


def _grades(sizes: Tensor) -> Tensor:
    """Each size's power of two, counted from that of the ordinary values: 1, or the smallest few if they are larger."""
    positive = sizes[sizes > 0]
    smallest = float(positive.kthvalue(min(FEWEST_NEIGHBOURS, len(positive))).values) if len(positive) else 1.0
    return (sizes / max(smallest, 1.0)).clamp(min=1.0).log2().ceil().long()


def is_ordinary(values: Tensor) -> Tensor:
    """Whether each value is not far larger than the smallest ones."""
    return _grades(_sizes(values)) <= FAR_LARGER


def graded_tolerances(name: str, singles: Sequence[Tensor], doubles: Sequence[Tensor]) -> list[Tensor]:
    """For each value of one output in several cases.

    An output may mix ordinary values with huge ones, such as logits that are masked with -1e9. Rounding those says
    nothing of the others, so each value's tolerance comes only from values that are not far larger than itself.
    """
    if [y.shape for y in singles] != [y.shape for y in doubles]:
        raise ValidationError(f"the eager model disagrees with itself: {name} has another shape in float64")
    single, double = (torch.cat([y.flatten() for y in side]) for side in (singles, doubles))
    sizes = _sizes(double)
    grades = _grades(sizes)

    def largest_up_to_each_grade(values: Tensor) -> Tensor:
        count = int(np.log2(LARGEST)) + FAR_LARGER + 2
        return values.new_zeros(count).scatter_reduce(0, grades, values, "amax").cummax(0).values[FAR_LARGER:]

    own_error = largest_up_to_each_grade(distance(single, double).nan_to_num(torch.inf, posinf=torch.inf))
    peak = largest_up_to_each_grade(sizes)
    present = grades.unique()
    allowed = torch.zeros_like(peak)
    allowed[present] = _bounded(name, own_error[present], peak[present], peak[present])
    parts = allowed[grades].split([y.numel() for y in doubles])
    return [part.reshape(y.shape) for part, y in zip(parts, doubles, strict=True)]
