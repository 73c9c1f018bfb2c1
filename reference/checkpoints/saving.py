"""Writes a checkpoint that holds its own config."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from genexport.atomic import replacing
from genexport.runtime.files.torch_files import CONFIG_KEY


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Save one of the reference models, as safetensors if the name ends that way."""
    config: Any = model.config
    state = model.state_dict()
    text = json.dumps(asdict(config))
    with replacing(Path(path)) as file:
        if Path(path).suffix == ".safetensors":
            file.write(safetensors.torch.save(state, {CONFIG_KEY: text}))
        else:
            torch.save({"state_dict": state, CONFIG_KEY: json.loads(text)}, file)
