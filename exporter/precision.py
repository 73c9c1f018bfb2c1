"""Lower precisions. Only the products change: the sampler, the norms, the sums and the final logits stay in fp32."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from genexport.exporter.graph import Affine, Graph, replaced


class HalfProduct(nn.Module):
    weight: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight.half())

    def forward(self, x: Tensor) -> Tensor:
        return torch.matmul(x.to(torch.float16), self.weight).to(torch.float32)


class Int8Product(nn.Module):
    """Weights in 8 bits, with a scale for each block of inputs of each output."""

    levels: Tensor
    scales: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.inputs, outputs = weight.shape
        block = 128 if self.inputs >= 128 else 32
        blocks = F.pad(weight, (0, 0, 0, -self.inputs % block)).reshape(-1, block, outputs)
        self.register_buffer("scales", blocks.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127)
        self.register_buffer("levels", (blocks / self.scales).round().to(torch.int8))

    def forward(self, x: Tensor) -> Tensor:
        return torch.matmul(x, (self.levels * self.scales).flatten(0, 1)[: self.inputs])


PRODUCTS = {"fp16": HalfProduct, "int8": Int8Product}


class ReducedAffine(nn.Module):
    bias: Tensor | None

    def __init__(self, exact: Affine, precision: str) -> None:
        super().__init__()
        self.product = PRODUCTS[precision](exact.weight)
        self.register_buffer("bias", exact.bias if exact.biased else None)

    def forward(self, x: Tensor, addend: Tensor | None = None, keep: float = 1.0, consume: bool = False) -> Tensor:
        y: Tensor = self.product(x)
        if addend is not None:
            y = y + (addend if keep == 1.0 else addend * keep)
        return y if self.bias is None else y + self.bias


def _reducible(graph: Graph) -> dict[str, Affine]:
    parts = graph.module.named_modules(graph.name)
    return {name: part for name, part in parts if isinstance(part, Affine) and not part.exact}


def reduced(graph: Graph, precision: str, kept: Collection[str] = ()) -> Graph:
    """The graph at a precision, but for the products named in `kept`."""
    if precision == "fp32":
        return graph
    chosen = {id(part.weight) for name, part in _reducible(graph).items() if name not in kept}

    def substitute(part: nn.Module) -> nn.Module:
        return ReducedAffine(part, precision) if isinstance(part, Affine) and id(part.weight) in chosen else part

    return replace(graph, module=replaced(graph.module, substitute))


def most_sensitive(graphs: list[Graph], precision: str) -> list[str]:
    """The names of the products, those that the precision disturbs most first, on random inputs."""
    errors: dict[str, float] = {}

    def measure(name: str, low: nn.Module, exact: Affine, inputs: tuple[Tensor, ...]) -> None:
        error = (low(inputs[0]) - inputs[0] @ exact.weight).square().mean().nan_to_num(torch.inf)
        errors[name] = max(errors.get(name, 0.0), float(error))

    random = torch.Generator().manual_seed(0)
    for graph in graphs:
        hooks = [
            part.register_forward_pre_hook(partial(measure, name, PRODUCTS[precision](part.weight)))
            for name, part in _reducible(graph).items()
        ]
        if hooks:
            graph.module(*(x.uniform_(generator=random) if x.is_floating_point() else x for x in graph.example()))
        for hook in hooks:
            hook.remove()
    return sorted(errors, key=lambda name: -errors[name])
