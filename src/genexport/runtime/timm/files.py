"""Image files to the classes of a timm model."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageOps
from timm.data.transforms_factory import create_transform

from genexport.atomic import write_text
from genexport.errors import InputError, first_line, warn
from genexport.runtime.files.inputs import Progress, RunOptions, expand
from genexport.runtime.files.kinds import CLASS_LIST
from genexport.runtime.files.outputs import Output, prepare_outputs
from genexport.runtime.recipe.driver import RecipeDriver

if TYPE_CHECKING:
    from genexport.validation.checks.scoring import Sample

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".bmp", ".tif", ".tiff", ".gif", ".pgm", ".ppm", ".pbm")
IMAGES_AT_ONCE = 16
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
            original, format = ImageOps.exif_transpose(file), file.format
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


def run(
    model: RecipeDriver, inputs: Sequence[Path], output: Path | None, options: RunOptions, progress: Progress
) -> Iterator[str]:
    options.allow_only("top")
    paths, labels, lines = expand(inputs, IMAGE_SUFFIXES), model.config["labels"], []
    if output:
        prepare_outputs([Output(output, CLASS_LIST)], paths)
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
    config: Mapping[str, Any], inputs: Sequence[Path], targets: Sequence[Path], options: RunOptions
) -> list["Sample"]:
    from genexport.validation.checks.scoring import Sample

    options.allow_only()
    if targets:
        raise InputError("A timm model has no setting for --targets to test.")
    return [Sample(path.name, {"image": read_image(path, config)[None]}) for path in inputs]
