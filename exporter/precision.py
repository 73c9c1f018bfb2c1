"""Lower precisions. Only matrix multiplications change: the sampler, norms, sums and final logits stay in fp32."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from genexport.errors import InputError
from genexport.exporter.graph import Affine, Graph, Rows, replaced

MAX_LEVEL = 127
LONG_BLOCK = 128
SHORT_BLOCK = 32
CONVOLUTIONS: dict[int, Callable[..., Tensor]] = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


@dataclass(frozen=True)
class Reduction:
    """One way to bring graphs to a precision."""

    precision: str
    # A rounding error grows with what is rounded. So each multiplication rounds only the difference between its input
    # and that input with the model at rest, and adds the exact result for the resting input. The error then vanishes
    # where the model is surest of itself, which is where it would matter most.
    centred: bool = False
    kept: tuple[str, ...] = ()  # the names of the modules that stay in fp32
    column_scales: bool = False  # int8 weights have one scale for each output, however few the rows
    wide_inputs: bool = False  # int8 weights meet inputs of 16 bits


class HalfMatMul(nn.Module):
    weight: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight.half())

    def forward(self, x: Tensor) -> Tensor:
        return torch.matmul(x.to(torch.float16), self.weight).to(torch.float32)


class Int8MatMul(nn.Module):
    """Weights in 8 bits, with a scale for each output. For few rows, each block of inputs has scales of its own."""

    levels: Tensor
    scales: Tensor

    def __init__(self, weight: Tensor, rows: Rows, reduction: Reduction, short_blocks: bool = False) -> None:
        super().__init__()
        self.inputs, outputs = weight.shape
        self.rows = rows
        self.wide_inputs = reduction.wide_inputs
        in_blocks = rows is Rows.FEW and not reduction.column_scales
        if in_blocks:
            block = SHORT_BLOCK if short_blocks or self.inputs < LONG_BLOCK else LONG_BLOCK
        else:
            block = self.inputs + self.inputs % 2
        blocks = F.pad(weight, (0, 0, 0, -self.inputs % block)).reshape(-1, block, outputs)
        peaks = blocks.abs().amax(1, keepdim=True)
        if not in_blocks and not self.wide_inputs:
            # Without VNNI, x86 adds neighbouring terms in 16 bits, which saturate if their levels sum to over 128.
            peaks = peaks.maximum((blocks[:, ::2] + blocks[:, 1::2]).abs().amax(1, keepdim=True))
        self.register_buffer("scales", peaks.clamp(min=1e-30) / MAX_LEVEL)
        self.register_buffer("levels", (blocks / self.scales).round().to(torch.int8))

    def forward(self, x: Tensor) -> Tensor:
        return torch.matmul(x, (self.levels * self.scales).flatten(0, 1)[: self.inputs])


class ReducedAffine(nn.Module):
    bias: Tensor | None
    centre: Tensor | None

    def __init__(self, exact: Affine, reduction: Reduction) -> None:
        super().__init__()
        centre = exact.resting if reduction.centred else None
        bias = exact.bias if exact.biased else None
        self.register_buffer("centre", centre)
        self.register_buffer("bias", bias if centre is None else exact(centre[None])[0])
        self.matmul: nn.Module
        if reduction.precision == "fp16":
            self.matmul = HalfMatMul(exact.weight)
        elif centre is None:
            self.matmul = Int8MatMul(exact.weight, exact.rows, reduction)
        else:
            self.matmul = Int8MatMul(exact.weight, Rows.FEW, reduction, short_blocks=True)

    def forward(self, x: Tensor, addend: Tensor | None = None, keep: float = 1.0, consume: bool = False) -> Tensor:
        y: Tensor = self.matmul(x if self.centre is None else x - self.centre)
        if self.bias is not None:  # first, so that an engine can fuse it with the multiplication
            y = y + self.bias
        if addend is not None:
            y = y + (addend if keep == 1.0 else addend * keep)
        return y


def _arithmetic_of(layer: nn.Module) -> Callable[..., Tensor]:
    """What the layer computes, as a function of (x, weight, bias)."""
    if not isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return F.linear
    convolve = partial(
        CONVOLUTIONS[len(layer.kernel_size)], stride=layer.stride, dilation=layer.dilation, groups=layer.groups
    )
    if layer.padding_mode == "zeros":
        return partial(convolve, padding=layer.padding)

    amounts: list[int] = []  # before and after each axis, the last axis first
    for axis in reversed(range(len(layer.kernel_size))):
        if isinstance(layer.padding, str):
            total = layer.dilation[axis] * (layer.kernel_size[axis] - 1) if layer.padding == "same" else 0
        else:
            total = 2 * layer.padding[axis]
        amounts += [total // 2, total - total // 2]
    mode = layer.padding_mode
    return lambda x, weight, bias: convolve(F.pad(x, amounts, mode), weight, bias)


class ReducedLayer(nn.Module):
    """A recipe's linear layer or convolution: fp16 arithmetic, or int8 weights with a scale for each short block."""

    stored: Tensor
    scales: Tensor | None
    bias: Tensor | None

    def __init__(self, exact: nn.Module, precision: str) -> None:
        super().__init__()
        weight = cast(Tensor, exact.weight).detach()
        bias = exact.bias
        self.apply_weights = _arithmetic_of(exact)
        self.shape = tuple(weight.shape)
        self.inputs = weight[0].numel()
        stored = weight.half()
        scales = None
        if precision == "int8":
            block = min(SHORT_BLOCK, self.inputs)
            blocks = F.pad(weight.flatten(1), (0, -self.inputs % block)).reshape(len(weight), -1, block)
            scales = blocks.abs().amax(2, keepdim=True).clamp(min=1e-30) / MAX_LEVEL
            stored = (blocks / scales).round().to(torch.int8)
        self.register_buffer("stored", stored)
        self.register_buffer("scales", scales)
        self.register_buffer("bias", bias.detach() if isinstance(bias, Tensor) else None)

    @property
    def weight(self) -> Tensor:
        if self.scales is None:
            return self.stored.float()
        return (self.stored.float() * self.scales).flatten(1)[:, : self.inputs].reshape(self.shape)

    def forward(self, x: Tensor) -> Tensor:
        if self.scales is not None:
            return self.apply_weights(x, self.weight, self.bias)
        return self.apply_weights(x.half(), self.stored, None if self.bias is None else self.bias.half()).float()


def reducible(graph: Graph, reduction: Reduction) -> dict[str, nn.Module]:
    """The modules that the reduction lowers, by name."""
    parts = dict(graph.module.named_modules(prefix=graph.name))
    if graph.lowerable:
        affines = {name: part for name, part in parts.items() if isinstance(part, Affine) and not part.exact}
        names = [name for name, part in affines.items() if not (reduction.centred and part.delicate)]
    else:
        layers = [name for name, part in parts.items() if type(part) in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)]
        if len(layers) < 2:
            raise InputError(
                "A lower precision applies to linear layers and convolutions before the last; there are none."
            )
        names = layers[:-1]  # the last one makes the logits
    return {name: parts[name] for name in names if name not in reduction.kept}


def lowered(part: nn.Module, reduction: Reduction) -> nn.Module:
    return ReducedAffine(part, reduction) if isinstance(part, Affine) else ReducedLayer(part, reduction.precision)


def reduced(graph: Graph, reduction: Reduction) -> Graph:
    if reduction.precision == "fp32":
        return graph
    chosen = {(type(part), id(part.weight)) for part in reducible(graph, reduction).values()}

    def substitute(part: nn.Module) -> nn.Module:
        return lowered(part, reduction) if (type(part), id(getattr(part, "weight", None))) in chosen else part

    return replace(graph, module=replaced(graph.module, substitute))
