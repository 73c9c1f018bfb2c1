"""Generation, with the loops and the sampler inside the graph.

A past tap is known `dilation` steps ahead, so one product can serve that many steps, and its weights are read that much
less often. Hence loops over ever shorter chunks nest around one step. Nothing is unrolled: a short body stays in cache.

Each body takes (condition, uniform, variate, the early products of the loops around it) and returns (logits, choice,
draw, those layers' inputs). These are (*turns, batch, channels), with an axis for each loop inside the body, so that
the loops in between only slice and stack them. A body's state is the last draw, its own layers' histories, and those
further in.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from genexport.exporter.graph import Constants, Loop, Once, Plan
from genexport.exporter.wavenet.stack import Layer, Stack, Taps, gated
from genexport.reference.wavenet import output
from genexport.reference.wavenet.config import WaveNetConfig
from genexport.reference.wavenet.model import WaveNet

# Up to this many bytes in a tap, starting another loop costs more than reading some taps again.
SMALL_TAP = 256 * 1024
CHUNKS_IF_SMALL = (64, 16, 4)
CHUNKS_IF_LARGE = (64, 16, 8, 4, 2)
MOST_PIECES = 32  # of a history; each adds nodes, and so time to open the graph

Tensors = list[Tensor]
Shape = tuple[int, ...]


def _take(items: Iterator[Tensor], count: int) -> Tensors:
    return [next(items) for _ in range(count)]


@dataclass(frozen=True)
class History:
    """How the body that covers `steps` samples keeps a layer's past inputs.

    They are pieces shaped like that body's inputs, which move by renaming; or, if `whole`, one (span, batch, channels).
    """

    span: int
    steps: int
    whole: bool

    @classmethod
    def of(cls, layer: Layer, lengths: list[int]) -> "History":
        """It goes to the longest chunk at whose start all the early taps' inputs are known, or else to the step."""
        if layer.ahead is None:
            return cls(layer.span, 1, whole=False)
        steps = next(steps for steps in lengths if steps <= min(layer.ahead.delays))
        aligned = all(delay % steps == 0 for delay in layer.ahead.delays)
        # A chunk of one step is all that a call does, so its pieces would only be joined again.
        return cls(layer.span, steps, whole=steps == 1 or not aligned or layer.span > MOST_PIECES * steps)

    @property
    def count(self) -> int:
        return 1 if self.whole else self.span // self.steps

    def tap(self, pieces: Tensors, delay: int, shape: Shape) -> Tensor:
        if self.whole:
            return pieces[0][-delay : self.steps - delay or None].reshape(*shape)
        return pieces[-delay // self.steps]

    def moved(self, pieces: Tensors, seen: Tensor, shape: Shape) -> Tensors:
        if self.whole:
            return [torch.cat([pieces[0][self.steps :], seen.reshape(self.steps, *shape[-2:])])]
        return [*pieces[1:], seen]


class Step(nn.Module):
    """One draw. `served` lists the layers whose early products come as inputs, in their order there.

    It keeps each layer's inputs as far back as the taps that are not early reach, one piece for each.
    """

    steps = 1
    turns: Shape = ()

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
            window = [*_take(held, max(layer.now.delays)), x]
            taps = [window[-1 - delay] for delay in layer.now.delays]
            gates.append(gated(layer.now(taps, pre=products[i]) if i in products else layer.now(taps, condition)))
            pieces += window[1:]
            x = layer(gates[-1], x)
        logits = stack.head(gates)
        choice = output.choose(stack.config, logits, uniform)
        draw = output.value_of(stack.config, logits, choice, variate)
        return [draw, *pieces], [logits, choice, draw, *(seen[i] for i in self.served)]

    def _embed(self, draw: Tensor) -> Tensor:
        weight = self.stack.first.weight
        return draw * weight if self.stack.config.scalar_input else F.embedding(draw.long().squeeze(1), weight)


class Chunk(nn.Module):
    """Makes some layers' early products for `steps` samples, and then loops over `inner`."""

    def __init__(self, inner: "Chunk | Step", steps: int, width: int, layers: list[tuple[Taps, History]]) -> None:
        super().__init__()
        self.taps, self.histories = nn.ModuleList(taps for taps, _ in layers), [history for _, history in layers]
        self.turns: Shape = (steps // inner.steps, *inner.turns)
        self.steps: int = steps
        self.shape = (*self.turns, -1, width)
        self.loop = Loop(inner) if steps > 1 else Once(inner)

    def forward(self, state: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
        held, scanned = iter(state[1:]), list(inputs)
        kept = [(history, _take(held, history.count)) for history in self.histories]
        for taps, (history, pieces) in zip(cast(Iterable[Taps], self.taps), kept, strict=True):
            scanned += taps([history.tap(pieces, delay, self.shape) for delay in taps.delays], inputs[0])
        (draw, *further_in), outputs = self.loop([state[0], *held], scanned)
        passed_on, next_state = len(outputs) - len(kept), [draw]
        for (history, pieces), seen in zip(kept, outputs[passed_on:], strict=True):
            next_state += history.moved(pieces, seen, self.shape)
        return [*next_state, *further_in], outputs[:passed_on]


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
    small = config.residual_channels * config.gate_channels * (1 if plan.fused("int8") else 4) <= SMALL_TAP
    *longer, shortest = CHUNKS_IF_SMALL if small else CHUNKS_IF_LARGE
    return [*(steps for steps in longer if steps <= max(config.dilations)), shortest]


class Generate(nn.Module):
    """(condition, noise, state) -> (audio, draws, choices, log_probs, next state). Takes multiples of `stride`."""

    def __init__(self, eager: WaveNet, plan: Plan) -> None:
        super().__init__()
        lengths = _chunk_lengths(eager.config, plan)
        self.stack = stack = Stack(eager, plan, ahead_from=lengths[-1])
        layers = list(stack.each_layer())
        self.histories = histories = [History.of(layer, lengths) for layer in layers]
        early = {i: layer.ahead for i, layer in enumerate(layers) if layer.ahead is not None}
        self.served = served = sorted(early, key=lambda i: -histories[i].steps)
        body: Chunk | Step = Step(stack, served)
        self.shapes: dict[int, Shape] = {}
        for steps in reversed(lengths):
            ours = [(early[i], histories[i]) for i in served if histories[i].steps == steps]
            body = Chunk(body, steps, stack.config.residual_channels, ours)
            self.shapes[steps] = body.shape
        self.stride, self.turns = body.steps, body.turns
        decoded = Decoded(cast(Chunk, body), stack.config)
        self.loop = Once(decoded) if plan.host_loop else Loop(decoded, long_state=True)

    def forward(self, condition: Tensor, noise: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        config, batch = self.stack.config, noise.size(1)
        fresh, (draw, filtered), histories = self.stack.unpack(state, [kept.count for kept in self.histories])
        pieces = []
        for i in self.served:
            kept = self.histories[i]
            pieces += histories[i] if kept.whole else [x.reshape(*self.shapes[kept.steps]) for x in histories[i]]
        for layer, history in zip(self.stack.each_layer(), histories, strict=True):
            if reach := max(layer.now.delays):
                pieces += [x.squeeze(0) for x in torch.cat(history)[-reach:].chunk(reach)]
        inputs = [
            x.reshape(-1, *self.turns, batch, x.size(2)) for x in (self.stack.intake(condition), *noise.chunk(2, 2))
        ]
        (filtered, draw, *pieces), outputs = self.loop([filtered, draw + float(config.first_draw), *pieces], inputs)

        held = iter(pieces)
        for i in self.served:
            histories[i] = [x.reshape(-1, batch, config.residual_channels) for x in _take(held, len(histories[i]))]
        for i, layer in enumerate(self.stack.each_layer()):
            recent = _take(held, max(layer.now.delays))
            if layer.ahead is None:  # no chunk has a longer copy
                histories[i] = [x.unsqueeze(0) for x in recent]
        audio, *drawn = (y.reshape(-1, batch) for y in outputs)
        next_state = self.stack.pack(fresh, [draw - float(config.first_draw), filtered], histories)
        return (audio / config.gain).clamp(-1.0, 1.0), *drawn, next_state
