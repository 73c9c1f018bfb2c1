"""What a user writes to describe a model, and the module that it makes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from genexport.errors import InputError
from genexport.runtime.recipe.driver import NOISE_KINDS

PORT_DTYPES = (torch.float32, torch.int64, torch.int32, torch.bool)


@dataclass(frozen=True)
class Recipe:
    # (weights, **settings) -> the module. Sizes may be read from the weights, which genexport then loads.
    build: Callable[..., nn.Module]
    # (module, **axis sizes) -> random inputs by name, in the order of `forward`.
    inputs: Callable[..., Mapping[str, Tensor]]
    outputs: Sequence[str] = ("output",)
    # Each dynamic axis, with its least and most size. The one named "batch" holds independent rows.
    axes: Mapping[str, tuple[int, int]] = field(default_factory=lambda: {"batch": (1, 64)})
    # Inputs that are drawn afresh at each step, each "uniform" or "normal".
    noise: Mapping[str, str] = field(default_factory=dict)
    # Inputs that start as zeros, each with the output that feeds it at the next step.
    state: Mapping[str, str] = field(default_factory=dict)
    # Outputs that are logits along their last axis, so that a lower precision is judged by KL divergence.
    logits: Sequence[str] = ()


class RecipeModule(nn.Module):
    """The user's module, taking its inputs in order and always returning a tuple."""

    def __init__(self, module: nn.Module, recipe: Recipe) -> None:
        super().__init__()
        self.module = module
        self.recipe = recipe
        # Distinct, and above 1 where that is allowed, so that each axis can be told from the others.
        self.sizes = {axis: min(max(least, 2 + i), most) for i, (axis, (least, most)) in enumerate(recipe.axes.items())}

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        # PyTorch's fused attention, which only runs in some modes, gives other values at padded positions than the
        # plain arithmetic of training. Every run here takes the plain one, so that all of them can be compared.
        fused = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            result = self.module(*inputs)
        finally:
            torch.backends.mha.set_fastpath_enabled(fused)
        if isinstance(result, Mapping):
            return tuple(result[name] for name in self.recipe.outputs)
        return (result,) if isinstance(result, Tensor) else tuple(result)

    def example(self, seed: int = 0, **sizes: int) -> dict[str, Tensor]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return {name: x.cpu() for name, x in self.recipe.inputs(self.module, **self.sizes | sizes).items()}

    def check(self) -> None:
        recipe = self.recipe
        inputs = self.example()
        with torch.no_grad():
            results = self(*inputs.values())
        if len(results) != len(recipe.outputs):
            raise InputError(f"The module returns {len(results)} outputs, but the recipe names {len(recipe.outputs)}.")
        outputs = dict(zip(recipe.outputs, results, strict=True))
        for names, known in (
            ([*recipe.noise, *recipe.state], inputs),
            ([*recipe.state.values(), *recipe.logits], outputs),
        ):
            if unknown := [name for name in names if name not in known]:
                raise InputError(f"The recipe refers to {unknown[0]!r}, which is not among {', '.join(known)}.")
        for name, x in (*inputs.items(), *outputs.items()):
            if not name.isidentifier() or x.dtype not in PORT_DTYPES or (name in inputs and name in outputs):
                raise InputError(
                    f"{name!r} ({x.dtype}) needs a plain name of its own, and float32, int64, int32 or bool."
                )
        if unknown := [kind for kind in recipe.noise.values() if kind not in NOISE_KINDS]:
            raise InputError(f"Noise is {' or '.join(NOISE_KINDS)}, not {unknown[0]!r}.")
