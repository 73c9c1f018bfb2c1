"""A loaded PixelLoss as a PyTorch module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class ExportedHead(nn.Module):
    """For inference only: it has no parameters and passes no gradients."""

    def __init__(self, driver: Any) -> None:
        """`driver` is the PixelLossDriver that made this module."""
        super().__init__()
        self.driver = driver

    def predict(self, target: Tensor, cond_list: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        logits, levels = self.driver.predict(target, cond_list)
        return logits, levels

    def forward(self, target: Tensor, cond_list: Sequence[Tensor]) -> Tensor:
        loss: Tensor = self.driver.forward(target, cond_list)
        return loss

    def sample(
        self,
        cond_list: Sequence[Tensor],
        temperature: Any,
        cfg: Any,
        filter_threshold: Any = 0,
        seed: int | None = None,
        noise: Tensor | None = None,
    ) -> Tensor:
        if seed is None and noise is None:  # so that torch.manual_seed governs it, like the head it replaces
            seed = int(torch.randint(2**62, (), device="cpu"))
        pixels: Tensor = self.driver.sample(cond_list, temperature, cfg, filter_threshold, seed, noise)
        return pixels
