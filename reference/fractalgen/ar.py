"""A level that draws its patches in raster order, with a causal transformer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from genexport.reference.fractalgen.generator import DrawPatches, Generator, Step
from genexport.runtime.fractalgen.levels import Level
from genexport.runtime.fractalgen.noise import PIXELS

RMS_EPS = 1e-5
ROTARY_BASE = 10000
HIDDEN_MULTIPLE = 256


def rotations(level: Level) -> Tensor:
    """The cosine and the sine that turn each pair of a head's channels, for each token: (2, tokens, pairs).

    Token t holds patch t - 1. Half of its pairs turn with that patch's row, and half with its column.
    """
    half = level.head_width // 2
    frequencies = ROTARY_BASE ** (-torch.arange(0, half, 2, dtype=torch.float64, device="cpu") / half)
    patches = torch.arange(level.patches, device="cpu")[:, None]
    angles = torch.cat([patches // level.grid * frequencies, patches % level.grid * frequencies], 1)
    # Token 0 holds the condition. Its cosine is 0 as well as its sine, so its query and key vanish.
    return F.pad(torch.stack([angles.cos(), angles.sin()]), (0, 0, 1, 0))


def rotated(x: Tensor, rotation: Tensor) -> Tensor:
    """x is (rows, heads, tokens, channels)."""
    cos, sin = rotation
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([first * cos - second * sin, second * cos + first * sin], -1).flatten(-2)


@dataclass
class KeyValueCache:
    """Each is (rows, heads, patches, channels), of which the first `length` tokens are filled."""

    keys: Tensor
    values: Tensor
    length: int = 0

    def extended(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Adds one token, and returns those of all the tokens so far."""
        self.keys[:, :, self.length] = key[:, :, 0]
        self.values[:, :, self.length] = value[:, :, 0]
        self.length += 1
        return self.keys[:, :, : self.length], self.values[:, :, : self.length]


class Attention(nn.Module):
    def __init__(self, width: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.wqkv = nn.Linear(width, 3 * width, bias=False)
        self.wo = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, rotation: Tensor, cache: KeyValueCache | None) -> Tensor:
        """With a cache, x is the one token that follows those in it."""
        q, k, v = self.wqkv(x).unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        q, k = rotated(q, rotation), rotated(k, rotation)
        if cache is not None:
            k, v = cache.extended(k, v)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=cache is None)
        result: Tensor = self.wo(mixed.transpose(1, 2).flatten(2))
        return result


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = HIDDEN_MULTIPLE * math.ceil(8 * width // 3 / HIDDEN_MULTIPLE)
        self.w1 = nn.Linear(width, hidden, bias=False)
        self.w3 = nn.Linear(width, hidden, bias=False)
        self.w2 = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.w2(F.silu(self.w1(x)) * self.w3(x))
        return result


class Block(nn.Module):
    def __init__(self, width: int, num_heads: int) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(width, eps=RMS_EPS)
        self.attention = Attention(width, num_heads)
        self.ffn_norm = nn.RMSNorm(width, eps=RMS_EPS)
        self.feed_forward = FeedForward(width)

    def forward(self, x: Tensor, rotation: Tensor, cache: KeyValueCache | None) -> Tensor:
        x = x + self.attention(self.attention_norm(x), rotation, cache)
        result: Tensor = x + self.feed_forward(self.ffn_norm(x))
        return result


class AR(Generator):
    """Token 0 is the first condition, and token t is patch t - 1. Token t's output is the condition of patch t."""

    def __init__(self, level: Level) -> None:
        super().__init__(level, tokens=1 + level.patches)
        self.blocks = nn.ModuleList(Block(level.width, level.heads) for _ in range(level.blocks))
        self.initialize_weights()

    def order(self, noise: Mapping[str, Tensor]) -> Tensor:
        return torch.arange(self.level.patches, device=noise[PIXELS].device).expand(len(noise[PIXELS]), -1)

    def steps(self, iterations: int) -> list[Step]:
        count = self.level.patches
        return [Step(slice(t, t + 1), (t + 1) / count) for t in range(count)]

    def predict(self, patches: Tensor, cond_list: Sequence[Tensor]) -> list[Tensor]:
        """The condition of every patch at once, from (rows, patches, values): one (rows, patches, width)."""
        x = torch.cat([self.cond_emb(cond_list[0])[:, None], self.patch_emb(patches[:, :-1])], 1)
        return [self._transform(x, slice(0, x.size(1)), rotations(self.level).to(x), [None] * len(self.blocks))]

    def sample(self, cond_list: Sequence[Tensor], order: Tensor, steps: Sequence[Step], draw: DrawPatches) -> None:
        level = self.level
        x = self.cond_emb(cond_list[0])[:, None]
        branches = len(x) // len(order)
        rotation = rotations(level).to(x)
        shape = (len(x), level.heads, level.patches, level.head_width)
        caches = [KeyValueCache(x.new_zeros(shape), x.new_zeros(shape)) for _ in self.blocks]
        for step in steps:
            cond = self._transform(x, step.ranks, rotation, caches)[:, 0]
            patch = draw([cond], order[:, step.ranks], step)
            x = self.patch_emb(patch).repeat(branches, 1, 1)

    def _transform(self, x: Tensor, tokens: slice, rotation: Tensor, caches: Sequence[KeyValueCache | None]) -> Tensor:
        x = self.patch_emb_ln(x + self.pos_embed_learned[:, tokens])
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block(x, rotation[:, tokens], cache)
        result: Tensor = self.norm(x)
        return result
