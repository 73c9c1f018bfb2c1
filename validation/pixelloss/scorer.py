"""The cost of real pixels under a PixelLoss head."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from genexport.validation.checks.scoring import Config, Sample, Score, Scorer, standardised

BRIEF_ROWS = 1024


def score_of(logits: Tensor, ids: Tensor) -> Score:
    """(pixels, 3, 256) and (pixels, 3)"""
    log_probs = logits.double().log_softmax(-1)
    cost = -log_probs.gather(-1, ids[..., None])
    entropy = torch.special.entr(log_probs.exp()).sum(-1)
    return Score(cost.flatten() / math.log(2), entropy.flatten() / math.log(2))


class PixelLossScorer(Scorer):
    item = "channel"
    input_word = "condition"
    block = 3 * 16

    def score(self, eager: Any, sample: Sample) -> Score:
        ids = torch.tensor(sample.target, device=self.device)
        return score_of(eager.logits(ids, torch.tensor(sample.inputs, device=self.device)), ids)

    def excerpt(self, sample: Sample, brief: bool) -> Sample:
        assert sample.target is not None
        every = math.ceil(len(sample.inputs) / BRIEF_ROWS) if brief else 1
        return sample._replace(inputs=sample.inputs[::every], target=sample.target[::every])

    def rivals(self, config: Config) -> Iterator[Config]:
        width = config["width"]
        return ({"num_heads": heads} for heads in range(1, width + 1) if width % heads == 0)

    def misaligned(self, sample: Sample) -> Iterator[np.ndarray]:
        rows = len(sample.inputs)
        return (np.roll(sample.inputs, shift, axis=0) for shift in (rows // 7, rows // 3, rows // 2))

    def rescaled(self, sample: Sample) -> Iterator[np.ndarray]:
        yield standardised(sample.inputs)
