"""Looks for the config under which the user's data costs least."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from genexport.errors import InputError
from genexport.validation.checks.scoring import Config, Samples, Score, Scorer

# A saving counts if it is this many bits per item, and this many standard errors.
LEAST_SAVING = 0.02
LEAST_ERRORS = 3.0
# No block counts for more bits per item than this, or a few would decide the result and swell its uncertainty.
MAX_BLOCK_SAVING = 2.0
FINALISTS = 2  # of the configs that do best on the brief excerpt, to be scored on all the data
MAX_CHANGES = 5


class Trial(NamedTuple):
    """A config, and what each of the samples costs under it."""

    config: Config
    eager: nn.Module
    scores: list[Score]

    @property
    def costs(self) -> Tensor:
        return torch.cat([score.cost for score in self.scores])

    @property
    def mean_cost(self) -> float:
        return float(self.costs.mean())


class Search:
    def __init__(self, scorer: Scorer, samples: Samples, build: Callable[[Config], nn.Module]) -> None:
        self.scorer = scorer
        self.build = build
        self.samples = [scorer.excerpt(sample, brief=False) for sample in samples]
        self.brief = scorer.excerpt(max(self.samples, key=lambda sample: sample.inputs.size), brief=True)
        self.brief_costs: dict[str, float] = {}

    @property
    def configs_tried(self) -> int:
        return sum(cost < torch.inf for cost in self.brief_costs.values())

    def trial(self, config: Config) -> Trial:
        eager = self.build(config).to(self.scorer.device)
        return Trial(config, eager, [self.scorer.score(eager, sample) for sample in self.samples])

    def descend(self, start: Trial, frozen: Collection[str] = ()) -> Trial:
        """Changes one setting at a time, for as long as that clearly helps."""
        best = start
        for _ in range(MAX_CHANGES):
            changes = [change for change in self.scorer.rivals(best.config) if change.keys().isdisjoint(frozen)]
            configs = sorted(({**best.config, **change} for change in changes), key=self._brief_cost)
            leaders = [config for config in configs if self._brief_cost(config) < self._brief_cost(best.config)]
            finalists = [self.trial(config) for config in leaders[:FINALISTS]]
            better = [rival for rival in finalists if self.saves(best.costs, rival.costs)]
            if not better:
                break
            best = min(better, key=lambda rival: rival.mean_cost)
        return best

    def blocks(self, values: Tensor) -> Tensor:
        return torch.stack([block.mean() for block in values.split(self.scorer.block)])

    def saves(self, before: Tensor, after: Tensor, least: float = LEAST_SAVING) -> bool:
        saved = self.blocks(before - after).clamp(-MAX_BLOCK_SAVING, MAX_BLOCK_SAVING)
        if len(saved) < 2:
            return False
        return float(saved.mean()) > max(least, LEAST_ERRORS * float(saved.std()) / len(saved) ** 0.5)

    def misfit(self, scores: Sequence[Score]) -> float:
        """How far a typical block's cost is from what the model expects it to be."""
        return float(torch.cat([self.blocks(score.cost - score.entropy) for score in scores]).abs().median())

    def _brief_cost(self, config: Config) -> float:
        key = repr(config)
        if key not in self.brief_costs:
            try:
                eager = self.build(config).to(self.scorer.device)
            except InputError:  # no such model can be made from these weights
                self.brief_costs[key] = torch.inf
            else:
                self.brief_costs[key] = float(self.scorer.score(eager, self.brief).cost.mean())
        return self.brief_costs[key]
