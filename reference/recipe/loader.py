"""Imports a recipe, and builds its module from a checkpoint or from a live module."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
import yaml
from torch import nn

from genexport.errors import GenexportError, InputError, first_line
from genexport.reference.checkpoints.config_files import read_config
from genexport.reference.checkpoints.live_module import non_persistent_buffers, plain_copy
from genexport.reference.checkpoints.loader import Loaded, Loader, Source, Twin, as_float32, fill, open_checkpoint
from genexport.reference.checkpoints.locating import importable, recipe_file
from genexport.reference.checkpoints.weight_sets import Weights
from genexport.reference.recipe.definition import Recipe, RecipeModule

# Starts the name under which a bundle keeps a buffer of a live module that is not in its state dict.
NON_PERSISTENT = "non-persistent:"


def import_recipe(name: str) -> Recipe:
    try:
        recipe = resolve_name(name)
    except Exception as error:  # the user's module can fail in any way
        raise InputError(
            f"The recipe {name} cannot be imported: {type(error).__name__}: {first_line(error)}"
        ) from error
    if not isinstance(recipe, Recipe):
        raise InputError(f"{name} is a {type(recipe).__name__}, not a genexport.Recipe.")
    return recipe


@contextmanager
def _running_users_code(seed: int) -> Iterator[None]:
    """With random numbers of its own, so that the caller's stay as they were."""
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    except GenexportError:
        raise
    except Exception as error:  # the user's code can fail in any way
        raise InputError(f"The recipe failed on these weights: {type(error).__name__}: {first_line(error)}") from error


def _checked(module: nn.Module, recipe: Recipe) -> RecipeModule:
    wrapped = RecipeModule(module, recipe).eval()
    wrapped.check()
    return wrapped


def assembled(recipe: Recipe, weights: Weights, settings: Mapping[str, Any], seed: int = 0) -> RecipeModule:
    state = {name: x for name, x in weights.items() if not name.startswith(NON_PERSISTENT)}
    with _running_users_code(seed):
        module = fill(recipe.build(state, **settings).float(), state)
        for name in weights.keys() - state.keys():
            owner, _, buffer = name.removeprefix(NON_PERSISTENT).rpartition(".")
            module.get_submodule(owner).register_buffer(buffer, weights[name].clone(), persistent=False)
        return _checked(module, recipe)


def from_live_module(
    recipe: Recipe, live: nn.Module, weights: Weights, settings: Mapping[str, Any], config: dict[str, Any], origin: str
) -> Loaded:
    """The user's own module is what gets exported. `validate` will have only the bundle, so that must give it back."""
    # Under another seed than `validate` uses, so that a random buffer is always seen to differ.
    fresh = non_persistent_buffers(assembled(recipe, weights, settings, seed=1).module)
    weights = weights | {
        NON_PERSISTENT + name: x.clone()
        for name, x in non_persistent_buffers(live).items()
        if name not in fresh or not torch.equal(x, fresh[name])
    }
    rebuilt = assembled(recipe, weights, settings)
    with _running_users_code(seed=0):
        # torch.export cannot read a scripted module, so there the two change places.
        given = _checked(live, recipe)
        exported, twin = (rebuilt, given) if isinstance(live, torch.jit.ScriptModule) else (given, rebuilt)
    advice = (
        f"The given {type(live).__name__} cannot be made again from its weights and the config, "
        f"so its bundle could never be validated.\n"
        f"Give the arguments that it was made with: as the recipe's settings, "
        f"or for timm as config={{'model_args': …}}. "
        f"A module that was changed afterwards needs a recipe whose `build` makes the same change."
    )
    return Loaded(exported, config, weights, origin, twin=Twin(twin, advice))


class RecipeLoader(Loader):
    def load(self, source: Source) -> Loaded:
        with importable(source.root):  # the module may import more of its project when it is built or first called
            return self._load(source)

    def _load(self, source: Source) -> Loaded:
        if source.preset:
            raise InputError("A recipe takes --config and --set, but no --preset.")
        recipe = import_recipe(str(self.recipe))
        file = recipe_file(str(self.recipe), source.root)
        checkpoint = open_checkpoint(source)
        given = source.config or {}
        settings = dict(given if isinstance(given, Mapping) else read_config(Path(given)))
        try:
            settings |= {key: yaml.safe_load(x) if isinstance(x, str) else x for key, x in source.settings.items()}
            settings = json.loads(json.dumps(settings))
        except (yaml.YAMLError, TypeError) as error:
            raise InputError(f"A recipe's settings must be plain JSON values: {first_line(error)}") from error
        weights = as_float32(checkpoint.tensors, checkpoint.name)
        config = {
            "recipe": self.recipe,
            "recipe_sha256": file and hashlib.sha256(file.read_bytes()).hexdigest(),
            "settings": settings,
            "noise": dict(recipe.noise),
        }
        origin = f"the recipe {self.recipe}"
        if isinstance(source.checkpoint, nn.Module):
            return from_live_module(recipe, plain_copy(source.checkpoint), weights, settings, config, origin)
        twin = Twin(
            assembled(recipe, weights, settings, seed=1),
            f"The recipe makes another model each time: something random in it is not in {checkpoint.name}.\n"
            f"Make that a persistent buffer and save the checkpoint again, or export the live module.",
        )
        return Loaded(assembled(recipe, weights, settings), config, weights, origin, checkpoint.choices, twin)

    def build(self, config: Mapping[str, Any], weights: Weights) -> nn.Module:
        if self.recipe is None:
            raise InputError(
                f"This bundle was made with the recipe {config['recipe']!r}, and genexport never imports code that a "
                f"bundle names.\nIf you trust it, give it with --recipe, or list the bundle in genexport.toml."
            )
        with importable(Path()):
            return assembled(import_recipe(self.recipe), weights, config["settings"])
