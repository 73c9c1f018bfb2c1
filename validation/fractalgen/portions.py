"""How much of a model's work a check can afford. Whole images of a published model are too slow in float64."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from genexport.runtime.fractalgen.levels import MAR, Level
from genexport.runtime.fractalgen.sampling import Sampling, steps_of, work_of


class Budget(NamedTuple):
    work: int  # multiplications
    pixels: int


class Portion(NamedTuple):
    images: int
    wanted: np.ndarray  # which patches of the top level are followed down to their pixels, by their rank in its order


def affordable(
    levels: Sequence[Level], sampling: Sampling, images: int, budget: Budget, random: np.random.Generator
) -> Portion:
    """Up to that many whole images; or else some patches of one, from the last step and from others at random."""
    top = levels[0]
    whole_images = min(images, budget.work // work_of(levels, sampling), budget.pixels // top.size**2)
    if whole_images:
        return Portion(whole_images, np.ones(top.patches, bool))

    # Half of the work goes to the top level, which for MAR is a whole pass at each step that is followed.
    patches = min(budget.work // 2 // max(work_of(levels[1:], sampling), 1), budget.pixels // top.patch_size**2)
    passes = budget.work // 2 // (sampling.branches * top.step_work) if top.kind == MAR else patches
    *earlier, last = steps_of(top, sampling, sampling.cfg)
    others = random.permutation(len(earlier))[: max(min(passes, patches) - 1, 1)]
    steps = [last, *(earlier[i] for i in others)]
    wanted = np.zeros(top.patches, bool)
    for step in steps:
        wanted[step.ranks][: max(patches // len(steps), 1)] = True
    return Portion(1, wanted)


def first_patches(levels: Sequence[Level], sampling: Sampling, images: int, budget: Budget) -> Portion:
    """Up to that many images, of which only the start is drawn: two steps if the top level is AR, or else one."""
    top = levels[0]
    steps = steps_of(top, sampling, sampling.cfg)[: 1 if top.kind == MAR else 2]
    wanted = np.zeros(top.patches, bool)
    wanted[[step.ranks.start for step in steps]] = True
    work = len(steps) * (sampling.branches * top.step_work + work_of(levels[1:], sampling))
    most = min(budget.work // work, budget.pixels // (len(steps) * top.patch_size**2))
    return Portion(min(images, max(most, 2)), wanted)
