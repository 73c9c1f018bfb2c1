"""Classes to PNG files."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice, repeat
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from genexport.atomic import replacing
from genexport.errors import InputError
from genexport.runtime.files import kinds
from genexport.runtime.files.images import IMAGE_SUFFIXES
from genexport.runtime.files.inputs import RunRequest
from genexport.runtime.files.outputs import Output, prepare_outputs
from genexport.runtime.fractalgen.driver import FractalGenDriver
from genexport.runtime.fractalgen.labels import checked_labels
from genexport.runtime.fractalgen.noise import ImageSeed, image_seeds
from genexport.runtime.fractalgen.sampling import Sampling, work_of
from genexport.runtime.noise import generator

MAX_IMAGES = 1_000_000
MAX_GRID_PIXELS = 2**26
LONGEST_ROW = 10  # images in a grid, unless it has so many that a square is wider
FRESH_SEEDS = 10**9  # few enough digits to type again
NAMES_AT_ONCE = 50_000
# Our mark is the first chunk after the header.
PNG = kinds.Kind(kinds.PNG.name, kinds.PNG.start, our_start=rb".{37}" + re.escape(b"tEXtSoftware\0" + kinds.SOFTWARE))


def run(
    model: FractalGenDriver,
    request: RunRequest,
    class_: Sequence[int] = (),
    count: int = 1,
    seed: int | None = None,
    **settings: Any,
) -> Iterator[str]:
    if request.inputs or not class_:
        advice = f"Give --class N, from 0 to {model.classes - 1}."
        raise InputError(f"This model draws an image from a class, and takes no input file.\n{advice}")
    labels = checked_labels(class_, model.classes)
    sampling = Sampling.of(model.config, **settings)
    total = len(labels) * count
    if total > MAX_IMAGES:
        raise InputError(f"One run draws up to {MAX_IMAGES:,} images, not {total:,}.")
    chosen_seed = int(generator(None).integers(FRESH_SEEDS)) if seed is None else seed

    def seeds() -> Iterator[ImageSeed]:
        return image_seeds(chain.from_iterable(repeat(label, count) for label in labels), chosen_seed)

    def images() -> Iterator[tuple[ImageSeed, np.ndarray]]:
        advance = request.progress(total * work_of(model.levels, sampling))
        for group, draws in model.draw_groups(seeds(), sampling, advance):
            yield from zip(group, draws.images, strict=True)

    output = request.output
    if output is None:
        raise InputError("Say where to write, with -o FOLDER or -o FILE.png.")
    if output.suffix.lower() == ".png" and not output.is_dir():
        # Each class has a row of its own, if there are several with several images each.
        columns = count if 1 < count < total else max(min(total, LONGEST_ROW), math.ceil(math.sqrt(total)))
        _write_grid(output, images(), math.ceil(total / columns), columns, model.image_size)
        yield f"Wrote {output} ({total:,} {'image' if total == 1 else 'images'}, seed {chosen_seed})"
    else:
        _prepare_folder(output, seeds(), request.force)
        for image_seed, image in images():
            path = _path_in(output, image_seed)
            _write_png(path, image)
            yield f"Wrote {path}"


def _path_in(folder: Path, image: ImageSeed) -> Path:
    """The name holds the seed, so that a run with another one adds to the folder."""
    return folder / f"class{image.label}-seed{image.seed}-{image.number:04}.png"


def _prepare_folder(folder: Path, seeds: Iterator[ImageSeed], force: bool) -> None:
    if not folder.is_dir() and (folder.exists() or folder.suffix.lower() in IMAGE_SUFFIXES):
        raise InputError(f"{folder} must be a folder or end in .png.")
    while some := list(islice(seeds, NAMES_AT_ONCE)):
        prepare_outputs([Output(_path_in(folder, each), PNG, derived=True) for each in some], force=force)
    folder.mkdir(parents=True, exist_ok=True)  # now, so that a place that cannot be written costs no drawing


def _write_grid(path: Path, images: Iterator[tuple[ImageSeed, np.ndarray]], rows: int, columns: int, size: int) -> None:
    if rows * columns * size**2 > MAX_GRID_PIXELS:
        raise InputError(
            f"One grid holds up to {MAX_GRID_PIXELS // size**2:,} of these images.\nGive a folder after -o."
        )
    prepare_outputs([Output(path, PNG)])
    grid = np.zeros((rows, size, columns, size, 3), np.uint8)
    with replacing(path) as file:  # first, so that a place that cannot be written costs no drawing
        for number, (_, image) in enumerate(images):
            grid[number // columns, :, number % columns] = image
        _save_png(file, grid.reshape(rows * size, columns * size, 3))


def _write_png(path: Path, levels: np.ndarray) -> None:
    with replacing(path) as file:
        _save_png(file, levels)


def _save_png(file: IO[bytes], levels: np.ndarray) -> None:
    marks = PngInfo()
    marks.add_text("Software", kinds.SOFTWARE.decode())
    Image.fromarray(levels).save(file, "png", pnginfo=marks)
