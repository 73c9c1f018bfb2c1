"""PixelLoss's transformer, one token at a time.

The eager sampler runs all four tokens for each of the three colours. With a cache of keys and values, three tokens are
computed in all: the condition, then red, then green.

Attention over so few tokens is written out by hand, since reshaping into heads and a softmax would be many more
operations. Attention weights sum to 1, so the result is v0 + w1 (v1 - v0) + w2 (v2 - v0), where v0 is the first token's
value. Likewise only the differences of the scores matter. So keys and values are kept relative to the first token's.

Rows are (branches * pixels), where the branches are the conditional input and, with guidance, the unconditional one.
"""

from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from genexport.exporter.graph import Affine, Constants
from genexport.reference.pixelloss.layers import CausalBlock
from genexport.reference.pixelloss.model import NORM_EPS, PixelLoss

LIFT = 0.25  # small beside a normalised value, so that it adds little rounding
SPARE_UNITS = 8  # one is used; the others keep rows aligned, as a GPU wants them in fp16
MAX_EXPONENT = 60.0  # beyond it a weight is nothing in fp32, and its inverse is still finite


def _after_norm(norm: nn.Module, weight: Tensor, bias: Tensor) -> Tensor:
    """A linear layer as one (inputs, outputs) matrix for the result of `Norm`, with the eager norm folded in."""
    matrix = cast(Tensor, norm.weight)[:, None] * weight.T
    bias = bias + weight @ cast(Tensor, norm.bias)
    # A normalised row sums to 0, so subtracting the mean only cancels LIFT. The last term turns LIFT into the bias.
    return matrix - matrix.mean(0) + bias / (LIFT * len(matrix))


class Norm(Constants):
    """A plain layer norm, plus LIFT.

    Each row of the result sums to LIFT * width. So the next multiplication can hold its bias in its weights, which
    saves an operation.
    """

    ones: Tensor
    lift: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.constant("ones", torch.ones(width))
        self.constant("lift", torch.full((width,), LIFT))

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, [self.width], self.ones, self.lift, NORM_EPS)


class Mlp(nn.Module):
    """x + mlp(norm(x)). A constant hidden unit carries the second bias, so that x can be added in its place."""

    def __init__(self, eager: CausalBlock, norm: Norm) -> None:
        super().__init__()
        fc1 = cast(nn.Linear, eager.mlp.fc1)
        fc2 = cast(nn.Linear, eager.mlp.fc2)
        unit = torch.eye(SPARE_UNITS, dtype=fc1.bias.dtype)[0]
        weight = F.pad(fc1.weight, (0, 0, 0, SPARE_UNITS))
        bias = torch.cat([fc1.bias, unit])
        self.norm = norm
        self.expand = Affine(_after_norm(eager.norm2, weight, bias))
        # The spare unit's input is always 1, so its output is gelu(1).
        self.shrink = Affine(torch.cat([fc2.weight.T, unit[:, None] * fc2.bias / F.gelu(unit[0])]))

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.shrink(F.gelu(self.expand(self.norm(x))), x, consume=True)
        return result


@dataclass
class KeyValueCache:
    """What a block keeps of earlier tokens. Each tensor is (rows, width), unless it says otherwise."""

    first_attention: Tensor  # the attention's output for the first token, which is v0 through the output projection
    first_normed: Tensor | None = None  # for a plain block: the first token after the norm
    table_offset: Tensor | None = None  # for a block with tables: (branches, pixels, 4 * width), to add to their rows
    keys: list[Tensor] = field(default_factory=list)  # of the later tokens, less the first token's
    values: list[Tensor] = field(default_factory=list)


class Block(Constants):
    """One transformer block, a token at a time.

    The first block's later tokens are rows of `embeddings`, one (256, width) matrix for red and one for green. So all
    that it computes from such a token is looked up in a table, whose columns are (the token, key, value, query).
    """

    def __init__(self, eager: CausalBlock, norm: Norm, embeddings: list[Tensor] | None) -> None:
        super().__init__()
        attention = eager.attn
        self.norm = norm
        self.has_tables = embeddings is not None
        q, k, v = _after_norm(eager.norm1, attention.qkv.weight, attention.qkv.bias).chunk(3, 1)
        q = q * attention.scale
        proj = attention.proj.weight.T
        first_attention = v @ proj + attention.proj.bias / (LIFT * norm.width)  # that token attends only to itself
        self.proj = Affine(proj)
        self.mlp = Mlp(eager, norm)
        if embeddings is None:
            self.query, self.key, self.value, self.first_attention = map(Affine, (q, k, v, first_attention))
        else:
            self.table_offset = Affine(torch.cat([first_attention, -k, -v], 1))
            for token, x in enumerate(embeddings, start=1):
                normed = F.layer_norm(x, [norm.width], eps=NORM_EPS) + LIFT
                self.constant(f"table{token}", torch.cat([x, normed @ k, normed @ v, normed @ q], 1))

        # (width, heads), with a 1 where a channel belongs to a head. It sums q * k into each head's score.
        membership = torch.eye(attention.num_heads).repeat_interleave(attention.head_dim, 0)
        self.score = Affine(membership, exact=True)
        self.to_channels = Affine(membership.T, exact=True)
        # With the scores 0, s1 and s2: 1 / w1 = 1 + exp(-s1) + exp(s2 - s1), and 1 / w2 = 1 + exp(-s2) + exp(s1 - s2).
        # These give the sign of s1 and of s2 in those four exponents, and which two exponentials each sum takes.
        signs_by_score = torch.tensor([[[-1.0, -1.0, 0.0, 1.0]], [[0.0, 1.0, -1.0, -1.0]]])
        terms_by_weight = torch.tensor([[[1.0, 1.0, 0.0, 0.0]], [[0.0, 0.0, 1.0, 1.0]]])
        ones = torch.ones(norm.width)
        self.exponents = nn.ModuleList(Affine(torch.kron(membership, signs), exact=True) for signs in signs_by_score)
        self.inverse_weights = nn.ModuleList(
            Affine(torch.kron(membership, terms).T, ones, exact=True) for terms in terms_by_weight
        )

    def first(self, x: Tensor, branches: int) -> tuple[Tensor, KeyValueCache]:
        normed = self.norm(x)
        if self.has_tables:
            width = self.norm.width
            offset = self.table_offset(normed)
            padded = F.pad(offset, (0, width)).reshape(branches, -1, 4 * width)  # the query gets nothing added
            cache = KeyValueCache(offset[:, :width], table_offset=padded)
        else:
            cache = KeyValueCache(self.first_attention(normed), first_normed=normed)
        return self.mlp(x + cache.first_attention), cache

    def next(self, x: Tensor, cache: KeyValueCache) -> Tensor:
        """`x` is the token; or, for a block with tables, each pixel's level, which its branches share."""
        if cache.table_offset is not None:
            rows = F.embedding(x, getattr(self, f"table{len(cache.keys) + 1}"))
            x, k, v, q = (rows + cache.table_offset).flatten(0, 1).chunk(4, 1)
        else:
            normed = self.norm(x)
            change = normed - cache.first_normed
            x = x + cache.first_attention
            q = self.query(normed)
            k = self.key(change)
            v = self.value(change)
        cache.keys.append(k)
        cache.values.append(v)

        if len(cache.keys) == 1:  # a softmax over the scores 0 and s1 is a sigmoid
            mixed = self.to_channels(self.score(q * k).sigmoid()) * v
        else:
            exponents = self.exponents[1](q * k, self.exponents[0](q * cache.keys[0]), consume=True)
            terms = exponents.clamp(-MAX_EXPONENT, MAX_EXPONENT).exp()
            mixed = cache.values[0] / self.inverse_weights[0](terms) + v / self.inverse_weights[1](terms)
        result: Tensor = self.mlp(self.proj(mixed, x, consume=True))
        return result


class Network(Constants):
    """The logits of red from a condition, then of each later colour from the one before."""

    scale: Tensor
    shift: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, eager: PixelLoss) -> None:
        super().__init__()
        self.norm = norm = Norm(eager.config.width)
        codebooks = [eager.r_codebook.weight, eager.g_codebook.weight, eager.b_codebook.weight]
        embeddings = [eager.ln(codebook) for codebook in codebooks[:2]]
        self.project = Affine(eager.cond_proj.weight.T, eager.cond_proj.bias)
        self.blocks = nn.ModuleList(
            Block(cast(CausalBlock, block), norm, embeddings if i == 0 else None)
            for i, block in enumerate(eager.blocks)
        )
        self.to_logits = nn.ModuleList(
            Affine(_after_norm(eager.norm, codebook, head.bias[0]), exact=True)
            for codebook, head in zip(codebooks, (eager.r_mlm, eager.g_mlm, eager.b_mlm), strict=True)
        )
        tensors = {"scale": eager.ln.weight, "shift": eager.ln.bias, "mean": eager.pix_mean, "std": eager.pix_std}
        for name, tensor in tensors.items():
            self.constant(name, tensor)

    def first(self, cond: Tensor, branches: int = 1) -> tuple[Tensor, list[KeyValueCache]]:
        """`cond` is (branches * pixels, channels)."""
        x = F.layer_norm(self.project(cond), [self.norm.width], self.scale, self.shift, NORM_EPS)
        caches = []
        for block in self.blocks:
            x, cache = cast(Block, block).first(x, branches)
            caches.append(cache)
        return self.to_logits[0](self.norm(x)), caches

    def next(self, colour: int, previous_ids: Tensor, caches: list[KeyValueCache]) -> Tensor:
        x = previous_ids
        for block, cache in zip(self.blocks, caches, strict=True):
            x = cast(Block, block).next(x, cache)
        logits: Tensor = self.to_logits[colour](self.norm(x))
        return logits
