"""Lower precisions. Only the products change: the sampler, the norms, the sums and the final logits stay in fp32."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from genexport.errors import InputError
from genexport.exporter.graph import Affine, Graph, Rows, replaced

MOST_LEVEL = 127


class HalfProduct(nn.Module):
    weight: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight.half())

    def forward(self, x: Tensor) -> Tensor:
        return torch.matmul(x.to(torch.float16), self.weight).to(torch.float32)


class Int8Product(nn.Module):
    """Weights in 8 bits, with a scale for each output. For few rows, each block of inputs has scales of its own."""

    levels: Tensor
    scales: Tensor

    def __init__(self, weight: Tensor, rows: Rows) -> None:
        super().__init__()
        (self.inputs, outputs), self.rows = weight.shape, rows
        block = (128 if self.inputs >= 128 else 32) if rows is Rows.FEW else self.inputs + self.inputs % 2
        blocks = F.pad(weight, (0, 0, 0, -self.inputs % block)).reshape(-1, block, outputs)
        peaks = blocks.abs().amax(1, keepdim=True)
        if rows is not Rows.FEW:
            # Without VNNI, x86 adds neighbouring products in 16 bits, which saturate if their levels sum to over 128.
            peaks = peaks.maximum((blocks[:, ::2] + blocks[:, 1::2]).abs().amax(1, keepdim=True))
        self.register_buffer("scales", peaks.clamp(min=1e-30) / MOST_LEVEL)
        self.register_buffer("levels", (blocks / self.scales).round().to(torch.int8))

    def forward(self, x: Tensor) -> Tensor:
        return torch.matmul(x, (self.levels * self.scales).flatten(0, 1)[: self.inputs])


class ReducedAffine(nn.Module):
    bias: Tensor | None

    def __init__(self, exact: Affine, precision: str) -> None:
        super().__init__()
        self.product = Int8Product(exact.weight, exact.rows) if precision == "int8" else HalfProduct(exact.weight)
        self.register_buffer("bias", exact.bias if exact.biased else None)

    def forward(self, x: Tensor, addend: Tensor | None = None, keep: float = 1.0, consume: bool = False) -> Tensor:
        y: Tensor = self.product(x)
        y = y if self.bias is None else y + self.bias  # first, so that ONNX Runtime can fuse it
        return y if addend is None else y + (addend if keep == 1.0 else addend * keep)


class ReducedLayer(nn.Module):
    """A recipe's linear layer or convolution: fp16 arithmetic, or int8 weights with a scale for each output."""

    stored: Tensor
    scales: Tensor | None
    bias: Tensor | None

    def __init__(self, exact: nn.Module, precision: str) -> None:
        super().__init__()
        weight, bias = cast(Tensor, exact.weight).detach(), exact.bias
        self.apply_weights: Callable[..., Tensor] = getattr(exact, "_conv_forward", F.linear)
        scales = weight.abs().amax(list(range(1, weight.dim())), keepdim=True).clamp(min=1e-30) / MOST_LEVEL
        self.register_buffer("scales", scales if precision == "int8" else None)
        self.register_buffer(
            "stored", (weight / scales).round().to(torch.int8) if precision == "int8" else weight.half()
        )
        self.register_buffer("bias", bias.detach() if isinstance(bias, Tensor) else None)

    @property
    def weight(self) -> Tensor:
        return self.stored.float() if self.scales is None else self.stored.float() * self.scales

    def forward(self, x: Tensor) -> Tensor:
        if self.scales is not None:
            return self.apply_weights(x, self.weight, self.bias)
        return self.apply_weights(x.half(), self.stored, None if self.bias is None else self.bias.half()).float()


def _reducible(graph: Graph) -> dict[str, nn.Module]:
    parts = dict(graph.module.named_modules(prefix=graph.name))
    if graph.plain:
        return {name: part for name, part in parts.items() if isinstance(part, Affine) and not part.exact}
    layers = [name for name, part in parts.items() if type(part) in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)]
    if len(layers) < 2:
        raise InputError("A lower precision applies to linear layers and convolutions before the last; there are none.")
    return {name: parts[name] for name in layers[:-1]}  # the last one makes the logits


def _lowered(part: nn.Module, precision: str) -> nn.Module:
    return ReducedAffine(part, precision) if isinstance(part, Affine) else ReducedLayer(part, precision)


def reduced(graph: Graph, precision: str, kept: Collection[str] = ()) -> Graph:
    """The graph at a precision, but for the products named in `kept`."""
    if precision == "fp32":
        return graph
    chosen = {(type(part), id(part.weight)) for name, part in _reducible(graph).items() if name not in kept}

    def substitute(part: nn.Module) -> nn.Module:
        return _lowered(part, precision) if (type(part), id(getattr(part, "weight", None))) in chosen else part

    return replace(graph, module=replaced(graph.module, substitute))


def most_sensitive(graphs: list[Graph], precision: str) -> list[str]:
    """The names of the products, those that the precision disturbs most first, on the graphs' example inputs."""
    errors: dict[str, float] = {}

    def measure(name: str, low: nn.Module, exact: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        expected = exact.forward(inputs[0])
        error = (low(inputs[0]) - expected).square().mean() / expected.square().mean().clamp(max=1.0)
        errors[name] = max(errors.get(name, 0.0), float(error.nan_to_num(torch.inf)))

    random = torch.Generator().manual_seed(0)
    for graph in graphs:
        parts = _reducible(graph).items()
        hooks = [
            part.register_forward_pre_hook(partial(measure, name, _lowered(part, precision))) for name, part in parts
        ]
        fill = graph.inputs is None
        graph.module(*(x.uniform_(generator=random) if fill and x.is_floating_point() else x for x in graph.example()))
        for hook in hooks:
            hook.remove()
    return sorted(errors, key=lambda name: -errors[name])
