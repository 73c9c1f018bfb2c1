"""The eager PixelLoss head: the oracle for every export."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from genexport.errors import InputError
from genexport.reference.pixelloss.layers import CausalBlock, MlmLayer
from genexport.reference.sampling import pick
from genexport.runtime.pixelloss.pixels import PIXEL_LEVELS, PIXEL_MEAN, PIXEL_STD

LEVELS = PIXEL_LEVELS
NORM_EPS = 1e-6


@dataclass(frozen=True)
class PixelLossConfig:
    """The constructor's arguments."""

    c_channels: int
    width: int
    depth: int
    num_heads: int
    r_weight: float = 1.0


def guide(cond: Tensor, uncond: Tensor, cfg: float | Tensor, filter_threshold: float | Tensor) -> Tensor:
    """Classifier-free guidance that never promotes a level which the conditional model finds very unlikely."""
    lifted = cond - cond.amax(-1, keepdim=True) + uncond.amax(-1, keepdim=True)
    uncond = torch.where(cond.softmax(-1) < filter_threshold, torch.maximum(uncond, lifted), uncond)
    return uncond + cfg * (cond - uncond)


class PixelLoss(nn.Module):
    """Predicts one pixel's red, green and blue levels in turn from a condition vector."""

    pix_mean: Tensor
    pix_std: Tensor

    def __init__(self, c_channels: int, width: int, depth: int, num_heads: int, r_weight: float = 1.0) -> None:
        super().__init__()
        self.config = PixelLossConfig(c_channels, width, depth, num_heads, r_weight)
        self.r_weight = r_weight
        # Not persistent: FractalGen's state dicts do not hold them.
        self.register_buffer("pix_mean", torch.tensor(PIXEL_MEAN), persistent=False)
        self.register_buffer("pix_std", torch.tensor(PIXEL_STD), persistent=False)
        norm = partial(nn.LayerNorm, eps=NORM_EPS)
        self.cond_proj = nn.Linear(c_channels, width)
        self.r_codebook, self.g_codebook, self.b_codebook = (nn.Embedding(LEVELS, width) for _ in range(3))
        self.ln = norm(width)
        self.blocks = nn.ModuleList(CausalBlock(width, num_heads, qkv_bias=True, norm_layer=norm) for _ in range(depth))
        self.norm = norm(width)
        self.r_mlm, self.g_mlm, self.b_mlm = (MlmLayer(LEVELS) for _ in range(3))
        self.initialize_weights()

    def initialize_weights(self) -> None:
        for module in self.modules():
            if isinstance(module, nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            elif isinstance(module, nn.Linear):
                nn.init.xavier_uniform_(module.weight)
                nn.init.zeros_(module.bias)
            elif isinstance(module, nn.LayerNorm):
                module.reset_parameters()

    def logits(self, ids: Tensor, cond: Tensor) -> Tensor:
        """Levels (batch, 3) and conditions -> (batch, 3, 256). A colour's logits depend on earlier colours only."""
        codebooks = (self.r_codebook, self.g_codebook, self.b_codebook)
        tokens = [self.cond_proj(cond), *(codebook(ids[:, i]) for i, codebook in enumerate(codebooks))]
        x = self.ln(torch.stack(tokens, dim=1))
        for block in self.blocks:
            x = block(x)
        x = self.norm(x)
        with torch.autocast(x.device.type, enabled=False):
            heads = (self.r_mlm, self.g_mlm, self.b_mlm)
            return torch.stack([head(x[:, i], codebooks[i].weight) for i, head in enumerate(heads)], dim=1)

    def predict(self, target: Tensor, cond_list: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Normalised pixels (batch, 3) or (batch, 3, 1, 1) -> logits (batch, 3, 256) and levels (batch, 3)."""
        levels = (target.reshape(target.size(0), 3) * self.pix_std + self.pix_mean) * 255
        if self.training:  # breaks ties between two levels at random
            levels = levels + 1e-2 * torch.randn_like(levels)
        ids = levels.round().long()
        return self.logits(ids, cond_list[0]), ids

    def forward(self, target: Tensor, cond_list: Sequence[Tensor]) -> Tensor:
        """The mean negative log-likelihood per channel. In training, red weighs `r_weight`."""
        logits, ids = self.predict(target, cond_list)
        red, green, blue = F.cross_entropy(logits.transpose(1, 2), ids, reduction="none").unbind(1)
        weight = self.r_weight if self.training else 1.0
        return ((weight * red + green + blue) / (weight + 2)).mean()

    def guided_logits(
        self, ids: Tensor, cond: Tensor, temperature: float, cfg: float | Tensor, filter_threshold: float
    ) -> Tensor:
        """What each colour is drawn from, (pixels, 3, 256). The temperature multiplies the logits."""
        if cfg == 1.0:
            return self.logits(ids, cond) * temperature
        both = self.logits(ids.repeat(2, 1), cond) * temperature
        # Slices, since torch.onnx.export fails on `chunk` along a dynamic axis.
        return guide(both[: ids.size(0)], both[ids.size(0) :], cfg, filter_threshold)

    def sample(
        self,
        cond_list: Sequence[Tensor],
        temperature: float,
        cfg: float | Tensor,
        filter_threshold: float = 0,
        noise: Tensor | None = None,
    ) -> Tensor:
        """Normalised pixels (pixels, 3). With cfg != 1 the second half of the conditions is the unconditional one."""
        ids, _ = self.draw(cond_list, temperature, cfg, filter_threshold, noise)
        return self.normalise(ids)

    def draw(
        self,
        cond_list: Sequence[Tensor],
        temperature: float,
        cfg: float | Tensor,
        filter_threshold: float = 0,
        noise: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The levels that `sample` draws, (pixels, 3), and the logits that it draws them from, (pixels, 3, 256)."""
        cond = cond_list[0]
        if cfg != 1.0 and cond.size(0) % 2:
            raise InputError(f"With cfg != 1 the batch must be even, not {cond.size(0)}.")
        pixels = cond.size(0) if cfg == 1.0 else cond.size(0) // 2
        uniform = torch.rand(pixels, 3, device=cond.device) if noise is None else noise
        ids = cond.new_zeros(pixels, 3, dtype=torch.long)
        for i in range(3):
            logits = self.guided_logits(ids, cond, temperature, cfg, filter_threshold)
            ids[:, i : i + 1] = pick(logits[:, i].softmax(-1), uniform[:, i : i + 1])
        # The last pass knew red and green, so it has the right logits for all three colours.
        return ids, logits

    def normalise(self, ids: Tensor) -> Tensor:
        return (ids.to(self.pix_mean.dtype) / 255 - self.pix_mean) / self.pix_std
