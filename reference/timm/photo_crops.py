"""Crops of real photographs. Rounded weights can cost a trained classifier many times more on these than on noise."""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

SMALLEST_CROP = 0.5  # of each side


@cache
def _photographs() -> list[Tensor]:
    """Each (3, height, width), from 0 to 1."""
    photographs = []
    for path in sorted(files(__package__).joinpath("photos").iterdir(), key=str):
        if path.name.endswith(".jpg"):
            with path.open("rb") as file, Image.open(file) as image:
                photographs.append(torch.tensor(np.array(image.convert("RGB"))).permute(2, 0, 1) / 255)
    return photographs


def _random_span(length: int) -> slice:
    size = int(torch.randint(int(SMALLEST_CROP * length), length + 1, ()))
    first = int(torch.randint(length - size + 1, ()))
    return slice(first, first + size)


def random_crops(count: int, preprocessing: Mapping[str, Any]) -> Tensor:
    """(count, channels, height, width), normalised. The choices come from torch's generator."""
    channels, *size = preprocessing["input_size"]
    crops = []
    for index in torch.randint(len(_photographs()), (count,)).tolist():
        photograph = _photographs()[index]
        crop = photograph[:, _random_span(photograph.size(1)), _random_span(photograph.size(2))]
        crops.append(F.interpolate(crop[None], size, mode="bilinear", antialias=True))
    images = torch.cat(crops)[:, torch.arange(channels) % 3]  # any other channels repeat the colours
    mean, std = (torch.tensor(preprocessing[key], dtype=torch.float32)[:, None, None] for key in ("mean", "std"))
    return (images - mean) / std
