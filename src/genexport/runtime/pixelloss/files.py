"""Files of condition vectors to pixels."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from genexport.atomic import replacing
from genexport.errors import InputError
from genexport.runtime.arrays import Arrays
from genexport.runtime.files.inputs import Progress, RunOptions, destinations, read_array
from genexport.runtime.files.kinds import PIXEL_ARRAY, PNG, write_pixel_array
from genexport.runtime.noise import generator, open_unit
from genexport.runtime.pixelloss.driver import PixelLossDriver, branches
from genexport.runtime.pixelloss.pixels import PIXEL_MEAN, PIXEL_STD

if TYPE_CHECKING:
    from genexport.validation.checks.scoring import Sample

PIXELS_AT_ONCE = 8192


def read_conditions(path: Path, config: Mapping[str, Any]) -> np.ndarray:
    """(..., channels), left on disk where the format allows."""
    cond, channels = read_array(path, ("cond", "conditions"), mapped=True), config["c_channels"]
    if cond.shape[-1:] != (channels,) or not cond.size:
        raise InputError(f"{path} has shape {cond.shape}; expected rows of {channels} channels.")
    return cond


def run(
    model: PixelLossDriver, inputs: Sequence[Path], output: Path | None, options: RunOptions, progress: Progress
) -> Iterator[str]:
    options.allow_only("seed", "temperature", "cfg", "filter_threshold")
    given = zip((options.temperature, options.cfg, options.filter_threshold), (1.0, 1.0, 0.0), strict=True)
    temperature, cfg, threshold = (default if value is None else value for value, default in given)
    plan, counts = destinations(inputs, output, {".npy": PIXEL_ARRAY, ".png": PNG}, options.force), {}

    def halves(cond: np.ndarray) -> np.ndarray:
        split: np.ndarray = branches(cond.reshape(-1, cond.shape[-1]), cfg)
        return split

    for path in plan:
        counts[path] = halves(read_conditions(path, model.config)).shape[1]
    advance = progress(sum(counts.values()))
    for path, target in plan.items():
        cond, random = read_conditions(path, model.config), generator(options.seed)
        ids = np.empty((counts[path], 3), np.uint8)
        for first in range(0, len(ids), PIXELS_AT_ONCE):
            if isinstance(cond, np.memmap):
                cond = read_conditions(path, model.config)  # a new mapping lets go of the pages read so far
            piece = halves(cond)[:, first : first + PIXELS_AT_ONCE]
            rows = Arrays(None, "cpu").floats(piece.reshape(-1, piece.shape[2]), str(path))
            noise = open_unit(random.random((piece.shape[1], 3)))
            ids[first : first + len(noise)] = model.draw([rows], temperature, cfg, threshold, noise=noise).ids
            advance(len(noise))
        if target.suffix.lower() == ".png":
            from PIL import Image

            with replacing(target) as file:
                Image.fromarray(ids.reshape(-1, _image_width(cond.shape, len(ids)), 3)).save(file, "png")
        else:
            write_pixel_array(target, ids)
        yield f"Wrote {target} ({len(ids):,} pixels)"


def _image_width(shape: tuple[int, ...], pixels: int) -> int:
    """That of (height, width, channels) conditions; else a square if the pixels make one; else one row."""
    if len(shape) > 2 and pixels % shape[-2] == 0:
        return shape[-2]
    return math.isqrt(pixels) if math.isqrt(pixels) ** 2 == pixels else pixels


def read_samples(
    config: Mapping[str, Any], inputs: Sequence[Path], targets: Sequence[Path], options: RunOptions
) -> list["Sample"]:
    from genexport.validation.checks.scoring import Sample
    from genexport.validation.pixelloss.scorer import MAX_USER_ROWS

    options.allow_only()
    samples = []
    for i, path in enumerate(inputs):
        cond = read_conditions(path, config).reshape(-1, config["c_channels"])
        levels = _read_levels(targets[i], len(cond))[:MAX_USER_ROWS] if targets else None
        samples.append(Sample(path.name, Arrays(None, "cpu").floats(np.array(cond[:MAX_USER_ROWS]), str(path)), levels))
    return samples


def _read_levels(path: Path, rows: int) -> np.ndarray:
    """Whole numbers are levels, and anything else is a normalised pixel."""
    pixels = Arrays(None, "cpu").floats(read_array(path, ("targets", "target", "pixels")), str(path))
    if pixels.size != rows * 3 or 3 not in (pixels.shape[-1], pixels.shape[1:2][0] if pixels.ndim == 4 else 0):
        raise InputError(f"{path} has shape {pixels.shape}; expected ({rows}, 3), one pixel for each condition.")
    levels = pixels.reshape(rows, 3)
    if (levels != levels.round()).any():
        levels = (levels * PIXEL_STD + PIXEL_MEAN) * 255
    if levels.min() < -0.5 or levels.max() > 255.5 or np.abs(levels - levels.round()).max() > 0.25:
        raise InputError(f"{path} holds neither levels in 0…255 nor such levels normalised as PixelLoss does.")
    return np.asarray(levels.round(), np.int64)
