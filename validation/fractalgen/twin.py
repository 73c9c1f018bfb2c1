"""Compares a live FractalGen, which may be upstream's own, with the eager model that was made from its weights."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from genexport.reference.fractalgen.generator import Generator
from genexport.reference.fractalgen.model import FractalGen
from genexport.reference.pixelloss.model import LEVELS, PixelLoss
from genexport.runtime.fractalgen.levels import MAR
from genexport.validation.checks.comparison import compare, worst
from genexport.validation.checks.outcome import Outcome
from genexport.validation.checks.tolerances import tolerance
from genexport.validation.fractalgen.float64 import InFloat64


def compare_twin(eager: FractalGen, twin: Any, random: np.random.Generator) -> Outcome:
    """Each level and each head, by its `predict`."""
    outcomes = []
    for name, part in eager.named_modules():
        if isinstance(part, Generator | PixelLoss):
            arguments = _arguments(part, random)
            with InFloat64():
                expected = _predicted(part, arguments)
            allowed = tolerance(_predicted(part, arguments), expected)
            actual = _predicted(twin.get_submodule(name), arguments)
            outcomes.append(compare(f"an output of {name}", actual, expected, allowed, ["value"]))
    return worst(outcomes, "every level and head")


def _predicted(part: Any, arguments: list[Any]) -> Tensor:
    return torch.cat([output.flatten().double() for output in part.predict(*arguments)])


def _arguments(part: Generator | PixelLoss, random: np.random.Generator) -> list[Any]:
    def normal(*shape: int) -> Tensor:
        return torch.tensor(random.standard_normal(shape, np.float32))

    if isinstance(part, PixelLoss):
        # Upstream adds a little noise before it rounds, which cannot move an exact level.
        return [
            part.normalise(torch.tensor(random.integers(LEVELS, size=(16, 3)))),
            [normal(16, part.config.c_channels)],
        ]
    level = part.level
    patches = normal(1, level.patches, level.patch_values)
    conds = [normal(1, level.cond_width) for _ in range(level.conds)]
    if level.has_guide:
        conds.append(normal(1, 3))
    if level.kind == MAR:
        return [patches, (torch.arange(level.patches)[None] % 2).float(), conds]
    return [patches, conds]
