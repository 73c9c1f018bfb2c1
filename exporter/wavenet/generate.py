"""Generation, with the loop and the sampler inside the graph.

Steps are unrolled in blocks. A past tap is known `delay` steps ahead, so it is one product for that many steps,
and its weights are read that much less often. Long histories stay outside the block loop and move once per chunk.
"""

from collections.abc import Iterator
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from genexport.exporter.graph import Constants, Loop, Once, Plan
from genexport.exporter.wavenet.stack import EXTRAS, Layer, Pre, Stack, Stage
from genexport.reference.wavenet import output
from genexport.reference.wavenet.model import WaveNet

CHUNK = 64
# Up to this many bytes in a tap, a node costs more than reading the tap again: past taps share a product,
# and the block is short enough for its nodes to stay in the cache.
SMALL_TAP = 256 * 1024
SMALL_BLOCK = 8
RESULTS = 4  # audio, draws, choices, log-probabilities

Tensors = list[Tensor]


def _schedule(small: bool, block: int, far_dilation: int, delays: list[int]) -> list[tuple[int, list[int]]]:
    dilation, past = delays[1], delays[1:]
    if dilation >= far_dilation:
        return [(far_dilation, past), (1, [0])]
    if small:
        return [(1, delays)] if min(dilation, block) == 1 else [(min(dilation, block), past), (1, [0])]
    stages: dict[int, list[int]] = {block: []}
    for delay in reversed(delays):
        stages.setdefault(min(1 << (max(delay, 1).bit_length() - 1), block), []).append(delay)
    return list(stages.items())


class Timeline:
    """A signal around a block, in pieces of (steps * batch, channels) that are joined or cut only once."""

    def __init__(self, pieces: Tensors, steps_each: int, first: int) -> None:
        self.pieces = {(first + i * steps_each, steps_each): piece for i, piece in enumerate(pieces)}

    def join(self, first: int, steps: int) -> Tensor:
        parts, at, end = [], first, first + steps
        while at < end:
            longest = max(n for start, n in self.pieces if start == at and at + n <= end)
            parts.append(self.pieces[at, longest])
            at += longest
        return self.pieces.setdefault((first, steps), parts[0] if len(parts) == 1 else torch.cat(parts))

    def cut(self, first: int, steps: int) -> Tensor:
        if (first, steps) not in self.pieces:
            (start, length), whole = next(iter(self.pieces.items()))
            self.pieces |= Timeline(list(whole.chunk(length // steps)), steps, start).pieces
        return self.pieces[first, steps]


def _pre_activations(
    layer: Layer, index: int, line: Timeline, condition: Timeline, pre: Pre, first: int, steps: int
) -> Iterator[Pre]:
    """Apply the stages from `index` on, and yield each step's result. Lazy: a stretch needs the steps before it."""
    if index == len(layer.stages):
        yield pre
        return
    stage = layer.stage(index)
    stretch, count = stage.stretch, steps // stage.stretch
    pieces = [half.chunk(count) if count > 1 else [half] for half in pre]
    for i, at in enumerate(range(first, first + steps, stretch)):
        terms = [] if index else [condition.cut(at, stretch)]
        terms += [line.join(at - delay, stretch) for delay in stage.delays]
        part = stage(terms, [half[i] for half in pieces])
        yield from _pre_activations(layer, index + 1, line, condition, part, at, stretch)


class Block(Constants):
    """`steps` draws. Layers from `far_dilation` up get their past taps as inputs, and return what they saw."""

    emphasis: Tensor

    def __init__(self, stack: Stack, steps: int, far_dilation: int) -> None:
        super().__init__()
        self.stack, self.steps, self.far_dilation = stack, steps, far_dilation
        # y[n] = x[n] + a * y[n - 1] for a whole block, as a product with (last y, x[0], x[1], ...)
        lags = torch.arange(1, steps + 1)[:, None] - torch.arange(steps + 1)
        self.constant("emphasis", torch.where(lags >= 0, stack.config.deemphasis ** lags.double().abs(), 0.0))

    def forward(self, state: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
        config, steps = self.stack.config, self.steps
        draw, filtered, *pieces = state
        condition, uniform, variate, *far_halves = inputs  # each (steps * batch, channels)
        conditions, history, far = Timeline([condition], steps, 0), iter(pieces), iter(far_halves)
        layers = []
        for layer in self.stack.each_layer():
            past = [next(history) for _ in range(self.piece_count(layer))]
            line = Timeline(past, min(layer.dilation, steps), -layer.span)
            pre = [] if past else [next(far) for _ in layer.stage(0).halves]
            layers.append((layer, line, _pre_activations(layer, 1 if pre else 0, line, conditions, pre, 0, steps)))

        uniforms, variates = uniform.chunk(steps), variate.chunk(steps)
        all_logits, choices, draws = [], [], []
        for t in range(steps):
            x, gates = self._embed(draw), []
            for layer, line, pre_activations in layers:
                line.pieces[t, 1] = x
                x, z = layer(next(pre_activations), x)
                gates.append(z)
            all_logits.append(self.stack.head(gates))
            choices.append(output.choose(config, all_logits[-1], uniforms[t]))
            draw = output.value_of(config, all_logits[-1], choices[-1], variates[t])
            draws.append(draw)

        raw, chosen = torch.cat(draws), torch.cat(choices)
        log_probs = output.log_probability(config, torch.cat(all_logits), chosen, variate)
        audio = output.expand(config, raw).reshape(steps, -1)
        if config.deemphasis:
            audio = torch.matmul(self.emphasis, torch.cat([filtered.reshape(1, -1), audio]))
        pieces, seen = [], []
        for layer, line, _ in layers:
            each = min(layer.dilation, steps)
            pieces += [line.join(steps - layer.span + i * each, each) for i in range(self.piece_count(layer))]
            seen += [] if self.piece_count(layer) else [line.join(0, steps)]
        return [draw, audio[-1:].reshape(-1, 1), *pieces], [audio, raw, chosen, log_probs, *seen]

    def piece_count(self, layer: Layer) -> int:
        """How many tensors of the state hold this layer's history. None do for a far layer."""
        return layer.span // min(layer.dilation, self.steps) if layer.dilation < self.far_dilation else 0

    def _embed(self, draw: Tensor) -> Tensor:
        first = self.stack.first
        return (
            draw * first.weight if self.stack.config.scalar_input else F.embedding(draw.long().squeeze(1), first.weight)
        )


class Chunk(nn.Module):
    """Loops over blocks. If there are far layers, their histories end its state, and it covers `far_dilation` steps."""

    def __init__(self, block: Block, plan: Plan) -> None:
        super().__init__()
        self.steps, self.far_dilation, self.config = block.steps, block.far_dilation, block.stack.config
        self.loop = (Once if plan.host_loop else Loop)(block)
        far = [layer for layer in block.stack.each_layer() if not block.piece_count(layer)]
        self.far_stages, self.far_spans = nn.ModuleList(layer.stage(0) for layer in far), [layer.span for layer in far]

    def forward(self, state: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
        config, near = self.config, len(state) - len(self.far_spans)
        condition, noise = inputs  # (samples, batch, channels)
        batch = noise.size(1)
        rows = batch * self.steps
        scanned = [condition.reshape(-1, rows, config.cin_channels + config.gin_channels)]
        scanned += [column.reshape(-1, rows, 1) for column in noise.chunk(2, 2)]
        for stage, span, history in zip(self.far_stages, self.far_spans, state[near:], strict=True):
            pre = cast(Stage, stage).over_window(condition, history, span, lag=self.far_dilation)
            scanned += [half.reshape(-1, rows, config.gate_channels // len(pre)) for half in pre]
        carried, outputs = self.loop(state[:near], scanned)
        for span, history, seen in zip(self.far_spans, state[near:], outputs[RESULTS:], strict=True):
            seen = seen.reshape(-1, batch, config.residual_channels)
            carried = [*carried, torch.cat([history[self.far_dilation :], seen]) if span > self.far_dilation else seen]
        return carried, [y.reshape(-1, batch) for y in outputs[:RESULTS]]


class Generate(nn.Module):
    """(condition, noise, state) -> (audio, draws, choices, log_probs, next state). Takes multiples of `stride`."""

    def __init__(self, eager: WaveNet, plan: Plan) -> None:
        super().__init__()
        small = eager.config.residual_channels * eager.config.gate_channels * plan.weight_bytes <= SMALL_TAP
        steps = min(plan.block, SMALL_BLOCK) if small else plan.block
        far_dilation = steps if plan.host_loop else CHUNK
        self.stack = Stack(eager, partial(_schedule, small, steps, far_dilation), 1 + plan.fuses_activations)
        block = Block(self.stack, steps, far_dilation)
        self.piece_counts = [block.piece_count(layer) for layer in self.stack.each_layer()]
        self.chunked = not plan.host_loop and not all(self.piece_counts)
        self.stride = far_dilation if self.chunked else steps
        self.run = Loop(Chunk(block, plan)) if self.chunked else Chunk(block, plan)

    def forward(self, condition: Tensor, noise: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        config, batch = self.stack.config, noise.size(1)
        fresh, (draw, filtered), histories = self.stack.unpack(state)
        near = [i for i, count in enumerate(self.piece_counts) if count]
        far = [i for i, count in enumerate(self.piece_counts) if not count]
        carried = [draw + float(config.first_draw), filtered]
        carried += [piece for i in near for piece in histories[i].flatten(0, 1).chunk(self.piece_counts[i])]
        inputs = [x.reshape(-1, self.stride, batch, x.size(2)) if self.chunked else x for x in (condition, noise)]
        carried, outputs = self.run(carried + [histories[i] for i in far], inputs)

        rest = iter(carried[EXTRAS:])
        for i in near:
            joined = torch.cat([next(rest) for _ in range(self.piece_counts[i])])
            histories[i] = joined.reshape(-1, batch, config.residual_channels)
        for i in far:
            histories[i] = next(rest)
        audio, *drawn = (y.reshape(-1, batch) for y in outputs)
        next_state = self.stack.pack(fresh, [carried[0] - float(config.first_draw), carried[1]], histories)
        return (audio / config.gain).clamp(-1.0, 1.0), *drawn, next_state
