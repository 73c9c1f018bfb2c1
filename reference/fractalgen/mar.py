"""A level that draws its patches in a random order, several at a time, with a masked transformer."""

import math
from collections.abc import Mapping, Sequence

import torch
from timm.layers.mlp import Mlp
from torch import Tensor, nn
from torch.nn import functional as F

from genexport.reference.fractalgen.generator import EMBEDDING_STD, NORM_EPS, DrawPatches, Generator, Step
from genexport.reference.fractalgen.patches import taken
from genexport.reference.pixelloss.model import PixelLoss
from genexport.runtime.fractalgen.levels import Level
from genexport.runtime.fractalgen.noise import order_key
from genexport.runtime.pixelloss.pixels import GUIDE_DEPTH, GUIDE_HEADS, GUIDE_WIDTH


class Attention(nn.Module):
    def __init__(self, width: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        result: Tensor = self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return result


class Block(nn.Module):
    def __init__(self, width: int, num_heads: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps=NORM_EPS)
        self.attn = Attention(width, num_heads)
        self.norm2 = nn.LayerNorm(width, eps=NORM_EPS)
        self.mlp = Mlp(width, 4 * width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        result: Tensor = x + self.mlp(self.norm2(x))
        return result


class MAR(Generator):
    """Its tokens are the guiding pixel, if it has one; the conditions, the last first; and the patches."""

    def __init__(self, level: Level) -> None:
        super().__init__(level, tokens=level.step_tokens)
        self.mask_token = nn.Parameter(torch.randn(1, 1, level.width) * EMBEDDING_STD)
        self.blocks = nn.ModuleList(Block(level.width, level.heads) for _ in range(level.blocks))
        if level.has_guide:
            self.pix_proj = nn.Linear(3, level.width)
            self.guiding_pixel_loss = PixelLoss(level.cond_width, GUIDE_WIDTH, GUIDE_DEPTH, GUIDE_HEADS)
        self.initialize_weights()

    def order(self, noise: Mapping[str, Tensor]) -> Tensor:
        return noise[order_key(self.level.depth)].flatten(1).argsort(dim=1, stable=True)

    def steps(self, iterations: int) -> list[Step]:
        """Each pass leaves the first patches of the order masked. The last draws all that remain."""
        count = self.level.patches
        passes = min(count, iterations)
        masked = [count]  # before each pass, and after the last
        for k in range(passes):
            share = math.cos(math.pi / 2 * (k + 1) / passes)
            masked.append(max(1, min(masked[k] - 1, math.floor(count * share))))
        firsts = [*masked[1:-1], 0]
        return [Step(slice(firsts[k], masked[k]), 1 - masked[k + 1] / count) for k in range(passes)]

    def mask_before(self, step: Step, order: Tensor) -> Tensor:
        """(parents, patches), true for a patch that has not been drawn when the step starts."""
        still_masked: Tensor = order.argsort(1) < step.ranks.stop
        return still_masked

    def predict(self, patches: Tensor, mask: Tensor, cond_list: Sequence[Tensor]) -> list[Tensor]:
        """The five conditions of every patch, each (rows, patches, width). A guiding pixel ends `cond_list`."""
        level = self.level
        leading = [self.cond_emb(cond) for cond in reversed(cond_list[: level.conds])]
        if level.has_guide:
            leading.insert(0, self.pix_proj(cond_list[-1]))
        tokens = torch.where(mask.bool()[..., None], self.mask_token, self.patch_emb(patches))
        x = self.patch_emb_ln(torch.cat([torch.stack(leading, 1), tokens], 1) + self.pos_embed_learned)
        for block in self.blocks:
            x = block(x)

        middle = self.norm(x)[:, len(leading) :].unflatten(1, (level.grid, level.grid))
        padded = F.pad(middle, (0, 0, 1, 1, 1, 1))
        top, bottom = padded[:, :-2, 1:-1], padded[:, 2:, 1:-1]
        left, right = padded[:, 1:-1, :-2], padded[:, 1:-1, 2:]
        return [cond.flatten(1, 2) for cond in (middle, top, right, bottom, left)]

    def sample(self, cond_list: Sequence[Tensor], order: Tensor, steps: Sequence[Step], draw: DrawPatches) -> None:
        branches = len(cond_list[0]) // len(order)
        patches = cond_list[0].new_zeros(*order.shape, self.level.patch_values)
        each_parent = torch.arange(len(order), device=order.device)[:, None]
        for step in steps:
            mask = self.mask_before(step, order)
            conds = self.predict(patches.repeat(branches, 1, 1), mask.repeat(branches, 1), cond_list)
            chosen = order[:, step.ranks]
            patches[each_parent, chosen] = draw([taken(cond, chosen) for cond in conds], chosen, step).to(patches.dtype)
