"""The graphs of PixelLoss: three tokens in all, each computed once, where the eager sampler computes twelve."""

import copy
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from genexport.exporter.graph import Affine, Constants, Graph, Plan
from genexport.reference.pixelloss.layers import CausalBlock
from genexport.reference.pixelloss.model import LEVELS, NORM_EPS, PixelLoss, guide
from genexport.reference.sampling import pick
from genexport.runtime.signature import BATCH, Port, Range, Signature

PIXELS_PER_BATCH_ROW = 64  # --max-batch counts utterances; a pixel is far smaller


def _after_norm(norm: nn.Module, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """A linear layer's (inputs, outputs) matrix and bias, with the preceding norm's scale and shift folded in."""
    return cast(Tensor, norm.weight)[:, None] * weight.T, bias + weight @ cast(Tensor, norm.bias)


def _normalise(x: Tensor, width: int) -> Tensor:
    return F.layer_norm(x, [width], None, None, NORM_EPS)


class Memory:
    """What a block keeps of earlier tokens. Keys and values are relative to the first token's, whose score is then 0."""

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


class Predict(nn.Module):
    """(target, cond) -> (logits, ids, each row's loss, the mean loss)."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, target: Tensor, cond: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ids = ((target * self.network.std + self.network.mean) * 255.0).round().long()
        # ONNX would read a negative index from the end; an index past the end fails in every format.
        ids = torch.where(ids < 0, LEVELS, ids)
        red, memories = self.network.first(cond)
        later = [self.network.next(colour, ids[:, colour - 1 : colour].squeeze(1), memories) for colour in (1, 2)]
        logits = torch.cat([red, *later], 1).reshape(-1, 3, LEVELS)
        log_probs = logits.log_softmax(-1).gather(2, ids.unsqueeze(2))
        return logits, ids, -log_probs.squeeze(2).mean(1)


class Sample(nn.Module):
    """All three draws. `cond` has two branches for guidance, or one, which then guides itself: no branch is frozen."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(
        self, cond: Tensor, noise: Tensor, temperature: Tensor, cfg: Tensor, filter_threshold: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        temperature, cfg, filter_threshold = (x.unsqueeze(1) for x in (temperature, cfg, filter_threshold))
        branches, every_row = cond.size(0), (cond[:, :, :1] * 0.0).long()
        logits, memories = self.network.first(cond.flatten(0, 1))
        draws: list[Tensor] = []
        chosen = []
        for colour, uniform in enumerate(noise.chunk(3, 1)):
            if colour:
                logits = self.network.next(colour, (every_row + draws[-1]).reshape(-1), memories)
            logits = logits.reshape(branches, -1, LEVELS) * temperature
            probabilities = guide(logits[:1].squeeze(0), logits[-1:].squeeze(0), cfg, filter_threshold).softmax(-1)
            draws.append(pick(probabilities, uniform))
            chosen.append(probabilities.gather(1, draws[-1]))
        ids = torch.cat(draws, 1)
        return (ids.to(torch.float32) / 255.0 - self.network.mean) / self.network.std, ids, torch.cat(chosen, 1).log()


def graphs(model: PixelLoss, plan: Plan) -> list[Graph]:
    network = Network(copy.deepcopy(model).double().requires_grad_(False))
    channels, most = model.config.c_channels, plan.max_batch * PIXELS_PER_BATCH_ROW
    batch = Range(1, min(256, most), most)
    ids = Port("ids", (BATCH, 3), "int64")
    predict = Signature(
        (Port("target", (BATCH, 3)), Port("cond", (BATCH, channels))),
        (Port("logits", (BATCH, 3, LEVELS)), ids, Port("loss", (BATCH,))),
        {BATCH: batch},
    )
    settings = (Port(name, (BATCH,)) for name in ("temperature", "cfg", "filter_threshold"))
    sample = Signature(
        (Port("cond", ("branches", BATCH, channels)), Port("noise", (BATCH, 3)), *settings),
        (Port("pixels", (BATCH, 3)), ids, Port("log_probs", (BATCH, 3))),
        {BATCH: batch, "branches": Range(1, 2, 2)},
    )
    return [Graph("predict", Predict(network), predict), Graph("sample", Sample(network), sample)]
