"""The rule that turns a uniform number into a class."""

from torch import Tensor


def pick(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """The first class whose cumulative probability reaches `uniform`, or the last: (..., n), (..., 1) -> (..., 1)."""
    return (probabilities[..., :-1].cumsum(-1) < uniform).sum(-1, keepdim=True)
