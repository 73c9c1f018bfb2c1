"""What can be said of an fp16 artifact where the engine does not really compute in fp16."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from genexport.validation.checks.outcome import Outcome
from genexport.validation.checks.suite import Suite

LARGEST = float(np.finfo(np.float16).max)


def activation_range(suite: Suite) -> Outcome:
    """Whether the eager model's activations fit in fp16."""
    peaks: dict[str, float] = {}

    def note(name: str, module: nn.Module, inputs: tuple[object, ...], result: object) -> None:
        values = [x.abs().max() for x in (*inputs, result) if isinstance(x, Tensor) and x.is_floating_point()]
        peaks[name] = max(peaks.get(name, 0.0), *(float(torch.nan_to_num(x, torch.inf)) for x in values), 0.0)

    leaves = [(name, part) for name, part in suite.single.named_modules() if not list(part.children())]
    hooks = [part.register_forward_hook(partial(note, name)) for name, part in leaves]
    try:
        suite.exercise()
    finally:
        for hook in hooks:
            hook.remove()
    name = max(peaks, key=peaks.__getitem__)
    fits = peaks[name] <= LARGEST
    detail = f"activations reach {peaks[name]:.3g} in {name}" + ("" if fits else ", which overflows fp16")
    return Outcome(fits, detail, peaks[name], LARGEST)
