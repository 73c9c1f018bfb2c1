"""Reads a file that torch.save or safetensors wrote, without running anything in it."""

import argparse
import json
import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import safetensors
import torch
from torch import Tensor

from genexport.errors import InputError, first_line

CONFIG_KEY = "genexport_config"
LIGHTNING_MODULES = (
    "lightning.fabric.utilities.data",
    "lightning_fabric.utilities.data",
    "pytorch_lightning.utilities.parsing",
    "lightning.pytorch.utilities.parsing",
)


def _harmless_types() -> list[Any]:
    """Plain data that training scripts save beside their weights."""
    types: list[Any] = [argparse.Namespace, np.ndarray, np.dtype]
    types += {type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"}
    # The others are (what to call, the name that a pickle asks for).
    scalar_builder = np.float32(0).__reduce__()[0]
    array_builder = np.zeros(0).__reduce__()[0]
    for builder in (scalar_builder, array_builder):
        name = getattr(builder, "__name__", "")
        types += [(builder, f"numpy.core.multiarray.{name}"), (builder, f"numpy._core.multiarray.{name}")]
    types += [(OrderedDict, f"{module}.AttributeDict") for module in LIGHTNING_MODULES]
    for module in ("pathlib", "pathlib._local"):
        types += [(PurePosixPath, f"{module}.PosixPath"), (PureWindowsPath, f"{module}.WindowsPath")]
    return types


def read_torch_file(path: Path) -> Any:
    """Tensors are memory-mapped where the format allows it, so only those that are used get read."""
    try:
        if path.suffix == ".safetensors":
            with safetensors.safe_open(path, "pt") as file:
                stored = (file.metadata() or {}).get(CONFIG_KEY)
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return {**tensors, CONFIG_KEY: stored and json.loads(stored)}
        with torch.serialization.safe_globals(_harmless_types()), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # the unpickler fails in as many ways as a file can be damaged
        raise InputError(f"{path} {_diagnosis(path, error)}") from error


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """The tensor or the dict of tensors in a file that torch.save wrote."""
    content = read_torch_file(path)
    named = content.items() if isinstance(content, Mapping) else [("", content)]
    tensors = {str(name): torch.as_tensor(x) for name, x in named if isinstance(x, Tensor | np.ndarray)}
    return {name: (x.float() if x.is_floating_point() else x).detach().numpy() for name, x in tensors.items()}


def _diagnosis(path: Path, error: Exception) -> str:
    with path.open("rb") as file:
        start = file.read(256).lstrip(b"\xef\xbb\xbf \t\r\n")
    if not start:
        return "is empty.\nDownload or save it again."
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the checkpoint.\nFetch the real file with: git lfs pull"
    if start.startswith(b"<"):
        return "is an HTML page, not a checkpoint.\nDownload it again from the direct link."
    # torch has no error types for these two causes, so its own words are all there is to go by.
    wanted = re.search(r"GLOBAL (\S+)", str(error))
    if isinstance(error, pickle.UnpicklingError) and wanted:
        return (
            f"is a pickle that wants to run code ({wanted[1]}), which genexport never does.\n"
            f"If you trust it, load it yourself and save only model.state_dict()."
        )
    if "TorchScript" in str(error):
        return "is a TorchScript archive, not a checkpoint.\nGive the state dict that it was made from."
    cause = "unreadable pickle" if isinstance(error, pickle.UnpicklingError) else first_line(error)[:120]
    return f"is truncated, damaged or not a checkpoint ({cause}).\nDownload or save it again."
