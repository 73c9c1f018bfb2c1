"""The teacher-forced pass over one stretch of time. Tensors are (samples, batch, channels).

All samples are known here, so on a CPU the time goes on arithmetic. Winograd's minimal filtering halves that for a
three-tap layer: it gets a tile of four outputs from six matrix multiplications, where the taps themselves need twelve.
"""

from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from genexport.exporter.graph import Affine, Constants, Plan
from genexport.exporter.wavenet.stack import Layer, Stack, gated
from genexport.exporter.wavenet.state_row import StateRow
from genexport.reference.wavenet.model import WaveNet

TAPS = 3
TILE = 4
MULTIPLICATIONS = TILE + TAPS - 1
# The method evaluates polynomials at these points and at infinity. On trained voices they
# round half as badly as the usual whole numbers and halves.
POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)
LEAST_TILED_WIDTH = 128  # narrower multiplications cost less than the transforms
MAX_TILED_DILATION = 32  # a call is padded to whole tiles of its longest tiled dilation


def _powers(count: int) -> Tensor:
    """Evaluates a polynomial with `count` coefficients at the points."""
    finite = torch.tensor(POINTS, dtype=torch.float64)[:, None] ** torch.arange(count)
    return torch.cat([finite, torch.eye(count)[-1:]])


class TiledGate(Constants):
    """A three-tap layer's gate output, for a length of whole tiles. A tile's samples lie one dilation apart."""

    from_taps: Tensor
    from_inputs: Tensor
    to_outputs: Tensor

    def __init__(self, width: int, condition_width: int) -> None:
        super().__init__()
        self.width = width
        self.condition_width = condition_width
        self.constant("from_taps", _powers(TAPS))
        self.constant("from_inputs", _powers(MULTIPLICATIONS).inverse().T)
        self.constant("to_outputs", _powers(TILE).T)

    def forward(self, layer: Layer, condition: Tensor, window: Tensor, batch: int) -> Tensor:
        rows = batch * layer.dilation  # between two samples of a tile

        def by_place(x: Tensor, width: int) -> Tensor:
            """(place in the tile, tiles, rows * width)"""
            return x.reshape(-1, TILE, rows * width).permute(1, 0, 2)

        # Each tile reads its own four inputs, and the first two of the next tile's.
        window = by_place(window, self.width)
        tiles = torch.cat([window[:, :-1], window[: TAPS - 1, 1:]]).reshape(MULTIPLICATIONS, -1)
        factors = torch.matmul(self.from_inputs, tiles).reshape(-1, self.width).chunk(MULTIPLICATIONS)
        condition = by_place(condition, self.condition_width).reshape(-1, self.condition_width)

        gate_input = []
        for part in cast(Iterable[Affine], layer.late.parts):
            condition_weights = part.weight[: self.condition_width]
            tap_weights = part.weight[self.condition_width :]
            outputs = tap_weights.size(1)
            # The transformed weights are twice the size. type_as leaves that transform to the engine, on loading.
            tap_weights = tap_weights.reshape(TAPS, -1).type_as(window)
            transformed = torch.matmul(self.from_taps, tap_weights).reshape(-1, outputs).chunk(MULTIPLICATIONS)
            results = torch.cat([torch.matmul(x, weights) for x, weights in zip(factors, transformed, strict=True)])
            conditioned = torch.matmul(condition, condition_weights).reshape(TILE, -1)
            gate_input.append(torch.addmm(conditioned, self.to_outputs, results.reshape(MULTIPLICATIONS, -1)))
        return gated(gate_input).reshape(TILE, -1, rows * outputs).permute(1, 0, 2).reshape(-1, outputs)


class Forward(nn.Module):
    """(x, condition, state) -> (logits, next state)."""

    def __init__(self, eager: WaveNet, plan: Plan) -> None:
        super().__init__()
        config = eager.config
        self.stack = Stack(eager, plan)
        can_tile = plan.precision == "fp32" and plan.can.fold_constants and self.stack.prepare_condition.adds_ones
        self.tiled_up_to = 0  # the longest dilation that is tiled
        if can_tile and config.kernel_size == TAPS and config.residual_channels >= LEAST_TILED_WIDTH:
            self.tiled_up_to = min(max(config.dilations), MAX_TILED_DILATION)
            self.tiled_gate = TiledGate(config.residual_channels, config.cin_channels + config.gin_channels + 1)

    def forward(self, x: Tensor, condition: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        stack, config = self.stack, self.stack.config
        samples = x.size(0)
        batch = x.size(1)
        row = StateRow.unpacked(state, stack, block_counts=[1] * config.layers)
        if self.tiled_up_to:
            x, condition = (F.pad(y, (0, 0, 0, 0, 0, -samples % (TILE * self.tiled_up_to))) for y in (x, condition))
        x = stack.first(x.flatten(0, 1))
        condition = stack.prepare_condition(condition).flatten(0, 1)

        gate_outputs = []
        for i, layer in enumerate(stack.each_layer()):
            (history,) = row.histories[i]
            present = x.reshape(-1, batch, config.residual_channels)
            if layer.dilation <= self.tiled_up_to and layer.late.to_coordinates is None:
                # A window of tiles ends with half a tile that is never read, so anything of that length will do.
                window = torch.cat([history, present, history])
                gate_outputs.append(self.tiled_gate(layer, condition, window, batch))
            else:
                window = torch.cat([history, present])
                past = [window[layer.span - delay : -delay].flatten(0, 1) for delay in layer.late.delays[:-1]]
                gate_outputs.append(gated(layer.late([*past, x], condition)))
            if self.tiled_up_to:  # the window ends with padding
                row.histories[i] = [window[samples : samples + layer.span]]
            else:
                row.histories[i] = [window[-layer.span :]]
            x = layer(gate_outputs[-1], x)

        logits = stack.head(gate_outputs).reshape(-1, batch, config.out_channels)
        if self.tiled_up_to:
            logits = logits[:samples]
        return logits, row.packed()
