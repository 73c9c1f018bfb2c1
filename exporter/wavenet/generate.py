"""Generation, with the loops and the sampler inside the graph.

A past tap is known `dilation` steps ahead, so one product can serve that many steps, and its weights are read that much
less often. Hence loops over ever shorter chunks nest around one step. Nothing is unrolled: a short body stays in cache.

Each body takes (condition, uniform, variate, past taps' products from the loops around it) and returns (logits, choice,
draw, those layers' inputs). These are (*turns, batch, channels), with an axis for each loop inside the body, so that
the loops in between only slice and stack them. A body's state is the last draw, its own layers' histories, and those
further in. A history is a list of (steps * batch, channels) pieces, each as long as the body, so it moves by renaming.
"""

from collections.abc import Iterable, Iterator
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from genexport.exporter.graph import Constants, Loop, Once, Plan
from genexport.exporter.wavenet.stack import Stack, Taps, gated
from genexport.reference.wavenet import output
from genexport.reference.wavenet.config import WaveNetConfig
from genexport.reference.wavenet.model import WaveNet

# Up to this many bytes in a tap, starting another loop costs more than reading some taps again.
SMALL_TAP = 256 * 1024
CHUNKS_IF_SMALL = (64, 16, 4)
CHUNKS_IF_LARGE = (64, 16, 8, 4, 2)
MOST_PIECES = 32  # of a history; each adds nodes, and so time to open the graph

Tensors = list[Tensor]


def _take(items: Iterator[Tensor], count: int) -> Tensors:
    return [next(items) for _ in range(count)]


def _kept_whole(span: int, steps: int) -> bool:
    """Whether a chunk keeps a history as one (span, batch, channels). A chunk of one step is all that a call does."""
    return steps == 1 or span > MOST_PIECES * steps > 0


class Step(nn.Module):
    """One draw. `served` lists the layers whose past taps come as inputs, in their order there."""

    steps = 1
    turns: tuple[int, ...] = ()

    def __init__(self, stack: Stack, served: list[int]) -> None:
        super().__init__()
        self.stack, self.served = stack, served

    def forward(self, state: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
        stack, (condition, uniform, variate, *halves) = self.stack, inputs
        given, held = iter(halves), iter(state[1:])
        products = {i: _take(given, stack.halves) for i in self.served}
        x, seen, gates, pieces = self._embed(state[0]), [], [], []
        for i, layer in enumerate(stack.each_layer()):
            seen.append(x)
            if i in products:
                pre = layer.now([x], products[i])
            else:
                window = [*_take(held, layer.span), x]
                pre = layer.now([condition, *(window[-1 - delay] for delay in layer.now.delays)])
                pieces += window[1:]
            gates.append(gated(pre))
            x = layer(gates[-1], x)
        logits = stack.head(gates)
        choice = output.choose(stack.config, logits, uniform)
        draw = output.value_of(stack.config, logits, choice, variate)
        return [draw, *pieces], [logits, choice, draw, *(seen[i] for i in self.served)]

    def _embed(self, draw: Tensor) -> Tensor:
        weight = self.stack.first.weight
        return draw * weight if self.stack.config.scalar_input else F.embedding(draw.long().squeeze(1), weight)


class Chunk(nn.Module):
    """Applies some layers' past taps for `steps` steps, and then loops over `inner`."""

    def __init__(self, inner: "Chunk | Step", steps: int, config: WaveNetConfig, taps: list[Taps]) -> None:
        super().__init__()
        self.config, self.steps, self.taps = config, steps, nn.ModuleList(taps)
        self.turns: tuple[int, ...] = (steps // inner.steps, *inner.turns)
        self.loop = Loop(inner) if steps > 1 else Once(inner)

    def forward(self, state: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
        config, steps, held = self.config, self.steps, iter(state[1:])
        condition = inputs[0].reshape(-1, config.cin_channels + config.gin_channels)
        scanned, histories = list(inputs), []
        for taps in cast(Iterable[Taps], self.taps):
            if _kept_whole(span := max(taps.delays), steps):
                history = _take(held, 1)
                past = [history[0][-delay : steps - delay or None].flatten(0, 1) for delay in taps.delays]
            else:
                history = _take(held, span // steps)
                past = [history[-delay // steps] for delay in taps.delays]
            pre = taps([condition, *past])
            scanned += [half.reshape(*self.turns, -1, config.gate_channels // len(pre)) for half in pre]
            histories.append(history)
        (draw, *further_in), outputs = self.loop([state[0], *held], scanned)
        passed_on, pieces = len(outputs) - len(histories), []
        for history, seen in zip(histories, outputs[passed_on:], strict=True):
            if history[0].dim() == 3:
                pieces.append(torch.cat([history[0][steps:], seen.reshape(steps, -1, config.residual_channels)]))
            else:
                pieces += [*history[1:], seen.reshape(-1, config.residual_channels)]
        return [draw, *pieces, *further_in], outputs[:passed_on]


class Decoded(Constants):
    """The outermost body. It returns audio, draws, choices and log-probabilities. The last audio starts its state."""

    emphasis: Tensor

    def __init__(self, inner: Chunk, config: WaveNetConfig) -> None:
        super().__init__()
        self.inner, self.config = inner, config
        # y[n] = x[n] + a * y[n - 1] for all the steps, as a product with (last y, x[0], x[1], ...)
        lags = torch.arange(1, inner.steps + 1)[:, None] - torch.arange(inner.steps + 1)
        self.constant("emphasis", torch.where(lags >= 0, config.deemphasis ** lags.double().abs(), 0.0))

    def forward(self, state: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
        config, variate = self.config, inputs[2]
        carried, (logits, choices, draws) = self.inner(state[1:], inputs)
        audio = output.expand(config, draws).reshape(self.inner.steps, -1)
        if config.deemphasis:
            audio = torch.matmul(self.emphasis, torch.cat([state[0].reshape(1, -1), audio]))
        log_probs = output.log_probability(config, logits, choices, variate)
        return [audio[-1:].reshape(-1, 1), *carried], [audio, draws, choices, log_probs]


def _chunk_lengths(config: WaveNetConfig, plan: Plan) -> list[int]:
    """Longest first."""
    if plan.host_loop:
        return [1]
    small = config.residual_channels * config.gate_channels * plan.weight_bytes <= SMALL_TAP
    *longer, shortest = CHUNKS_IF_SMALL if small else CHUNKS_IF_LARGE
    return [*(steps for steps in longer if steps <= max(config.dilations)), shortest]


class Generate(nn.Module):
    """(condition, noise, state) -> (audio, draws, choices, log_probs, next state). Takes multiples of `stride`."""

    def __init__(self, eager: WaveNet, plan: Plan) -> None:
        super().__init__()
        lengths = _chunk_lengths(eager.config, plan)
        self.stack = stack = Stack(eager, plan, ahead_from=lengths[-1])
        # The length of the chunk that serves each layer, or 0 where the step keeps the history itself.
        serving = [next((steps for steps in lengths if steps <= layer.dilation), 0) for layer in stack.each_layer()]
        self.order = sorted(range(len(serving)), key=lambda i: -serving[i])  # of the histories in the loop's state
        layers = list(zip(stack.each_layer(), serving, strict=True))
        body: Chunk | Step = Step(stack, [i for i in self.order if serving[i]])
        for length in reversed(lengths):
            body = Chunk(body, length, stack.config, [cast(Taps, x.ahead) for x, steps in layers if steps == length])
        self.stride, self.turns = body.steps, body.turns
        self.whole = [_kept_whole(layer.span, steps) for layer, steps in layers]
        self.piece_counts = [1 if _kept_whole(x.span, steps) else x.span // max(steps, 1) for x, steps in layers]
        decoded = Decoded(cast(Chunk, body), stack.config)
        self.loop = Once(decoded) if plan.host_loop else Loop(decoded, long_state=True)

    def forward(self, condition: Tensor, noise: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        config, batch = self.stack.config, noise.size(1)
        fresh, (draw, filtered), histories = self.stack.unpack(state, self.piece_counts)
        pieces = [piece if self.whole[i] else piece.flatten(0, 1) for i in self.order for piece in histories[i]]
        inputs = [x.reshape(-1, *self.turns, batch, x.size(2)) for x in (condition, *noise.chunk(2, 2))]
        (filtered, draw, *pieces), outputs = self.loop([filtered, draw + float(config.first_draw), *pieces], inputs)

        held = iter(pieces)
        for i in self.order:
            histories[i] = [x.reshape(-1, batch, config.residual_channels) for x in _take(held, self.piece_counts[i])]
        audio, *drawn = (y.reshape(-1, batch) for y in outputs)
        next_state = self.stack.pack(fresh, [draw - float(config.first_draw), filtered], histories)
        return (audio / config.gain).clamp(-1.0, 1.0), *drawn, next_state
