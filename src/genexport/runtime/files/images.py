"""Reads an image file as it looks: upright, in 8 bits, and on a white ground."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from genexport.errors import InputError, first_line, warn

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".bmp", ".tif", ".tiff", ".gif", ".pgm", ".ppm", ".pbm")


def open_image(path: Path, mode: str) -> Image.Image:
    """`mode` is Pillow's, such as RGB."""
    try:
        with Image.open(path) as file:
            original = ImageOps.exif_transpose(file)
            format = file.format
            if format != "MPO" and getattr(file, "is_animated", False):  # a camera's MPO holds a preview too
                warn(f"{path} holds several pictures; only the first is used.")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as an image: {first_line(error)}") from error
    image = _on_white(_in_8_bits(original, format, path)).convert(mode)
    if _is_blank(image) and not _is_blank(original):
        raise InputError(
            f"{path} (mode {original.mode}) would be one flat colour at 8 bits on a white ground.\n"
            f"Save it as an ordinary 8-bit image."
        )
    return image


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
