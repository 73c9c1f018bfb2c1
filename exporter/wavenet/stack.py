"""The residual stack with every scale and bias folded away, as products over (rows, channels)."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from genexport.exporter.graph import Affine, Constants, Plan
from genexport.reference.wavenet.layers import CausalConv1d, ResidualConv1dGLU
from genexport.reference.wavenet.model import WaveNet

HALF = math.sqrt(0.5)
RESCALED_EVERY = 4
EXTRAS = 2  # state beside the histories: the last draw less the silent one, and the de-emphasis filter's last output

# A layer's pre-activation: the tanh and sigmoid halves, as two tensors or side by side in one.
Pre = list[Tensor]
# From the delays of a layer's taps to its stages, longest stretch first: (steps at a time, delays).
Schedule = Callable[[list[int]], list[tuple[int, list[int]]]]


def _growth(layer: int) -> float:
    """Each layer should scale the stream by sqrt(1/2). That waits for several layers, but not until fp16 overflows."""
    return float(2 ** (layer % RESCALED_EVERY / 2))


def _matrix(conv: nn.Module, tap: int = 0) -> Tensor:
    return cast(CausalConv1d, conv).kernel()[:, :, tap].T


def _bias(conv: nn.Module) -> Tensor:
    return cast(Tensor, conv.bias)


class Stage(nn.Module):
    """One product towards a pre-activation, for `stretch` steps: some taps, and in the first, the condition."""

    def __init__(self, stretch: int, delays: list[int], weight: Tensor, bias: Tensor | None, halves: int) -> None:
        super().__init__()
        self.stretch, self.delays = stretch, delays
        biases = [None] * halves if bias is None else bias.chunk(halves)
        self.halves = nn.ModuleList(map(Affine, weight.chunk(halves, 1), biases))

    def forward(self, terms: list[Tensor], pre: Pre) -> Pre:
        x = terms[0] if len(terms) == 1 else torch.cat(terms, 1)
        return [half(x, pre[i] if pre else None, consume=True) for i, half in enumerate(self.halves)]

    def over_window(self, condition: Tensor, window: Tensor, span: int, lag: int = 0) -> Pre:
        """As a first stage. `window` (time, batch, channels) starts `span` steps before `condition`, and ends `lag`."""
        taps = [window[span - delay : lag - delay or None] for delay in self.delays]
        return self.forward([torch.cat([condition, *taps], 2).flatten(0, 1)], [])


class Layer(nn.Module):
    """One gated layer. It reads (stream - `offset`) * `_growth(index)`, where the offset sums all biases so far."""

    def __init__(
        self, eager: ResidualConv1dGLU, offset: Tensor, index: int, schedule: Schedule, halves: int, last: bool
    ) -> None:
        super().__init__()
        self.dilation, self.span = eager.conv.dilation, eager.conv.span
        taps = {k * self.dilation: _matrix(eager.conv, -1 - k) for k in range(self.span // self.dilation + 1)}
        conditions = [conv for conv in (eager.conv1x1c, eager.conv1x1g) if conv is not None]
        bias = _bias(eager.conv) + sum(offset @ tap for tap in taps.values())
        bias = bias + sum(conv.bias for conv in conditions if conv.bias is not None)
        self.stages = nn.ModuleList()
        for i, (stretch, delays) in enumerate(schedule(list(taps))):
            matrices = ([] if i else [_matrix(conv) for conv in conditions]) + [
                taps[delay] / _growth(index) for delay in delays
            ]
            self.stages.append(Stage(stretch, delays, torch.cat(matrices), None if i else bias, halves))
        self.out = None if last else Affine(_matrix(eager.conv1x1_out) * HALF * _growth(index + 1))
        self.keep = 1.0 if (index + 1) % RESCALED_EVERY else 0.5 ** (RESCALED_EVERY / 2)

    def stage(self, index: int) -> Stage:
        return cast(Stage, self.stages[index])

    def forward(self, pre: Pre, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the next layer's input and the gate's output."""
        halves = pre if len(pre) == 2 else pre[0].chunk(2, 1)
        z = halves[0].tanh() * halves[1].sigmoid()
        return x if self.out is None else self.out(z, x, keep=self.keep), z


class Stack(Constants):
    """The folded weights, and the layout of the state."""

    offsets: Tensor

    def __init__(self, eager: WaveNet, schedule: Schedule, halves: int) -> None:
        super().__init__()
        self.config = config = eager.config
        layers = cast(Sequence[ResidualConv1dGLU], eager.conv_layers)
        offsets = [_bias(eager.first_conv)]
        for layer in layers[:-1]:
            offsets.append((offsets[-1] + _bias(layer.conv1x1_out)) * HALF)
        self.first = Affine(_matrix(eager.first_conv), exact=True)
        self.layers = nn.ModuleList(
            Layer(layer, offsets[i], i, schedule, halves, last=layer is layers[-1]) for i, layer in enumerate(layers)
        )
        self.spans = [layer.conv.span for layer in layers]
        self.constant("offsets", torch.stack([offset * _growth(i) for i, offset in enumerate(offsets)]))

        skips = list(zip((layer.conv1x1_skip for layer in layers), config.skip_scales, strict=True))
        skip_bias = torch.stack([_bias(conv) * scale for conv, scale in skips]).sum(0)
        self.skip = Affine(torch.cat([_matrix(conv) * scale for conv, scale in skips]), skip_bias)
        hidden, logits = eager.last_conv_layers[1], eager.last_conv_layers[3]
        self.hidden = Affine(_matrix(hidden), _bias(hidden))
        self.logits = Affine(_matrix(logits), _bias(logits), exact=True)

    def each_layer(self) -> Iterator[Layer]:
        return (cast(Layer, layer) for layer in self.layers)

    def head(self, gates: list[Tensor]) -> Tensor:
        logits: Tensor = self.logits(self.hidden(self.skip(torch.cat(gates, 1)).relu()).relu())
        return logits

    @property
    def state_size(self) -> int:
        return 1 + EXTRAS + sum(self.spans) * self.config.residual_channels

    def unpack(self, state: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """State (batch, size) -> whether each row is fresh, the extras, and (span, batch, channels) per layer."""
        width = self.config.residual_channels
        parts = state.split([1] * (1 + EXTRAS) + [span * width for span in self.spans], 1)
        fresh = 1.0 - parts[0]
        # Before time 0 the true stream is zero, so ours is minus the offset.
        histories = [
            parts[1 + EXTRAS + i].reshape(-1, span, width).permute(1, 0, 2) - fresh * self.offsets[i : i + 1]
            for i, span in enumerate(self.spans)
        ]
        return fresh, [parts[1 + i] for i in range(EXTRAS)], histories

    def pack(self, fresh: Tensor, extras: list[Tensor], histories: list[Tensor]) -> Tensor:
        started = fresh * 0.0 + 1.0
        return torch.cat([started, *extras, *(history.permute(1, 0, 2).flatten(1, 2) for history in histories)], 1)


class Forward(nn.Module):
    """The teacher-forced pass over one stretch of time. Tensors are (samples, batch, channels)."""

    def __init__(self, eager: WaveNet, plan: Plan) -> None:
        super().__init__()
        self.stack = Stack(eager, lambda delays: [(1, delays)], 1 + plan.fuses_activations)

    def forward(self, x: Tensor, condition: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        config, batch = self.stack.config, x.size(1)
        fresh, extras, histories = self.stack.unpack(state)
        x, gates = self.stack.first(x.flatten(0, 1)), []
        for i, layer in enumerate(self.stack.each_layer()):
            window = torch.cat([histories[i], x.reshape(-1, batch, config.residual_channels)])
            histories[i] = window[-layer.span :]
            x, z = layer(layer.stage(0).over_window(condition, window, layer.span), x)
            gates.append(z)
        logits = self.stack.head(gates).reshape(-1, batch, config.out_channels)
        return logits, self.stack.pack(fresh, extras, histories)
