"""The cost of real images under a FractalGen."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from genexport.runtime.fractalgen.levels import Level
from genexport.runtime.fractalgen.noise import PIXELS, guide_key, image_seeds, seeded_noise
from genexport.runtime.fractalgen.sampling import Sampling
from genexport.validation.checks.scoring import Config, Sample, Score, Scorer
from genexport.validation.fractalgen.judging import Case, retrace
from genexport.validation.fractalgen.portions import Budget, affordable
from genexport.validation.pixelloss.scorer import score_of

BUDGET = Budget(work=2**40, pixels=2**14)
BRIEF_BUDGET = Budget(work=2**37, pixels=2**11)
PASSES = 4  # of each MAR level


class FractalGenScorer(Scorer):
    """A sample's target is its images. An excerpt's inputs say which patches of the top level are scored."""

    item = "channel"
    input_word = "image"
    block = 3 * 16

    def __init__(self, device: str, levels: Sequence[Level]) -> None:
        super().__init__(device)
        self.levels = levels
        self.sampling = Sampling((PASSES,) * len(levels))

    def score(self, eager: Any, sample: Sample) -> Score:
        assert sample.target is not None
        labels = np.full(len(sample.target), sample.label)
        noise = seeded_noise(self.levels, list(image_seeds(labels, 0)))
        case = Case(labels, self.sampling, noise, sample.inputs, sample.target)
        drawn = {PIXELS: case.background}
        for level in self.levels:
            if level.has_guide:  # training guides with the parent's mean colour
                images, height, _, colours = case.background.shape
                across = height // level.size
                parents = case.background.reshape(images, across, level.size, across, level.size, colours)
                drawn[guide_key(level.depth)] = parents.mean((2, 4)).round().astype(np.uint8)
        head = retrace(eager, case, drawn).heads[PIXELS]
        return score_of(head.logits[0], head.ids)

    def excerpt(self, sample: Sample, brief: bool) -> Sample:
        assert sample.target is not None
        budget = BRIEF_BUDGET if brief else BUDGET
        images, wanted = affordable(self.levels, self.sampling, len(sample.target), budget, np.random.default_rng(0))
        return sample._replace(inputs=wanted, target=sample.target[:images])

    def rivals(self, config: Config) -> Iterator[Config]:
        counts = list(config["num_heads_list"])
        for depth, width in enumerate(config["embed_dim_list"]):
            for heads in range(1, width + 1):
                if width % heads == 0 and heads != counts[depth]:
                    yield {"num_heads_list": [*counts[:depth], heads, *counts[depth + 1 :]]}

    def misaligned(self, sample: Sample) -> Iterator[np.ndarray]:
        """A class says too little of an image for another to be told from it."""
        return iter(())

    def rescaled(self, sample: Sample) -> Iterator[np.ndarray]:
        return iter(())
