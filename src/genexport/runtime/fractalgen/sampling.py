"""The settings of one call, and the steps that they give each level."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from genexport.errors import InputError
from genexport.options import require_choice
from genexport.runtime.fractalgen.levels import AR, Level
from genexport.runtime.pixelloss.driver import finite_setting

LINEAR = "linear"
SCHEDULES = (LINEAR, "constant")


@dataclass(frozen=True)
class Sampling:
    num_iter_list: tuple[int, ...]  # for each level, how many passes it makes if it is MAR
    cfg: float = 1.0
    cfg_schedule: str = LINEAR
    temperature: float = 1.0
    filter_threshold: float = 1e-4

    @property
    def branches(self) -> int:
        """With guidance, every level runs a conditional and an unconditional branch."""
        return 1 if self.cfg == 1 else 2

    @classmethod
    def of(cls, config: Mapping[str, Any], **given: Any) -> "Sampling":
        """The config's settings, but for those that are given and are not None."""
        values = {name: config[name] if given.get(name) is None else given[name] for name in SAMPLING_KEYS}
        return cls(
            num_iter_list=_iterations(values["num_iter_list"], levels=len(config["img_size_list"]) - 1),
            cfg=finite_setting(values["cfg"], "cfg"),
            cfg_schedule=require_choice(values["cfg_schedule"], SCHEDULES, "cfg schedule"),
            temperature=finite_setting(values["temperature"], "temperature"),
            filter_threshold=finite_setting(values["filter_threshold"], "filter_threshold"),
        )


SAMPLING_KEYS = tuple(field.name for field in fields(Sampling))


def usual_iterations(levels: int) -> tuple[int, ...]:
    """Those of every published model."""
    return (64, *[16] * (levels - 1))


def _iterations(given: Any, levels: int) -> tuple[int, ...]:
    """From whole numbers, or from text such as 64,16."""
    parts = given.split(",") if isinstance(given, str) else np.atleast_1d(given).tolist()
    try:
        counts = tuple(int(str(part)) for part in parts)
    except ValueError:
        counts = ()
    if len(counts) != levels or min(counts) < 1:
        example = ",".join(map(str, usual_iterations(levels)))
        raise InputError(
            f"num_iter_list is {given!r}, but this model takes {levels} whole numbers from 1 up: "
            f"one for each level above its pixel head, such as {example}."
        )
    return counts


class Step(NamedTuple):
    ranks: slice  # the part of a parent's order of patches that it draws
    cfg: float  # for all that is drawn within those patches


def steps_of(level: Level, sampling: Sampling, cfg: float) -> list[Step]:
    """`cfg` is what the level above handed down. Only the top level follows the schedule."""

    def step(ranks: slice, drawn: int) -> Step:
        rises = level.depth == 0 and sampling.cfg_schedule == LINEAR
        return Step(ranks, 1 + (cfg - 1) * drawn / level.patches if rises else cfg)

    if level.kind == AR:
        return [step(slice(rank, rank + 1), rank + 1) for rank in range(level.patches)]

    # The patches that are still masked are the first of the order, and their number falls along a cosine.
    count = level.step_count(sampling.num_iter_list[level.depth])
    steps = []
    masked = level.patches
    for number in range(1, count + 1):
        on_the_cosine = math.floor(level.patches * math.cos(math.pi / 2 * number / count))
        left = max(1, min(masked - 1, on_the_cosine))
        # The last pass draws all that remains, although its guidance still counts one patch as left.
        steps.append(step(slice(0 if number == count else left, masked), level.patches - left))
        masked = left
    return steps


def work_of(levels: Sequence[Level], sampling: Sampling) -> int:
    """The multiplications, roughly, that these levels make for one parent of the first of them."""
    work = 0
    for level in reversed(levels):
        steps = level.step_count(sampling.num_iter_list[level.depth])
        work = sampling.branches * steps * level.step_work + level.patches * work
    return work
