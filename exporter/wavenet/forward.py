"""The teacher-forced pass over one stretch of time. Tensors are (samples, batch, channels).

On a CPU it is bound by multiplications. Winograd's minimal filtering gets a tile of four outputs of a three-tap layer
from six products, where the taps themselves need twelve.
"""

from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from genexport.exporter.graph import Affine, Constants, Plan
from genexport.exporter.wavenet.stack import Layer, Stack, gated
from genexport.reference.wavenet.model import WaveNet

TAPS = 3
TILE = 4
# And infinity. On trained voices these round half as badly as the usual whole numbers and halves.
POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)
LEAST_TILED_WIDTH = 128  # narrower products cost less than the transforms
MOST_TILED_DILATION = 32  # a call is padded to whole tiles of its longest tiled dilation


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
        self.width, self.condition_width, self.products = width, condition_width, TILE + TAPS - 1
        self.constant("from_taps", _powers(TAPS))
        self.constant("from_inputs", _powers(self.products).inverse().T)
        self.constant("to_outputs", _powers(TILE).T)

    def forward(self, layer: Layer, condition: Tensor, window: Tensor, batch: int) -> Tensor:
        rows = batch * layer.dilation  # between two samples of a tile

        def by_place(x: Tensor, width: int) -> Tensor:  # (place in the tile, tiles, rows * width)
            return x.reshape(-1, TILE, rows * width).permute(1, 0, 2)

        window = by_place(window, self.width)
        tiles = torch.cat([window[:, :-1], window[: TAPS - 1, 1:]]).reshape(self.products, -1)
        factors = torch.matmul(self.from_inputs, tiles).reshape(-1, self.width).chunk(self.products)
        condition, pre = by_place(condition, self.condition_width).reshape(-1, self.condition_width), []
        for half in cast(Iterable[Affine], layer.now.halves):
            projection, taps = half.weight[: self.condition_width], half.weight[self.condition_width :]
            outputs = taps.size(1)
            # type_as puts this transform in the graph, to be done on loading, since its result is twice the size.
            weights = torch.matmul(self.from_taps, taps.reshape(TAPS, -1).type_as(window)).reshape(-1, outputs)
            products = torch.cat([*map(torch.matmul, factors, weights.chunk(self.products))])
            projected = torch.matmul(condition, projection).reshape(TILE, -1)
            pre.append(torch.addmm(projected, self.to_outputs, products.reshape(self.products, -1)))
        return gated(pre).reshape(TILE, -1, rows * outputs).permute(1, 0, 2).reshape(-1, outputs)


class Forward(nn.Module):
    """(x, condition, state) -> (logits, next state)."""

    def __init__(self, eager: WaveNet, plan: Plan) -> None:
        super().__init__()
        config, self.stack = eager.config, Stack(eager, plan)
        tiled = plan.fused("fp32") and config.kernel_size == TAPS and config.residual_channels >= LEAST_TILED_WIDTH
        self.tiled_up_to = min(max(config.dilations), MOST_TILED_DILATION) if tiled else 0
        if tiled:
            self.tiled_gate = TiledGate(config.residual_channels, config.cin_channels + config.gin_channels + 1)

    def forward(self, x: Tensor, condition: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        stack, config, samples, batch = self.stack, self.stack.config, x.size(0), x.size(1)
        fresh, extras, histories = stack.unpack(state, [1] * config.layers)
        if self.tiled_up_to:
            x, condition = (F.pad(y, (0, 0, 0, 0, 0, -samples % (TILE * self.tiled_up_to))) for y in (x, condition))
        x, condition, gates = stack.first(x.flatten(0, 1)), stack.intake(condition).flatten(0, 1), []
        for i, layer in enumerate(stack.each_layer()):
            now, (history,) = x.reshape(-1, batch, config.residual_channels), histories[i]
            tiled = layer.dilation <= self.tiled_up_to and layer.now.narrow is None
            # A window of tiles ends with half a tile that is never read.
            window = torch.cat([history, now, history] if tiled else [history, now])
            if tiled:
                gates.append(self.tiled_gate(layer, condition, window, batch))
            else:
                past = [window[layer.span - delay : -delay].flatten(0, 1) for delay in layer.now.delays[:-1]]
                gates.append(gated(layer.now([*past, x], condition)))
            histories[i] = [window[samples : samples + layer.span] if self.tiled_up_to else window[-layer.span :]]
            x = layer(gates[-1], x)
        logits = stack.head(gates).reshape(-1, batch, config.out_channels)
        return logits[:samples] if self.tiled_up_to else logits, stack.pack(fresh, extras, histories)
