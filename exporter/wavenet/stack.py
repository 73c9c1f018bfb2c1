"""The residual stack with every scale and bias folded away, as products over (rows, channels)."""

import math
from collections.abc import Iterator, Sequence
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


def _growth(layer: int) -> float:
    """Each layer should scale the stream by sqrt(1/2). That waits for several layers, but not until fp16 overflows."""
    return float(2 ** (layer % RESCALED_EVERY / 2))


def _matrix(conv: nn.Module, tap: int = 0) -> Tensor:
    return cast(CausalConv1d, conv).kernel()[:, :, tap].T


def _bias(conv: nn.Module) -> Tensor:
    return cast(Tensor, conv.bias)


def gated(pre: Pre) -> Tensor:
    value, gate = pre if len(pre) == 2 else pre[0].chunk(2, 1)
    return value.tanh() * gate.sigmoid()


class Taps(nn.Module):
    """One product towards a pre-activation: of the condition, unless an earlier product had it, and of some taps."""

    def __init__(self, delays: list[int], matrices: list[Tensor], bias: Tensor | None, halves: int) -> None:
        super().__init__()
        self.delays = delays
        biases = [None] * halves if bias is None else bias.chunk(halves)
        self.halves = nn.ModuleList(map(Affine, torch.cat(matrices).chunk(halves, 1), biases))

    def forward(self, terms: list[Tensor], pre: Pre | None = None) -> Pre:
        x = terms[0] if len(terms) == 1 else torch.cat(terms, -1)
        x = x.flatten(0, 1) if x.dim() == 3 else x
        return [half(x, pre[i] if pre else None, consume=True) for i, half in enumerate(self.halves)]


class Layer(nn.Module):
    """One gated layer. It reads (stream - `offset`) * `_growth(index)`, where the offset sums all biases so far.

    With `ahead`, the condition and the past taps are a product of their own, which can be made early.
    """

    def __init__(
        self, eager: ResidualConv1dGLU, offset: Tensor, index: int, ahead: bool, halves: int, last: bool
    ) -> None:
        super().__init__()
        self.dilation, self.span = eager.conv.dilation, eager.conv.span
        delays = list(range(self.span, -1, -self.dilation))
        taps = [_matrix(eager.conv, k) for k in range(len(delays))]
        conditions = [conv for conv in (eager.conv1x1c, eager.conv1x1g) if conv is not None]
        bias = _bias(eager.conv) + sum(offset @ tap for tap in taps)
        bias = bias + sum(conv.bias for conv in conditions if conv.bias is not None)
        matrices = [_matrix(conv) for conv in conditions] + [tap / _growth(index) for tap in taps]
        self.ahead = Taps(delays[:-1], matrices[:-1], bias, halves) if ahead else None
        self.now = Taps([0], matrices[-1:], None, halves) if ahead else Taps(delays, matrices, bias, halves)
        self.out = None if last else Affine(_matrix(eager.conv1x1_out) * HALF * _growth(index + 1))
        self.keep = 1.0 if (index + 1) % RESCALED_EVERY else 0.5 ** (RESCALED_EVERY / 2)

    def forward(self, z: Tensor, x: Tensor) -> Tensor:
        """The next layer's input, from this one's gate output and input."""
        return x if self.out is None else cast(Tensor, self.out(z, x, keep=self.keep))


class Stack(Constants):
    """The folded weights, and the layout of the state."""

    offsets: Tensor

    def __init__(self, eager: WaveNet, plan: Plan, ahead_from: float = math.inf) -> None:
        super().__init__()
        self.config = config = eager.config
        self.halves = 1 + plan.fuses_activations
        layers = cast(Sequence[ResidualConv1dGLU], eager.conv_layers)
        offsets = [_bias(eager.first_conv)]
        for layer in layers[:-1]:
            offsets.append((offsets[-1] + _bias(layer.conv1x1_out)) * HALF)
        self.first = Affine(_matrix(eager.first_conv), exact=True)
        self.layers = nn.ModuleList(
            Layer(layer, offsets[i], i, layer.conv.dilation >= ahead_from, self.halves, last=layer is layers[-1])
            for i, layer in enumerate(layers)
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

    def unpack(self, state: Tensor, counts: list[int]) -> tuple[Tensor, list[Tensor], list[list[Tensor]]]:
        """State (batch, size) -> whether each row is fresh, the extras, and each layer's history.

        A history comes in its count of pieces, each (steps, batch, channels).
        """
        width, lengths = self.config.residual_channels, [s // n for s, n in zip(self.spans, counts, strict=True)]
        sizes = [length * width for length, count in zip(lengths, counts, strict=True) for _ in range(count)]
        parts = state.split([1] * (1 + EXTRAS) + sizes, 1)
        fresh, rest, histories = 1.0 - parts[0], iter(parts[1 + EXTRAS :]), []
        for i, (length, count) in enumerate(zip(lengths, counts, strict=True)):
            # Before time 0 the true stream is zero, so ours is minus the offset.
            start = fresh * self.offsets[i : i + 1]
            histories.append([next(rest).reshape(-1, length, width).permute(1, 0, 2) - start for _ in range(count)])
        return fresh, [parts[1 + i] for i in range(EXTRAS)], histories

    def pack(self, fresh: Tensor, extras: list[Tensor], histories: list[list[Tensor]]) -> Tensor:
        pieces = (piece.permute(1, 0, 2).flatten(1, 2) for history in histories for piece in history)
        return torch.cat([fresh * 0.0 + 1.0, *extras, *pieces], 1)
