"""What the two kinds of level have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from genexport.runtime.fractalgen.levels import Level

NORM_EPS = 1e-6
EMBEDDING_STD = 0.02


class Step(NamedTuple):
    ranks: slice  # the part of a parent's order of patches that it draws
    progress: float  # from 0 to 1: how much of the guidance a linear schedule gives it


# The next level. It takes conditions, each (branches * parents * count, width), for the patches (parents, count) of a
# step. It returns those patches as vectors, (parents, count, values).
DrawPatches = Callable[[list[Tensor], Tensor, Step], Tensor]


class Generator(nn.Module, ABC):
    """A transformer over the patches of a parent. Rows hold the conditional branch, then any unconditional one."""

    def __init__(self, level: Level, tokens: int) -> None:
        super().__init__()
        self.level = level
        self.patch_emb = nn.Linear(level.patch_values, level.width)
        self.cond_emb = nn.Linear(level.cond_width, level.width)
        self.pos_embed_learned = nn.Parameter(torch.randn(1, tokens, level.width) * EMBEDDING_STD)
        self.patch_emb_ln = nn.LayerNorm(level.width, eps=NORM_EPS)
        self.norm = nn.LayerNorm(level.width, eps=NORM_EPS)

    def initialize_weights(self) -> None:
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.xavier_uniform_(module.weight)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    @abstractmethod
    def order(self, noise: Mapping[str, Tensor]) -> Tensor:
        """(parents, patches), from the parents' own squares of the noise."""

    @abstractmethod
    def steps(self, iterations: int) -> list[Step]: ...

    @abstractmethod
    def sample(self, cond_list: Sequence[Tensor], order: Tensor, steps: Sequence[Step], draw: DrawPatches) -> None: ...
