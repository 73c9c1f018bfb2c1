"""A FractalGen's random numbers. Each belongs to a place in an image, so the order of the work does not matter."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from genexport.errors import InputError
from genexport.runtime.arrays import HOST
from genexport.runtime.fractalgen.levels import MAR, Level
from genexport.runtime.noise import generator, open_unit, require_uniform

Noise = dict[str, np.ndarray]  # uniform numbers, with the image as each array's first axis
PIXELS = "pixels"


def order_key(depth: int) -> str:
    return f"order{depth}"


def guide_key(depth: int) -> str:
    return f"guide{depth}"


def noise_shapes(levels: Sequence[Level]) -> dict[str, tuple[int, ...]]:
    """For one image."""
    size = levels[0].size
    shapes: dict[str, tuple[int, ...]] = {PIXELS: (size, size, 3)}
    for level in levels:
        if level.kind == MAR:
            shapes[order_key(level.depth)] = (size // level.patch_size, size // level.patch_size)
        if level.has_guide:
            shapes[guide_key(level.depth)] = (size // level.size, size // level.size, 3)
    return shapes


class ImageSeed(NamedTuple):
    """All that an image's noise depends on."""

    seed: int
    label: int
    number: int  # how many images of its class came before it


def image_seeds(labels: Iterable[int], seed: int | None) -> Iterator[ImageSeed]:
    random = generator(seed)  # which refuses a bad seed
    seed = int(random.integers(2**63) if seed is None else seed)
    earlier = Counter[int]()
    for label in map(int, labels):
        yield ImageSeed(seed, label, earlier[label])
        earlier[label] += 1


def seeded_noise(levels: Sequence[Level], seeds: Sequence[ImageSeed]) -> Noise:
    generators = [np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key)) for seed, *key in seeds]
    return {
        key: open_unit(np.stack([random.random(shape) for random in generators]))
        for key, shape in noise_shapes(levels).items()
    }


def checked_noise(levels: Sequence[Level], noise: Any, images: int, seed: int | None = None) -> Noise:
    generator(seed, noise)  # which refuses both at once
    shapes = noise_shapes(levels)
    if not isinstance(noise, Mapping) or not all(key in noise for key in shapes):
        raise InputError(f"noise must be a mapping with the keys {', '.join(shapes)}.")
    checked = {}
    for key, shape in shapes.items():
        checked[key] = HOST.floats(noise[key], f"noise[{key!r}]")
        if checked[key].shape != (images, *shape):
            raise InputError(f"noise[{key!r}] has shape {checked[key].shape}; expected {(images, *shape)}.")
        require_uniform(checked[key])
    return checked
