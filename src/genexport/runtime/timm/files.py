"""Image files to the classes of a timm model."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from timm.data.transforms_factory import create_transform

from genexport.atomic import write_text
from genexport.errors import InputError, first_line, warn
from genexport.runtime.files.inputs import RunRequest, input_files
from genexport.runtime.files.kinds import Kind
from genexport.runtime.files.outputs import Output, prepare_outputs
from genexport.runtime.recipe.driver import RecipeDriver

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".bmp", ".tif", ".tiff", ".gif", ".pgm", ".ppm", ".pbm")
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
    try:
        with Image.open(path) as file:
            original = ImageOps.exif_transpose(file)
            format = file.format
            if format != "MPO" and getattr(file, "is_animated", False):  # a camera's MPO holds a preview too
                warn(f"{path} holds several pictures; only the first is used.")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as an image: {first_line(error)}") from error
    image = _on_white(_in_8_bits(original, format, path)).convert(MODES[channels])
    if _is_blank(image) and not _is_blank(original):
        raise InputError(
            f"{path} (mode {original.mode}) would be one flat colour at 8 bits on a white ground.\n"
            f"Save it as an ordinary 8-bit image."
        )
    return np.asarray(create_transform(**config["preprocessing"])(image))


def _in_8_bits(image: Image.Image, format: str | None, path: Path) -> Image.Image:
    """Pillow would clip deeper values to 255, instead of scaling them."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image, np.float32)
    # Pillow holds a 16-bit PGM or PNG in 32-bit integers. A TIFF that really has 32 bits does not say what is white.
    sixteen_bits = image.mode.startswith("I;16") or (image.mode == "I" and format in ("PPM", "PNG"))
    white = 65535 if sixteen_bits else 1
    if (image.mode == "I" and not sixteen_bits) or not 0 <= values.min() <= values.max() <= white:
        raise InputError(
            f"{path} holds values from {values.min():g} to {values.max():g}, and does not say which is white.\n"
            f"Save it with 8 or 16 bits, or as floats from 0 to 1."
        )
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))


def _on_white(image: Image.Image) -> Image.Image:
    """Dropping the alpha channel would show the colours hidden under it, which are often all black."""
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def _is_blank(image: Image.Image) -> bool:
    values = np.asarray(image)
    return bool((values == values[0, 0]).all())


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
