"""Loads a PixelLoss head, alone or from inside a FractalGen checkpoint."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import nn
from typing_extensions import TypedDict

from genexport.errors import InputError
from genexport.reference.checkpoints.architectures import prefixes, recognised_model
from genexport.reference.checkpoints.configured_loader import (
    ConfiguredLoader,
    Given,
    require_agreement,
    require_sizes,
    undecided,
)
from genexport.reference.checkpoints.live_module import on_cpu_in_float32
from genexport.reference.checkpoints.loader import fill
from genexport.reference.checkpoints.reading import Checkpoint
from genexport.reference.checkpoints.settings import Count, Number
from genexport.reference.checkpoints.weight_sets import Choice, Weights, unwrapped
from genexport.registry import MODELS
from genexport.text import listed

MAX_DEPTH = 64
GUIDING = "guiding_pixel_loss."
PUBLISHED_HEADS = 4  # in every published head, guiding ones too
# (c_channels, width, depth). Users keep a name and change the sizes, so these only guide a suggestion.
PUBLISHED = {
    "fractalar_in64": (512, 128, 3),
    "fractalmar_in64": (512, 128, 3),
    "fractalmar_base_in256": (192, 64, 1),
    "fractalmar_large_in256": (256, 64, 1),
    "fractalmar_huge_in256": (320, 64, 1),
}


class PixelLossSettings(TypedDict, total=False):
    num_heads: Count
    c_channels: Count
    width: Count
    depth: Count
    r_weight: Number


class PixelLossLoader(ConfiguredLoader):
    row = MODELS["pixelloss"]
    schema = PixelLossSettings
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {name: {"num_heads": PUBLISHED_HEADS} for name in PUBLISHED}

    def _heads(self, checkpoint: Checkpoint, head: str | None) -> tuple[str, list[str]]:
        """The prefix of the head to take, and those of the others."""
        found = prefixes(checkpoint, self.row)
        if head is None:
            main = [prefix for prefix in found if GUIDING not in prefix] or found
            deepest = max(prefix.count("next_fractal.") for prefix in main)
            chosen = [prefix for prefix in main if prefix.count("next_fractal.") == deepest]
        else:
            named_in_full = [prefix for prefix in found if prefix.rstrip(".") == head.rstrip(".")]
            chosen = named_in_full or [prefix for prefix in found if head in prefix]
        if len(chosen) != 1:
            options = "".join(f"\n  --head {prefix.rstrip('.')}" for prefix in found)
            raise InputError(f"{checkpoint.name}: {len(chosen)} heads fit. Pick one:{options}")
        return chosen[0], [prefix for prefix in found if prefix != chosen[0]]

    def choices(self, checkpoint: Checkpoint, options: Mapping[str, Any]) -> tuple[Choice, ...]:
        head = options.get("head")
        taken, others = self._heads(checkpoint, head)
        choice = Choice(taken.rstrip("."), [other.rstrip(".") for other in others], "head", by_default=head is None)
        return (*checkpoint.choices, choice) if others else checkpoint.choices

    def notes(self, checkpoint: Checkpoint) -> tuple[str, ...]:
        if recognised_model(checkpoint) != "fractalgen":
            return ()
        return (
            "This exports one pixel head. To draw whole images from this checkpoint, give fractalgen as the model.",
        )

    def live_part(self, module: nn.Module, weights: Weights) -> nn.Module:
        def holds_the_weights(part: nn.Module) -> bool:
            state = unwrapped(part.state_dict())
            return state.keys() == weights.keys() and all(on_cpu_in_float32(state[k]).equal(weights[k]) for k in state)

        heads = (part for part in module.modules() if "r_codebook" in dict(part.named_children()))
        return next(filter(holds_the_weights, heads))

    def select(self, checkpoint: Checkpoint, options: Mapping[str, Any]) -> Weights:
        head = options.get("head")
        prefix = self._heads(checkpoint, head)[0]
        strays = [key for key in checkpoint.tensors if not key.startswith(prefix)]
        if strays and head is None and "next_fractal." not in prefix and GUIDING not in prefix:
            raise InputError(f"{checkpoint.name}: unexplained tensors: {listed(strays)}.")
        return {key.removeprefix(prefix): x for key, x in checkpoint.tensors.items() if key.startswith(prefix)}

    def embedded(self, checkpoint: Checkpoint) -> Mapping[str, Any] | None:
        saved = checkpoint.section("hyper_parameters")
        if "num_heads" in saved:
            return saved
        return self.presets.get(str(checkpoint.section("args").get("model")))

    def of_module(self, module: nn.Module) -> Mapping[str, Any]:
        heads = [part for part in module.modules() if hasattr(part, "r_codebook")]
        counts = {part.num_heads for head in heads for part in head.modules() if hasattr(part, "num_heads")}
        return {"num_heads": counts.pop()} if len(counts) == 1 else {}

    def configure(self, weights: Weights, given: Given, name: str) -> dict[str, Any]:
        sizes = _measure(weights, name)
        require_agreement(sizes, given, name)
        if "num_heads" not in given.values:
            matching = [preset for preset, shape in PUBLISHED.items() if shape == tuple(sizes.values())]
            raise undecided(name, given, sizes, {"num_heads": "N"}, matching)
        return sizes | {"num_heads": given.values["num_heads"]}

    def build(self, config: Mapping[str, Any], weights: Weights) -> nn.Module:
        from genexport.reference.pixelloss.model import PixelLoss  # timm takes a while to import

        require_sizes(config, _measure(weights, "the weights"))
        with torch.random.fork_rng(devices=[]):  # leaves the caller's random numbers as they were
            return fill(PixelLoss(**config), weights)


def _measure(weights: Weights, name: str) -> dict[str, int]:
    if "cond_proj.weight" not in weights or weights["cond_proj.weight"].dim() != 2:
        raise InputError(f"{name}: the matrix cond_proj.weight is missing.")
    width, channels = weights["cond_proj.weight"].shape
    depth = len({key.split(".")[1] for key in weights if key.startswith("blocks.")})
    if not 1 <= depth <= MAX_DEPTH:
        raise InputError(f"{name} has {depth} blocks; 1 to {MAX_DEPTH} are supported.")
    return {"c_channels": channels, "width": width, "depth": depth}
