"""Image files to the classes of a timm model."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageOps
from timm.data.transforms_factory import create_transform

from genexport.atomic import write_text
from genexport.errors import InputError, first_line
from genexport.files.common import Progress, RunOptions, expand
from genexport.runtime.recipe import RecipeDriver

if TYPE_CHECKING:
    from genexport.validation.suite import Sample

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif")
IMAGES_AT_ONCE = 16


def read_image(path: Path, config: Mapping[str, Any]) -> np.ndarray:
    """(channels, height, width), prepared as the manifest says."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as an image: {first_line(error)}") from error
    if image.mode.startswith("I;16"):  # Pillow would clip these to 255 instead of scaling them
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return np.asarray(create_transform(**config["preprocessing"])(image.convert("RGB")))


def run(
    model: RecipeDriver, inputs: Sequence[Path], output: Path | None, options: RunOptions, progress: Progress
) -> Iterator[str]:
    options.allow_only("top")
    paths, labels, lines = expand(inputs, IMAGE_SUFFIXES), model.config["labels"], []
    if output and output.resolve() in {path.resolve() for path in paths}:
        raise InputError(f"{output} is an input, and would be overwritten.\nChoose another output.")
    advance = progress(len(paths))
    for first in range(0, len(paths), IMAGES_AT_ONCE):
        group = paths[first : first + IMAGES_AT_ONCE]
        for path, logits in zip(
            group, model(np.stack([read_image(path, model.config) for path in group])), strict=True
        ):
            shares = np.exp(logits - np.logaddexp.reduce(logits))
            best = np.argsort(-shares)[: options.top or 5]
            lines.append(
                "\n".join([str(path), *(f"  {shares[i]:6.1%}  {labels[i] if labels else f'class {i}'}" for i in best)])
            )
            yield lines[-1]
        advance(len(group))
    if output:
        write_text(output, "\n".join(lines) + "\n")


def read_samples(
    config: Mapping[str, Any], inputs: Sequence[Path], targets: Sequence[Path], speaker: int | None, layout: str | None
) -> list["Sample"]:
    from genexport.validation.suite import Sample

    RunOptions(speaker=speaker, layout=layout).allow_only()
    if targets:
        raise InputError("A timm model has no setting for --targets to test.")
    return [Sample(path.name, {"image": read_image(path, config)[None]}) for path in inputs]
