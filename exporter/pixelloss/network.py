"""PixelLoss's transformer, one token at a time.

The eager sampler runs all four tokens for each of the three colours. With a cache of keys and values, three tokens are
computed in all. Attention over so few tokens is written out by hand, since that needs far fewer operations.
"""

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
        self.shrink = Affine(torch.cat([fc2.weight.T, unit[:, None] * fc2.bias / F.gelu(unit[0])]))

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.shrink(F.gelu(self.expand(self.norm(x))), x, consume=True)
        return result


class KeyValueCache:
    """A block's earlier keys and values. They are relative to the first token's, whose score is then 0."""

    def __init__(self, origin: Tensor, attended: Tensor) -> None:
        self.origin = origin
        self.attended = attended
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []


class Block(Constants):
    """One transformer block, a token at a time. With `colours`, its input is one of 256 rows, so q, k, v are tables."""

    def __init__(self, eager: CausalBlock, norm: Norm, colours: list[Tensor] | None) -> None:
        super().__init__()
        attention = eager.attn
        self.norm = norm
        self.tabled = colours is not None
        q, k, v = _after_norm(eager.norm1, attention.qkv.weight, attention.qkv.bias).chunk(3, 1)
        q = q * attention.scale
        proj = attention.proj.weight.T
        attend_first = v @ proj + attention.proj.bias / (LIFT * norm.width)
        self.proj = Affine(proj)
        self.mlp = Mlp(eager, norm)
        if colours is None:
            self.query, self.key, self.value, self.attend_first = map(Affine, (q, k, v, attend_first))
        else:
            self.origin = Affine(torch.cat([attend_first, -k, -v], 1))  # what the first token adds to a table's row
        for token, x in enumerate(colours or [], start=1):
            h = F.layer_norm(x, [norm.width], eps=NORM_EPS) + LIFT
            self.constant(f"table{token}", torch.cat([x, h @ k, h @ v, h @ q], 1))

        # Sums over each head's channels, and their spreading back, as multiplications by matrices of 0 and ±1.
        heads = torch.eye(attention.num_heads).repeat_interleave(attention.head_dim, 0)  # (width, heads)
        self.score = Affine(heads, exact=True)
        self.spread = Affine(heads.T, exact=True)
        # With scores 0, s1 and s2, the inverse weights are 1 + exp(-s1) + exp(s2 - s1) and 1 + exp(-s2) + exp(s1 - s2).
        signs = torch.tensor([[[-1.0, -1.0, 0.0, 1.0]], [[0.0, 1.0, -1.0, -1.0]]])
        terms = torch.tensor([[[1.0, 1.0, 0.0, 0.0]], [[0.0, 0.0, 1.0, 1.0]]])
        ones = torch.ones(norm.width)
        self.exponents = nn.ModuleList(Affine(torch.kron(heads, row), exact=True) for row in signs)
        self.inverses = nn.ModuleList(Affine(torch.kron(heads, row).T, ones, exact=True) for row in terms)

    def first(self, x: Tensor, branches: int) -> tuple[Tensor, KeyValueCache]:
        h = self.norm(x)
        if self.tabled:
            origin = self.origin(h)
            width = self.norm.width
            cache = KeyValueCache(F.pad(origin, (0, width)).reshape(branches, -1, 4 * width), origin[:, :width])
        else:
            cache = KeyValueCache(h, self.attend_first(h))
        return self.mlp(x + cache.attended), cache

    def next(self, x: Tensor, cache: KeyValueCache) -> Tensor:
        """`x` is the token; or, for a tabled block, each pixel's level, which its branches share."""
        if self.tabled:
            rows = F.embedding(x, getattr(self, f"table{len(cache.keys) + 1}"))
            x, k, v, q = (rows + cache.origin).flatten(0, 1).chunk(4, 1)
        else:
            h = self.norm(x)
            change = h - cache.origin
            x = x + cache.attended
            q = self.query(h)
            k = self.key(change)
            v = self.value(change)
        cache.keys.append(k)
        cache.values.append(v)
        if len(cache.keys) == 1:
            mixed = self.spread(self.score(q * k).sigmoid()) * v
        else:
            exponents = self.exponents[1](q * k, self.exponents[0](q * cache.keys[0]), consume=True)
            terms = exponents.clamp(-MAX_EXPONENT, MAX_EXPONENT).exp()
            mixed = cache.values[0] / self.inverses[0](terms) + v / self.inverses[1](terms)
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
        colours = [eager.ln(codebook) for codebook in codebooks[:2]]
        self.project = Affine(eager.cond_proj.weight.T, eager.cond_proj.bias)
        self.blocks = nn.ModuleList(
            Block(cast(CausalBlock, block), norm, colours if i == 0 else None) for i, block in enumerate(eager.blocks)
        )
        self.heads = nn.ModuleList(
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
        return self.heads[0](self.norm(x)), caches

    def next(self, colour: int, previous_ids: Tensor, caches: list[KeyValueCache]) -> Tensor:
        x = previous_ids
        for block, cache in zip(self.blocks, caches, strict=True):
            x = cast(Block, block).next(x, cache)
        logits: Tensor = self.heads[colour](self.norm(x))
        return logits
