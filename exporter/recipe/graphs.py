"""The one graph of a recipe. Its ports are read off the module, by running it at several sizes."""

import math
from dataclasses import replace

from torch import Tensor

from genexport.errors import InputError, first_line
from genexport.exporter.graph import Graph, Plan
from genexport.exporter.recipe.control_flow import Verdict, check_control_flow
from genexport.reference.recipe.definition import RecipeModule
from genexport.runtime.bundle.signature import BATCH, MAX_PORT_VALUES, Port, Range, Signature


def graphs(model: RecipeModule, plan: Plan) -> list[Graph]:
    recipe = model.recipe

    def tensors(**sizes: int) -> dict[str, Tensor]:
        try:
            inputs = model.example(0, **sizes)
            return inputs | dict(zip(recipe.outputs, model(*inputs.values()), strict=True))
        except Exception as error:  # the user's code can fail in any way
            raise InputError(f"The recipe fails at the sizes {model.sizes | sizes}: {first_line(error)}") from error

    base = tensors()
    shapes: dict[str, list[int | str]] = {name: list(x.shape) for name, x in base.items()}
    for axis, (least, most) in recipe.axes.items():
        size = most if (usual := model.sizes[axis]) < most <= 2 * usual else least if usual == most else 2 * usual
        for name, x in tensors(**{axis: size}).items():
            for i, (now, before) in enumerate(zip(x.shape, base[name].shape, strict=True)):
                if now != before:
                    follows = (now, before) == (size, usual) and isinstance(shapes[name][i], int)
                    if not follows and name not in recipe.outputs:
                        raise InputError(f"Axis {i} of the input {name} must be one of the recipe's axes, or fixed.")
                    shapes[name][i] = axis if follows else f"{name}_{i}"
    ports = {name: Port(name, tuple(shapes[name]), str(x.dtype).removeprefix("torch.")) for name, x in base.items()}
    inputs = tuple(port for name, port in ports.items() if name not in recipe.outputs)
    ranges = {
        axis: Range(least, least, max(min(most, plan.max_batch), model.sizes[axis]))
        if axis == BATCH
        else Range(least, (least + most) // 2, most)
        for axis, (least, most) in recipe.axes.items()
    }
    if unused := [axis for axis in ranges if not any(axis in port.shape for port in inputs)]:
        raise InputError(f"No input of the recipe changes with its axis {unused[0]!r}.")
    signature = Signature(inputs, tuple(ports[name] for name in recipe.outputs), ranges, dict(recipe.state))
    for axis, (_, most) in recipe.axes.items():
        for port in ports.values():
            sizes = (
                most if name == axis else size for name, size in zip(port.shape, base[port.name].shape, strict=True)
            )
            if math.prod(sizes) > MAX_PORT_VALUES:
                raise InputError(
                    f"At {axis}={most:,}, {port.name} would hold over {MAX_PORT_VALUES:,} values, "
                    f"too many to validate.\nDeclare the largest size that you need."
                )
    graph = Graph("forward", model, signature, lowerable=False, inputs=tuple(base[port.name] for port in inputs))
    verdict = _control_flow(model, graph, plan, ones={})
    suspects = tuple(f"{line} takes another path at {axis}=1." for axis, line in verdict.special_at_one.items())
    return [replace(graph, signature=replace(signature, max_rows=verdict.max_rows), suspects=suspects)]


def _control_flow(model: RecipeModule, graph: Graph, plan: Plan, ones: dict[str, int]) -> Verdict:
    """With some axes held at 1. A path that only such a size takes may hide more decisions, so it is followed too."""
    signature = replace(graph.signature, ranges=graph.signature.ranges | dict.fromkeys(ones, Range(1, 1, 1)))
    held = replace(graph, signature=signature, inputs=tuple(model.example(0, **ones).values()))
    verdict = check_control_flow(
        held, {**model.recipe.axes, **dict.fromkeys(ones, (1, 1))}, traced=not plan.can.follow_python_numbers
    )
    max_rows = verdict.max_rows
    for axis in verdict.special_at_one:
        max_rows = _control_flow(model, graph, plan, ones | {axis: 1}).max_rows or max_rows
    return verdict._replace(max_rows=max_rows)
