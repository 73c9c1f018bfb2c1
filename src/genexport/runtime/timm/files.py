"""Image files to the classes of a timm model."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from timm.data.transforms_factory import create_transform

from genexport.atomic import write_text
from genexport.errors import InputError
from genexport.runtime.files.images import IMAGE_SUFFIXES, open_image
from genexport.runtime.files.inputs import RunRequest, input_files
from genexport.runtime.files.kinds import Kind
from genexport.runtime.files.outputs import Output, prepare_outputs
from genexport.runtime.recipe.driver import RecipeDriver

IMAGES_AT_ONCE = 16
CLASS_LIST = Kind("a list of classes", rb"[^\n]+\n +\d+\.\d%  ")
MODES = {1: "L", 3: "RGB"}  # by the model's channels


def read_image(path: Path, config: Mapping[str, Any]) -> np.ndarray:
    """(channels, height, width), prepared as the manifest says."""
    channels = config["preprocessing"]["input_size"][0]
    if channels not in MODES:
        raise InputError(
            f"This model takes {channels} channels, which an image file does not give. Use genexport.load."
        )
    image = open_image(path, MODES[channels])
    return np.asarray(create_transform(**config["preprocessing"])(image))


def run(model: RecipeDriver, request: RunRequest, top: int = 5) -> Iterator[str]:
    paths = input_files(request.inputs, IMAGE_SUFFIXES)
    if request.output:
        prepare_outputs([Output(request.output, CLASS_LIST)], paths)
    advance = request.progress(len(paths))
    answers = []
    for first in range(0, len(paths), IMAGES_AT_ONCE):
        group = paths[first : first + IMAGES_AT_ONCE]
        images = np.stack([read_image(path, model.config) for path in group])
        for path, logits in zip(group, model(images), strict=True):
            answers.append(_likeliest_classes(path, logits, model.config["labels"], top))
            yield answers[-1]
        advance(len(group))
    if request.output:
        write_text(request.output, "\n".join(answers) + "\n")


def _likeliest_classes(path: Path, logits: np.ndarray, labels: list[str] | None, count: int) -> str:
    probabilities = np.exp(logits - np.logaddexp.reduce(logits))
    lines = [str(path)]
    for index in np.argsort(-probabilities)[:count]:
        name = labels[index] if labels else f"class {index}"
        lines.append(f"  {probabilities[index]:6.1%}  {name}")
    return "\n".join(lines)
