"""One pass of a MAR level, as two graphs.

Nothing after the last block's attention mixes tokens, and a pass draws only a few patches. So `MarPass` stops there,
and `Finish` does the rest for just the tokens that are read.
"""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from genexport.exporter.fractalgen.layers import LayerNorm, affine_of
from genexport.exporter.graph import Affine, Constants, Rows
from genexport.reference.fractalgen import mar
from genexport.runtime.fractalgen.levels import Level


class Attend(nn.Module):
    """A block up to its attention's result. Both x and that are (rows * tokens, width)."""

    def __init__(self, eager: mar.Block, level: Level) -> None:
        super().__init__()
        self.level = level
        self.norm = LayerNorm(eager.norm1)
        scales = torch.tensor([level.head_width**-0.5, 1.0, 1.0]).repeat_interleave(level.width)  # of q, k and v
        self.qkv = Affine(eager.attn.qkv.weight.T * scales, eager.attn.qkv.bias * scales, rows=Rows.MANY)

    def forward(self, x: Tensor) -> Tensor:
        level = self.level
        qkv = self.qkv(self.norm(x)).reshape(-1, level.step_tokens, 3 * level.heads, level.head_width)
        q, k, v = qkv.chunk(3, 2)
        weights = torch.matmul(q.permute(0, 2, 1, 3), k.permute(0, 2, 3, 1)).softmax(3)
        return torch.matmul(weights, v.permute(0, 2, 1, 3)).permute(0, 2, 1, 3).reshape(-1, level.width)


class AfterAttention(nn.Module):
    """The rest of a block, which treats each token alone."""

    def __init__(self, eager: mar.Block, rows: Rows) -> None:
        super().__init__()
        self.project = affine_of(eager.attn.proj, rows)
        self.norm = LayerNorm(eager.norm2)
        self.expand = affine_of(cast(nn.Linear, eager.mlp.fc1), rows)
        self.shrink = affine_of(cast(nn.Linear, eager.mlp.fc2), rows)

    def forward(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.project(attended)
        result: Tensor = x + self.shrink(F.gelu(self.expand(self.norm(x))))
        return result


class MarPass(Constants):
    """(conds, patches, masked, any guiding pixel) -> for each patch, the last block's input beside its attention's."""

    mask_token: Tensor
    positions: Tensor

    def __init__(self, eager: mar.MAR) -> None:
        super().__init__()
        self.level = level = eager.level
        blocks = [cast(mar.Block, block) for block in eager.blocks]
        self.embed_cond = affine_of(eager.cond_emb, exact=True)
        self.embed_patch = affine_of(eager.patch_emb, exact=True)
        if level.has_guide:
            self.embed_guide = affine_of(eager.pix_proj, exact=True)
        self.norm = LayerNorm(eager.patch_emb_ln)
        self.attend = nn.ModuleList(Attend(block, level) for block in blocks)
        self.after_attention = nn.ModuleList(AfterAttention(block, Rows.MANY) for block in blocks[:-1])
        self.constant("mask_token", eager.mask_token)
        self.constant("positions", eager.pos_embed_learned)

    def forward(self, conds: Tensor, patches: Tensor, masked: Tensor, guide: Tensor | None = None) -> tuple[Tensor]:
        level = self.level
        embedded = self.embed_cond(conds.flatten(0, 1)).reshape(-1, level.conds, level.width)
        leading = list(reversed(embedded.chunk(level.conds, 1)))
        if guide is not None:
            leading.insert(0, self.embed_guide(guide).unsqueeze(1))
        embedded = self.embed_patch(patches.flatten(0, 1)).reshape(-1, level.patches, level.width)
        tokens = torch.where(masked.unsqueeze(2) < 0.5, embedded, self.mask_token)
        x = self.norm(torch.cat([*leading, tokens], 1) + self.positions).flatten(0, 1)

        for i, after_attention in enumerate(self.after_attention):
            x = after_attention(x, self.attend[i](x))
        hidden = torch.cat([x, self.attend[-1](x)], 1).reshape(-1, level.step_tokens, 2 * level.width)
        return (hidden[:, len(leading) :],)


class Finish(nn.Module):
    """One patch's row of `MarPass` -> the level's output at that patch."""

    def __init__(self, eager: mar.MAR) -> None:
        super().__init__()
        self.after_attention = AfterAttention(cast(mar.Block, eager.blocks[-1]), Rows.FEW)
        self.norm = LayerNorm(eager.norm)

    def forward(self, hidden: Tensor) -> tuple[Tensor]:
        return (self.norm(self.after_attention(*hidden.chunk(2, 1))),)
