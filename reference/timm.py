"""Image classifiers from timm: a built-in recipe."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data.config import resolve_model_data_config
from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset
from torch import nn

from genexport.errors import InputError, first_line
from genexport.reference.loading import Loaded, Loader, Source, Weights, as_float32, open_checkpoint
from genexport.reference.locating import SUFFIXES
from genexport.reference.recipe import Recipe, assembled
from genexport.reference.settings import read_config, require_known


def _require_architecture(name: Any) -> str:
    """Only timm's own list: a name with a source prefix would make timm fetch and read more."""
    require_known([str(name).partition(".")[0]], timm.list_models(), "timm architecture")
    return str(name)


class TimmLoader(Loader):
    def load(self, source: Source) -> Loaded:
        if source.preset or source.head:
            raise InputError("timm takes --set architecture=NAME or --config, but no --preset or --head.")
        require_known(source.settings, ["architecture"], "setting")
        given, origin = source.checkpoint, "the module"
        if not isinstance(given, nn.Module) and not Path(given).exists() and Path(given).suffix not in SUFFIXES:
            given, origin = self._pretrained(str(given)), f"timm's {given}"
        checkpoint = open_checkpoint(Source(given))
        weights = as_float32(checkpoint.tensors, checkpoint.name)
        if isinstance(given, nn.Module):
            model = given
        else:
            file = source.config or {}
            name = source.settings.get("architecture") or (
                file if isinstance(file, Mapping) else read_config(Path(file))
            ).get("architecture")
            if name is None:
                raise InputError(
                    f"{checkpoint.name}: the weights do not say the architecture.\nGive: --set architecture=NAME"
                )
            model, origin = self._untrained(_require_architecture(name), weights), f"timm's {name}"
        if not hasattr(model, "pretrained_cfg"):
            raise InputError(f"{checkpoint.name} was not made by timm.create_model.")
        published: Any = model.pretrained_cfg
        subset = infer_imagenet_subset(model) if model.num_classes == published.get("num_classes") else None
        labels = ImageNetInfo(subset) if subset else None
        config = {
            "architecture": published["architecture"],
            "num_classes": model.num_classes,
            "preprocessing": resolve_model_data_config(model),
            "labels": labels and [labels.index_to_description(i) for i in range(labels.num_classes())],
        }
        config = json.loads(json.dumps(config))
        return Loaded(self.build(config, weights), config, weights, origin)

    def build(self, config: Mapping[str, Any], weights: Weights) -> nn.Module:
        name, size = _require_architecture(config["architecture"]), config["preprocessing"]["input_size"]
        recipe = Recipe(
            build=lambda weights: timm.create_model(name, num_classes=config["num_classes"], exportable=True),
            inputs=lambda module, batch: {"image": torch.randn(batch, *size)},
            outputs=["logits"],
            logits=["logits"],
        )
        return assembled(recipe, weights, {})

    def _pretrained(self, name: str) -> nn.Module:
        _require_architecture(name)
        try:
            return timm.create_model(name, pretrained=True)
        except Exception as error:  # timm and the hub's client each have their own
            raise InputError(f"The pretrained weights of {name} cannot be fetched: {first_line(error)}") from error

    def _untrained(self, name: str, weights: Weights) -> nn.Module:
        """With as many classes as the weights have. It is only asked about itself."""
        try:
            published = timm.models.get_pretrained_cfg(name)
        except RuntimeError as error:
            raise InputError(f"timm does not know {name}: {first_line(error)}") from error
        heads = published and published.classifier
        head = weights.get(f"{heads if isinstance(heads, str) or not heads else heads[0]}.weight")
        with torch.random.fork_rng(devices=[]):
            return timm.create_model(name, num_classes=None if head is None else len(head))
