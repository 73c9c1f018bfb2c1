"""The ways to reach a lower precision, from the fastest to the most careful. An export takes the first that passes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from genexport.exporter.graph import Affine, Graph, Plan
from genexport.exporter.precision import Reduction, lowered, reducible

KEPT_SHARES = (0.125, 0.5)  # of the multiplications that stay in fp32, at the last tries


def reductions(graphs: list[Graph], plan: Plan) -> Iterator[Reduction]:
    reduction = Reduction(plan.precision, column_scales=plan.can.widen_int8_inputs)
    yield reduction
    if plan.precision == "fp32":
        return
    if plan.precision == "int8" and plan.can.widen_int8_inputs:
        reduction = replace(reduction, wide_inputs=True)
        yield reduction
    parts = [part for graph in graphs for part in graph.module.modules()]
    if any(isinstance(part, Affine) and part.resting is not None for part in parts):
        reduction = replace(reduction, centred=True)
        yield reduction
    ranking = most_sensitive(graphs, reduction)
    if ranking:
        for share in KEPT_SHARES:
            count = max(round(share * len(ranking)), 1)
            yield replace(reduction, kept=tuple(ranking[:count]))


def most_sensitive(graphs: list[Graph], reduction: Reduction) -> list[str]:
    """The names of the multiplications, those that the precision disturbs most first, on the graphs' example inputs."""
    errors: dict[str, float] = {}

    def measure(name: str, low: nn.Module, exact: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        expected = exact.forward(inputs[0])
        error = (low(inputs[0]) - expected).square().mean() / expected.square().mean().clamp(max=1.0)
        errors[name] = max(errors.get(name, 0.0), float(error.nan_to_num(torch.inf)))

    random = torch.Generator().manual_seed(0)
    for graph in graphs:
        hooks = [
            part.register_forward_pre_hook(partial(measure, name, lowered(part, reduction)))
            for name, part in reducible(graph, reduction).items()
        ]
        example = graph.example()
        for x in example:
            if graph.inputs is None and x.is_floating_point():  # it is all zeros, which would show no error
                x.uniform_(generator=random)
        graph.module(*example)
        for hook in hooks:
            hook.remove()
    return sorted(errors, key=lambda name: -errors[name])
