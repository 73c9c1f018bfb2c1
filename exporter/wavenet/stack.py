"""The residual stack with every scale and bias folded away, as products over (rows, channels)."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from genexport.exporter.graph import Affine, Constants, Plan, Rows
from genexport.reference.wavenet.layers import CausalConv1d, ResidualConv1dGLU
from genexport.reference.wavenet.model import WaveNet
from genexport.runtime.wavenet.signatures import STATE_EXTRAS

HALF = math.sqrt(0.5)
RESCALED_EVERY = 4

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


def _halves(plan: Plan) -> int:
    """Apart, each half of a pre-activation can have its activation fused."""
    return 2 if plan.fused("fp32") else 1


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _conditioning(layer: ResidualConv1dGLU) -> list[CausalConv1d]:
    return [conv for conv in (layer.conv1x1c, layer.conv1x1g) if conv is not None]


class Intake(Constants):
    """Prepares the condition for the layers: a constant channel is added, which brings each its bias for free.

    A compiled step has its biases free anyway, and int8 is too coarse for that channel. In int8 the condition shares
    its scales with the taps, so each channel is multiplied by what makes its weights as large as theirs.
    """

    balance: Tensor

    def __init__(self, layers: Sequence[ResidualConv1dGLU], plan: Plan) -> None:
        super().__init__()
        self.balances = plan.precision == "int8"
        self.extends = not (self.balances or plan.host_loop)
        if self.balances:
            weights = torch.cat([self._weights(layer) for layer in layers], 1)
            taps = torch.stack([layer.conv.kernel() / _growth(i) for i, layer in enumerate(layers)])
            ratios = (weights.square().mean(1) / taps.square().mean()).sqrt()
            self.constant("balance", ratios.nan_to_num(1.0).clamp(1e-6, 1e6))

    @staticmethod
    def _weights(layer: ResidualConv1dGLU) -> Tensor:
        return torch.cat([_matrix(conv) for conv in _conditioning(layer)])

    def matrix(self, layer: ResidualConv1dGLU, bias: Tensor) -> tuple[Tensor, Tensor | None]:
        """A layer's weights for the prepared condition, and its bias if they leave it out."""
        weights = self._weights(layer)
        if self.extends:
            return torch.cat([weights, bias[None]]), None
        return weights / self.balance[:, None] if self.balances else weights, bias

    def forward(self, condition: Tensor) -> Tensor:
        if self.extends:
            return F.pad(condition, (0, 1), value=1.0)
        return condition * self.balance if self.balances else condition


class Taps(nn.Module):
    """One product towards a pre-activation: of some taps, by delay, and of the condition if its matrix is given.

    An input that stays within the few columns of an orthonormal `basis` is first reduced to its coordinates there.
    """

    def __init__(
        self,
        taps: dict[int, Tensor],
        condition: Tensor | None,
        bias: Tensor | None,
        basis: Tensor | None,
        plan: Plan,
        exact: bool,
    ) -> None:
        super().__init__()
        self.delays = list(taps)
        self.narrow = None if basis is None else Affine(torch.block_diag(*[basis] * len(taps)), exact=True)
        matrices = [tap if basis is None else basis.T @ tap for tap in taps.values()]
        weights = torch.cat(matrices if condition is None else [condition, *matrices]).chunk(_halves(plan), 1)
        biases = [None] * len(weights) if bias is None else bias.chunk(len(weights))
        half = partial(Affine, exact=exact, rows=Rows.FEW if condition is None else Rows.MANY)
        self.halves = nn.ModuleList(map(half, weights, biases))

    def forward(self, taps: list[Tensor], condition: Tensor | None = None, pre: Pre | None = None) -> Pre:
        terms = taps if self.narrow is None else [self.narrow(_joined(taps))]
        x = _joined(terms if condition is None else [condition, *terms])
        return [half(x, pre[i] if pre else None, consume=True) for i, half in enumerate(self.halves)]


class Layer(nn.Module):
    """One gated layer. It reads (stream - `offset`) * `_growth(index)`, where the offset sums all biases so far.

    Taps with a delay of `ahead_from` or more take the condition into a product of their own, which can be made early.
    """

    def __init__(
        self,
        eager: ResidualConv1dGLU,
        intake: Intake,
        offset: Tensor,
        basis: Tensor | None,
        index: int,
        ahead_from: float,
        plan: Plan,
        last: bool,
    ) -> None:
        super().__init__()
        self.dilation, self.span = eager.conv.dilation, eager.conv.span
        taps = {delay: _matrix(eager.conv, k) for k, delay in enumerate(range(self.span, -1, -self.dilation))}
        bias = _bias(eager.conv) + sum(offset @ tap for tap in taps.values())
        bias = bias + sum(conv.bias for conv in _conditioning(eager) if conv.bias is not None)
        condition, own_bias = intake.matrix(eager, bias)
        late = {delay: tap / _growth(index) for delay, tap in taps.items()}
        early = {delay: late.pop(delay) for delay in taps if delay >= ahead_from}
        # Most of a lower precision's error would come from rounding the samples themselves, in the first layer.
        product = partial(Taps, basis=basis, plan=plan, exact=index == 0)
        self.ahead = product(early, condition, None) if early else None
        self.now = product(late, None if early else condition, own_bias)
        self.out = None if last else Affine(_matrix(eager.conv1x1_out) * HALF * _growth(index + 1), rows=Rows.BOUNDED)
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
        self.halves = _halves(plan)
        layers = cast(Sequence[ResidualConv1dGLU], eager.conv_layers)
        offsets = [_bias(eager.first_conv)]
        for layer in layers[:-1]:
            offsets.append((offsets[-1] + _bias(layer.conv1x1_out)) * HALF)
        self.first, self.intake = Affine(_matrix(eager.first_conv), exact=True), Intake(layers, plan)
        # From a scalar input, the first layer sees only multiples of one vector, and before time 0 of the offset.
        plane = torch.linalg.qr(torch.stack([_matrix(eager.first_conv)[0], offsets[0]], 1)).Q
        bases = [plane if config.scalar_input else None] + [None] * (len(layers) - 1)
        self.layers = nn.ModuleList(
            Layer(layer, self.intake, offsets[i], bases[i], i, ahead_from, plan, last=layer is layers[-1])
            for i, layer in enumerate(layers)
        )
        self.spans = [layer.conv.span for layer in layers]
        self.constant("offsets", torch.stack([offset * _growth(i) for i, offset in enumerate(offsets)]))

        skips = list(zip((layer.conv1x1_skip for layer in layers), config.skip_scales, strict=True))
        skip_bias = torch.stack([_bias(conv) * scale for conv, scale in skips]).sum(0)
        self.skip = Affine(torch.cat([_matrix(conv) * scale for conv, scale in skips]), skip_bias, rows=Rows.MANY)
        hidden, logits = eager.last_conv_layers[1], eager.last_conv_layers[3]
        self.hidden = Affine(_matrix(hidden), _bias(hidden))
        self.logits = Affine(_matrix(logits), _bias(logits), exact=True)

    def each_layer(self) -> Iterator[Layer]:
        return (cast(Layer, layer) for layer in self.layers)

    def head(self, gates: list[Tensor]) -> Tensor:
        logits: Tensor = self.logits(self.hidden(self.skip(torch.cat(gates, 1)).relu()).relu())
        return logits

    def unpack(self, state: Tensor, counts: list[int]) -> tuple[Tensor, list[Tensor], list[list[Tensor]]]:
        """State (batch, size) -> whether each row is fresh, the extras, and each layer's history.

        A history comes in its count of pieces, each (steps, batch, channels).
        """
        width, lengths = self.config.residual_channels, [s // n for s, n in zip(self.spans, counts, strict=True)]
        sizes = [length * width for length, count in zip(lengths, counts, strict=True) for _ in range(count)]
        parts = state.split([1] * (1 + STATE_EXTRAS) + sizes, 1)
        fresh, rest, histories = 1.0 - parts[0], iter(parts[1 + STATE_EXTRAS :]), []
        for i, (length, count) in enumerate(zip(lengths, counts, strict=True)):
            # Before time 0 the true stream is zero, so ours is minus the offset.
            start = fresh * self.offsets[i : i + 1]
            histories.append([next(rest).reshape(-1, length, width).permute(1, 0, 2) - start for _ in range(count)])
        return fresh, [parts[1 + i] for i in range(STATE_EXTRAS)], histories

    def pack(self, fresh: Tensor, extras: list[Tensor], histories: list[list[Tensor]]) -> Tensor:
        pieces = (piece.permute(1, 0, 2).flatten(1, 2) for history in histories for piece in history)
        return torch.cat([fresh * 0.0 + 1.0, *extras, *pieces], 1)
