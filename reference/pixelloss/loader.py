"""Loads a PixelLoss head, alone or from inside a FractalGen checkpoint."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import nn

from genexport.errors import InputError
from genexport.reference.checkpoints.configured_loader import (
    ConfiguredLoader,
    Given,
    prefixes,
    require_agreement,
    require_sizes,
    undecided,
)
from genexport.reference.checkpoints.live_module import on_cpu_in_float32
from genexport.reference.checkpoints.loader import fill
from genexport.reference.checkpoints.reading import Checkpoint
from genexport.reference.checkpoints.settings import Parser, positive, real
from genexport.reference.checkpoints.weight_sets import Choice, Weights, unwrapped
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


class PixelLossLoader(ConfiguredLoader):
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {name: {"num_heads": PUBLISHED_HEADS} for name in PUBLISHED}
    parsers: ClassVar[Mapping[str, Parser]] = {
        **dict.fromkeys(("num_heads", "c_channels", "width", "depth"), positive),
        "r_weight": real,
    }

    def _heads(self, checkpoint: Checkpoint, head: str | None) -> tuple[str, list[str]]:
        """The prefix of the head to take, and those of the others."""
        found = prefixes(checkpoint, "r_codebook.weight", "PixelLoss")
        if head is None:
            main = [prefix for prefix in found if GUIDING not in prefix] or found
            deepest = max(prefix.count("next_fractal.") for prefix in main)
            chosen = [prefix for prefix in main if prefix.count("next_fractal.") == deepest]
        else:
            chosen = [p for p in found if p.rstrip(".") == head.rstrip(".")] or [p for p in found if head in p]
        if len(chosen) != 1:
            options = "".join(f"\n  --head {prefix.rstrip('.')}" for prefix in found)
            raise InputError(f"{checkpoint.name}: {len(chosen)} heads fit. Pick one:{options}")
        return chosen[0], [prefix for prefix in found if prefix != chosen[0]]

    def choices(self, checkpoint: Checkpoint, head: str | None) -> tuple[Choice, ...]:
        taken, others = self._heads(checkpoint, head)
        choice = Choice(taken.rstrip("."), [other.rstrip(".") for other in others], "--head", by_default=head is None)
        return (*checkpoint.choices, choice) if others else checkpoint.choices

    def live_part(self, module: nn.Module, weights: Weights) -> nn.Module:
        def holds_the_weights(part: nn.Module) -> bool:
            state = unwrapped(part.state_dict())
            return state.keys() == weights.keys() and all(on_cpu_in_float32(state[k]).equal(weights[k]) for k in state)

        heads = (part for part in module.modules() if "r_codebook" in dict(part.named_children()))
        return next(filter(holds_the_weights, heads))

    def select(self, checkpoint: Checkpoint, head: str | None) -> Weights:
        prefix = self._heads(checkpoint, head)[0]
        strays = [key for key in checkpoint.tensors if not key.startswith(prefix)]
        if strays and head is None and "next_fractal." not in prefix and GUIDING not in prefix:
            raise InputError(f"{checkpoint.name}: unexplained tensors: {listed(strays)}.")
        return {key.removeprefix(prefix): x for key, x in checkpoint.tensors.items() if key.startswith(prefix)}

    def embedded(self, checkpoint: Checkpoint, head: str | None) -> Mapping[str, Any] | None:
        args = checkpoint.metadata.get("args")
        name = args.get("model") if isinstance(args, Mapping) else getattr(args, "model", None)
        saved = checkpoint.metadata.get("hyper_parameters")
        return saved if isinstance(saved, Mapping) and "num_heads" in saved else self.presets.get(str(name))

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
