"""The transformer, a token at a time: three tokens in all, where the eager sampler computes twelve."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from genexport.exporter.graph import Affine, Constants
from genexport.reference.pixelloss.layers import CausalBlock
from genexport.reference.pixelloss.model import NORM_EPS, PixelLoss


def _after_norm(norm: nn.Module, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """A linear layer's (inputs, outputs) matrix and bias, with the preceding norm's scale and shift folded in."""
    return cast(Tensor, norm.weight)[:, None] * weight.T, bias + weight @ cast(Tensor, norm.bias)


def _normalise(x: Tensor, width: int) -> Tensor:
    return F.layer_norm(x, [width], None, None, NORM_EPS)


class Memory:
    """What a block keeps of earlier tokens. Keys and values are relative to the first, whose score is then 0."""

    def __init__(self, origin: list[Tensor], attended: Tensor) -> None:
        self.origin, self.attended = origin, attended
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []


class Block(Constants):
    """One transformer block, a token at a time. With `colours`, its input is one of 256 rows, so q, k, v are tables."""

    def __init__(self, eager: CausalBlock, colours: list[Tensor] | None) -> None:
        super().__init__()
        attention, self.width, self.tabled = eager.attn, eager.attn.proj.in_features, colours is not None
        weight, bias = _after_norm(eager.norm1, attention.qkv.weight, attention.qkv.bias)
        (q, k, v), (q_bias, _, v_bias) = weight.chunk(3, 1), bias.chunk(3)
        q, q_bias, proj = q * attention.scale, q_bias * attention.scale, attention.proj.weight.T
        self.key, self.value, self.proj = Affine(k), Affine(v), Affine(proj)
        self.attend_first = Affine(v @ proj, v_bias @ proj + attention.proj.bias)
        if colours is None:
            self.query = Affine(q, q_bias)
        for token, x in enumerate(colours or [], start=1):
            h = _normalise(x, self.width)
            for name, table in (("query", h @ q + q_bias), ("key", h @ k), ("value", h @ v)):
                self.constant(f"{name}{token}", table)

        # Sums over each head's channels, and their spreading back, as products with 0/1 matrices.
        heads = torch.eye(attention.num_heads).repeat_interleave(attention.head_dim, 0)  # (width, heads)
        slots = [heads] + [torch.kron(heads, torch.eye(3)[i : i + 1]) for i in (1, 2)]
        self.score = nn.ModuleList(Affine(slot, exact=True) for slot in slots)
        self.spread = nn.ModuleList(Affine(slot.T, exact=True) for slot in slots)
        self.heads = attention.num_heads
        fc1, fc2 = cast(nn.Linear, eager.mlp.fc1), cast(nn.Linear, eager.mlp.fc2)
        self.expand, self.shrink = (
            Affine(*_after_norm(eager.norm2, fc1.weight, fc1.bias)),
            Affine(fc2.weight.T, fc2.bias),
        )

    def first(self, x: Tensor) -> tuple[Tensor, Memory]:
        h = _normalise(x, self.width)
        memory = Memory([self.key(h), self.value(h)] if self.tabled else [h], self.attend_first(h))
        return self._mlp(x + memory.attended), memory

    def next(self, x: Tensor, ids: Tensor, memory: Memory) -> Tensor:
        if self.tabled:
            token = len(memory.keys) + 1
            q, k, v = (F.embedding(ids, getattr(self, f"{name}{token}")) for name in ("query", "key", "value"))
            k, v = k - memory.origin[0], v - memory.origin[1]
        else:
            h = _normalise(x, self.width)
            change = h - memory.origin[0]
            q, k, v = self.query(h), self.key(change), self.value(change)
        memory.keys.append(k)
        memory.values.append(v)
        if len(memory.keys) == 1:
            mixed = self.spread[0](self.score[0](q * k).sigmoid()) * v
        else:
            scores = self.score[2](q * k, self.score[1](q * memory.keys[0]), consume=True)  # (rows, heads * 3)
            weights = scores.reshape(-1, 3).softmax(-1).reshape(-1, 3 * self.heads)
            mixed = self.spread[1](weights) * memory.values[0] + self.spread[2](weights) * v
        return self._mlp(self.proj(mixed, x + memory.attended, consume=True))

    def _mlp(self, x: Tensor) -> Tensor:
        result: Tensor = x + self.shrink(F.gelu(self.expand(_normalise(x, self.width))))
        return result


class Network(Constants):
    """The logits of red from a condition, then of each later colour from the one before."""

    scale: Tensor
    shift: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, eager: PixelLoss) -> None:
        super().__init__()
        self.width = eager.config.width
        codebooks = [eager.r_codebook.weight, eager.g_codebook.weight, eager.b_codebook.weight]
        colours = [eager.ln(codebook) for codebook in codebooks[:2]]
        self.project = Affine(eager.cond_proj.weight.T, eager.cond_proj.bias)
        self.blocks = nn.ModuleList(
            Block(cast(CausalBlock, block), None if i else colours) for i, block in enumerate(eager.blocks)
        )
        self.heads = nn.ModuleList(
            Affine(*_after_norm(eager.norm, codebook, head.bias[0]), exact=True)
            for codebook, head in zip(codebooks, (eager.r_mlm, eager.g_mlm, eager.b_mlm), strict=True)
        )
        tensors = {"scale": eager.ln.weight, "shift": eager.ln.bias, "mean": eager.pix_mean, "std": eager.pix_std}
        for name, tensor in (tensors | {"colour1": colours[0], "colour2": colours[1]}).items():
            self.constant(name, tensor)

    def first(self, cond: Tensor) -> tuple[Tensor, list[Memory]]:
        x, memories = F.layer_norm(self.project(cond), [self.width], self.scale, self.shift, NORM_EPS), []
        for block in self.blocks:
            x, memory = cast(Block, block).first(x)
            memories.append(memory)
        return self.heads[0](_normalise(x, self.width)), memories

    def next(self, colour: int, previous_ids: Tensor, memories: list[Memory]) -> Tensor:
        x = F.embedding(previous_ids, getattr(self, f"colour{colour}"))
        for block, memory in zip(self.blocks, memories, strict=True):
            x = cast(Block, block).next(x, previous_ids, memory)
        logits: Tensor = self.heads[colour](_normalise(x, self.width))
        return logits
