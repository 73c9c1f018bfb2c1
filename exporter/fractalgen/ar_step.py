"""One token of an AR level.

The keys and values of earlier tokens come in as caches of a fixed size, whose later places are masked. The graph
returns only this token's own, and the caller stores them. So it never copies a cache, which can be a gigabyte.
"""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from genexport.exporter.fractalgen.layers import LayerNorm, affine_of
from genexport.exporter.graph import Affine, Constants
from genexport.reference.fractalgen import ar
from genexport.runtime.fractalgen.levels import Level

FAR_BELOW = 1e30  # a score that is this much lower gets no weight at all


def _rms_norm(x: Tensor) -> Tensor:
    """Without its weight, which is folded into the next matrix."""
    return x / ((x * x).mean(1, keepdim=True) + ar.RMS_EPS).sqrt()


class Block(nn.Module):
    """The rotary embedding turns neighbouring channels as pairs. Here each head has the first channels of all its
    pairs and then the second ones, so that turning needs no shuffle. No score depends on that order.
    """

    def __init__(self, eager: ar.Block, level: Level) -> None:
        super().__init__()
        self.level = level
        weight = eager.attention.wqkv.weight.double() * eager.attention_norm.weight
        q, k, v = weight.reshape(3, level.heads, level.head_width, level.width)
        apart = torch.arange(level.head_width).reshape(-1, 2).T.flatten()
        self.qkv = Affine(torch.cat([q[:, apart] * level.head_width**-0.5, k[:, apart], v]).flatten(0, 1).T)
        self.project = affine_of(eager.attention.wo)
        mlp = eager.feed_forward
        self.expand = Affine((torch.cat([mlp.w1.weight, mlp.w3.weight]) * eager.ffn_norm.weight).T)
        self.shrink = affine_of(mlp.w2)

    def forward(
        self, x: Tensor, keys: Tensor, values: Tensor, cos: Tensor, sin: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The next x, (rows, width); and this token's key and value, each (rows, heads, 1, channels)."""
        level = self.level
        qkv = self.qkv(_rms_norm(x)).reshape(-1, 3 * level.heads, 1, level.head_width)
        unturned, value = qkv.split([2 * level.heads, level.heads], 1)
        first, second = unturned.chunk(2, 3)
        query, key = (unturned * cos + torch.cat([second, first], 3) * sin).chunk(2, 1)

        earlier_scores = torch.matmul(query, keys.permute(0, 1, 3, 2)) + mask
        own_score = (query * key).sum(3, keepdim=True)
        earlier, own = torch.cat([earlier_scores, own_score], 3).softmax(3).split([level.patches, 1], 3)
        mixed = torch.matmul(earlier, values) + own * value
        x = self.project(mixed.reshape(-1, level.width), x)

        gate, hidden = self.expand(_rms_norm(x)).chunk(2, 1)
        return self.shrink(gate * gate.sigmoid() * hidden, x), key, value


class ArStep(Constants):
    """(cond, the last patch, position, each block's keys and values) -> (this patch's condition, the new entries)."""

    positions: Tensor
    cosines: Tensor
    sines: Tensor
    first_to_see: Tensor

    def __init__(self, eager: ar.AR) -> None:
        super().__init__()
        self.level = level = eager.level
        self.embed_cond = affine_of(eager.cond_emb)
        self.embed_patch = affine_of(eager.patch_emb, exact=True)
        self.first_norm = LayerNorm(eager.patch_emb_ln)
        self.blocks = nn.ModuleList(Block(cast(ar.Block, block), level) for block in eager.blocks)
        self.last_norm = LayerNorm(eager.norm)
        cos, sin = ar.rotations(level)
        self.constant("positions", eager.pos_embed_learned[0])
        self.constant("cosines", torch.cat([cos, cos], 1))
        self.constant("sines", torch.cat([-sin, sin], 1))
        self.constant("first_to_see", torch.arange(1, level.patches + 1))  # for each place of a cache

    def forward(self, cond: Tensor, patch: Tensor, position: Tensor, *caches: Tensor) -> tuple[Tensor, Tensor]:
        level = self.level
        position = position.clamp(0, level.patches - 1)  # on a GPU, an index out of range would end all use of it
        token = torch.where(position.unsqueeze(1) < 1, self.embed_cond(cond), self.embed_patch(patch))
        x = self.first_norm(token + F.embedding(position, self.positions))
        cos = F.embedding(position, self.cosines).reshape(-1, 1, 1, level.head_width)
        sin = F.embedding(position, self.sines).reshape(-1, 1, 1, level.head_width)
        mask = (position.to(torch.float32).reshape(-1, 1, 1, 1) - self.first_to_see).clamp(max=0.0) * FAR_BELOW

        entries = []
        for block, keys, values in zip(self.blocks, caches[0::2], caches[1::2], strict=True):
            x, key, value = block(x, keys, values, cos, sin, mask)
            entries += [key, value]
        return self.last_norm(x), torch.cat(entries, 1).reshape(-1, len(entries), level.heads, level.head_width)
