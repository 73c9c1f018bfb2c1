"""Reads a checkpoint, and takes one set of weights from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from genexport.errors import InputError
from genexport.reference.checkpoints.locating import checkpoint_file
from genexport.reference.checkpoints.weight_sets import Choice, choose
from genexport.runtime.files.torch_files import read_torch_file


@dataclass(frozen=True)
class Checkpoint:
    name: str  # how errors refer to it
    tensors: dict[str, Tensor]
    metadata: Mapping[str, Any]
    path: Path | None = None
    choices: tuple[Choice, ...] = ()

    def section(self, key: str) -> Mapping[str, Any]:
        """Settings that training saved under this key, as a dict or as an argparse.Namespace."""
        found = self.metadata.get(key)
        return found if isinstance(found, Mapping) else getattr(found, "__dict__", {})


def read_checkpoint(path: Path, key: str | None, containers: Sequence[str]) -> Checkpoint:
    path = checkpoint_file(path)
    content = read_torch_file(path)
    if not isinstance(content, Mapping):
        raise InputError(f"{path} holds a {type(content).__name__}, not a state dict.\nSave model.state_dict().")
    tensors, choice = choose(content, key, str(path), containers)
    return Checkpoint(str(path), tensors, content, path, (choice,) if choice else ())
