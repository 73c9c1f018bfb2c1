"""WaveNet's residual stack as plain matrix multiplications over (rows, channels).

A dilated convolution multiplies a few of a layer's inputs by a matrix each, and adds the results. Each of those inputs
is a tap, named by its delay: with three taps and dilation 4, the delays are 8, 4 and 0 samples.

When one sample is generated at a time, starting an operation costs as much as doing it. So every bias and scale is
folded into the weights here, which leaves as few operations as possible.
"""

import math
from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from genexport.exporter.graph import Affine, Constants, Plan, Rows
from genexport.reference.wavenet.layers import CausalConv1d, ResidualConv1dGLU
from genexport.reference.wavenet.model import WaveNet

SQRT_HALF = math.sqrt(0.5)
RESCALED_EVERY = 4
FIRST_SKIP_SHARE = 0.75  # of the layers. The others take a little longer than the skip connections of these

# The input of a layer's gate: its tanh and sigmoid halves, as two tensors or side by side in one.
GateInput = list[Tensor]


def _growth(layer: int) -> float:
    """How much larger our residual stream is than the eager model's, at this layer's input.

    The eager model scales the stream by sqrt(1/2) at each layer. We catch up only every few layers, which saves an
    operation in the others and is still often enough for fp16 not to overflow.
    """
    return float(2 ** (layer % RESCALED_EVERY / 2))


def _matrix(conv: nn.Module, tap: int = 0) -> Tensor:
    """(inputs, outputs)"""
    return cast(CausalConv1d, conv).kernel()[:, :, tap].T


def _bias(conv: nn.Module) -> Tensor:
    return cast(Tensor, conv.bias)


def gated(gate_input: GateInput) -> Tensor:
    value, gate = gate_input if len(gate_input) == 2 else gate_input[0].chunk(2, 1)
    return value.tanh() * gate.sigmoid()


def _gate_parts(plan: Plan) -> int:
    """How many tensors a GateInput has. Multiplied apart, each half can have its own activation fused."""
    return 2 if plan.can.fuse_activations and plan.precision == "fp32" else 1


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _conditioning(layer: ResidualConv1dGLU) -> list[CausalConv1d]:
    return [conv for conv in (layer.conv1x1c, layer.conv1x1g) if conv is not None]


def _condition_weights(layer: ResidualConv1dGLU) -> Tensor:
    return torch.cat([_matrix(conv) for conv in _conditioning(layer)])


class PrepareCondition(Constants):
    """Changes the condition once, in a way that makes every layer cheaper or more exact.

    Where a bias costs an operation, a channel of ones is added, and each layer's bias becomes a row of its weights.

    int8 is too coarse for that channel, and has another need. One quantisation scale serves the weights of both the
    condition and the taps, so the smaller of them would lose their precision. Each channel of the condition is
    therefore multiplied by a factor, and its weights are divided by it, to make them as large as those of the taps.
    """

    channel_scales: Tensor

    def __init__(self, layers: Sequence[ResidualConv1dGLU], plan: Plan) -> None:
        super().__init__()
        self.scales_channels = plan.precision == "int8"
        self.adds_ones = not self.scales_channels and not plan.can.fuse_biases
        if self.scales_channels:
            weights = torch.cat([_condition_weights(layer) for layer in layers], 1)
            taps = torch.stack([layer.conv.kernel() / _growth(i) for i, layer in enumerate(layers)])
            ratios = (weights.square().mean(1) / taps.square().mean()).sqrt()
            self.constant("channel_scales", ratios.nan_to_num(1.0).clamp(1e-6, 1e6))

    def weights_and_bias(self, layer: ResidualConv1dGLU, bias: Tensor) -> tuple[Tensor, Tensor | None]:
        """A layer's weights for the prepared condition, and its bias unless those weights include it."""
        weights = _condition_weights(layer)
        if self.adds_ones:
            return torch.cat([weights, bias[None]]), None
        if self.scales_channels:
            return weights / self.channel_scales[:, None], bias
        return weights, bias

    def forward(self, condition: Tensor) -> Tensor:
        if self.adds_ones:
            return F.pad(condition, (0, 1), value=1.0)
        if self.scales_channels:
            return condition * self.channel_scales
        return condition


class Taps(nn.Module):
    """Part of a gate's input, as one matrix multiplication: of some taps, and perhaps of the condition.

    If the taps are known to lie in the span of a few orthonormal vectors, `basis`, they are first reduced to their
    coordinates there, which makes the weights that much smaller.
    """

    def __init__(
        self,
        weights_by_delay: dict[int, Tensor],
        condition_weights: Tensor | None,
        bias: Tensor | None,
        basis: Tensor | None,
        plan: Plan,
        exact: bool,
    ) -> None:
        super().__init__()
        self.delays = list(weights_by_delay)
        matrices = list(weights_by_delay.values())
        self.to_coordinates = None
        if basis is not None and matrices:
            self.to_coordinates = Affine(torch.block_diag(*[basis] * len(matrices)), exact=True)
            matrices = [basis.T @ matrix for matrix in matrices]
        if condition_weights is not None:
            matrices.insert(0, condition_weights)

        weights = torch.cat(matrices).chunk(_gate_parts(plan), 1)
        biases = [None] * len(weights) if bias is None else bias.chunk(len(weights))
        # With the condition it is mostly an early multiplication, which serves many samples at once.
        rows = Rows.FEW if condition_weights is None else Rows.MANY
        self.parts = nn.ModuleList(
            Affine(part_weights, part_bias, exact=exact, rows=rows)
            for part_weights, part_bias in zip(weights, biases, strict=True)
        )

    def forward(
        self, taps: list[Tensor], condition: Tensor | None = None, added_to: GateInput | None = None
    ) -> GateInput:
        if self.to_coordinates is not None:
            taps = [self.to_coordinates(_joined(taps))]
        # `added_to` is an early sum, which only this call reads, so its memory may be reused.
        x = _joined(taps if condition is None else [condition, *taps])
        return [part(x, added_to[i] if added_to else None, consume=True) for i, part in enumerate(self.parts)]


class Layer(nn.Module):
    """One gated layer.

    Our residual stream leaves out the biases of the residual connections, so that no operation has to add them. Their
    sum so far is `offset`, and this layer's input is (the eager stream - `offset`) * `_growth(index)`. The gate's own
    bias makes up for that.

    Taps with a delay of `early_from` or more are known well before they are needed. They and the condition form
    `early`, which can be computed for several samples at once. The other taps form `late`. A layer with no such tap
    leaves the condition to `late`, unless `condition_is_early`.
    """

    def __init__(
        self,
        eager: ResidualConv1dGLU,
        prepare_condition: PrepareCondition,
        offset: Tensor,
        basis: Tensor | None,
        index: int,
        early_from: float,
        condition_is_early: bool,
        plan: Plan,
        last: bool,
    ) -> None:
        super().__init__()
        self.dilation = eager.conv.dilation
        self.span = eager.conv.span  # the longest delay
        delays = range(self.span, -1, -self.dilation)
        weights = {delay: _matrix(eager.conv, tap) for tap, delay in enumerate(delays)}
        bias = _bias(eager.conv) + sum(offset @ matrix for matrix in weights.values())
        bias = bias + sum(conv.bias for conv in _conditioning(eager) if conv.bias is not None)
        condition_weights, late_bias = prepare_condition.weights_and_bias(eager, bias)

        early = {delay: weights[delay] / _growth(index) for delay in delays if delay >= early_from}
        late = {delay: weights[delay] / _growth(index) for delay in delays if delay < early_from}
        # Most of a lower precision's error would come from rounding the samples themselves, in the first layer.
        # A class is a whole vector with nothing faint in it, so at worst it needs wide inputs.
        exact = index == 0 and (basis is not None or not plan.can.widen_int8_inputs)
        has_early = bool(early) or condition_is_early
        self.early = Taps(early, condition_weights, None, basis, plan, exact) if has_early else None
        self.late = Taps(late, None if has_early else condition_weights, late_bias, basis, plan, exact)

        self.residual = None
        if not last:
            self.residual = Affine(_matrix(eager.conv1x1_out) * SQRT_HALF * _growth(index + 1), rows=Rows.BOUNDED)
        catches_up = (index + 1) % RESCALED_EVERY == 0
        self.stream_scale = 0.5 ** (RESCALED_EVERY / 2) if catches_up else 1.0

    @property
    def late_reach(self) -> int:
        """The longest delay among the late taps."""
        return max(self.late.delays)

    def forward(self, gate_output: Tensor, x: Tensor) -> Tensor:
        """The next layer's input, from this one's gate output and input."""
        if self.residual is None:
            return x
        return cast(Tensor, self.residual(gate_output, x, keep=self.stream_scale))


class Stack(Constants):
    """All the folded weights. With `works_ahead`, they are divided so that a second core can take its share."""

    offsets: Tensor  # (layers, channels): each layer's offset, times its growth

    def __init__(self, eager: WaveNet, plan: Plan, early_from: float = math.inf, works_ahead: bool = False) -> None:
        super().__init__()
        self.config = eager.config
        self.gate_parts = _gate_parts(plan)
        eager_layers = cast(Sequence[ResidualConv1dGLU], eager.conv_layers)
        offsets = [_bias(eager.first_conv)]
        for layer in eager_layers[:-1]:
            offsets.append((offsets[-1] + _bias(layer.conv1x1_out)) * SQRT_HALF)
        self.constant("offsets", torch.stack([offset * _growth(i) for i, offset in enumerate(offsets)]))

        self.first = Affine(_matrix(eager.first_conv), exact=True)
        self.prepare_condition = PrepareCondition(eager_layers, plan)
        # A scalar input gives the first layer only multiples of one vector. Before time 0 it sees minus the offset.
        # So all its inputs lie in the plane of those two.
        plane = torch.linalg.qr(torch.stack([_matrix(eager.first_conv)[0], offsets[0]], 1)).Q
        self.layers = nn.ModuleList()
        for i, layer in enumerate(eager_layers):
            basis = plane if i == 0 and self.config.scalar_input else None
            last = layer is eager_layers[-1]
            self.layers.append(
                Layer(layer, self.prepare_condition, offsets[i], basis, i, early_from, works_ahead, plan, last)
            )

        # All skip connections are one multiplication, of every layer's gate output side by side.
        skips = list(zip((layer.conv1x1_skip for layer in eager_layers), self.config.skip_scales, strict=True))
        skip_weights = [_matrix(conv) * scale for conv, scale in skips]
        skip_bias = torch.stack([_bias(conv) * scale for conv, scale in skips]).sum(0)
        # Or two, so that a second core can take the first layers' part while the last layers run.
        self.first_skip_count = count = int(FIRST_SKIP_SHARE * len(skips)) if works_ahead else 0
        self.first_skip = Affine(torch.cat(skip_weights[:count]), rows=Rows.MANY) if count else None
        self.skip = Affine(torch.cat(skip_weights[count:]), skip_bias, rows=Rows.MANY)
        _, hidden, _, logits = eager.last_conv_layers
        self.hidden = Affine(_matrix(hidden), _bias(hidden))
        self.logits = Affine(_matrix(logits), _bias(logits), exact=True)

    def each_layer(self) -> Iterator[Layer]:
        return (cast(Layer, layer) for layer in self.layers)

    def head(self, gate_outputs: list[Tensor]) -> Tensor:
        """The logits, from every layer's gate output."""
        count = self.first_skip_count
        first_part = None if self.first_skip is None else self.first_skip(torch.cat(gate_outputs[:count], 1))
        skipped = self.skip(torch.cat(gate_outputs[count:], 1), first_part).relu()
        logits: Tensor = self.logits(self.hidden(skipped).relu())
        return logits
