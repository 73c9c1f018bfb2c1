"""Noise drawn on the host, so that a seed means the same on every format and device."""

import os
from functools import cache

import numpy as np

from genexport.errors import InputError
from genexport.runtime.arrays import Array

_MARGIN = 2.0**-24  # the gap between 1 and the float32 below it


@cache
def _unseeded(process: int) -> np.random.Generator:
    """Seeding takes as long as a small call, so it is done once; and again in a forked child."""
    return np.random.default_rng()


def generator(seed: int | None, noise: object = None) -> np.random.Generator:
    if seed is not None and noise is not None:
        raise InputError("Give a seed or noise, not both.")
    if seed is not None and (not isinstance(seed, int | np.integer) or seed < 0):
        raise InputError(f"A seed is a whole number from 0 up, not {seed!r}.")
    return _unseeded(os.getpid()) if seed is None else np.random.default_rng(seed)


def open_unit(uniform: np.ndarray) -> np.ndarray:
    """float32 values that are neither 0 nor 1."""
    return np.asarray(uniform * (1 - 2 * _MARGIN) + _MARGIN, np.float32)


def require_noise(noise: Array, shape: tuple[int, int], uniform_columns: int) -> None:
    if tuple(noise.shape) != shape:
        raise InputError(f"noise has shape {tuple(noise.shape)}; expected {shape}.")
    require_uniform(noise[:, :uniform_columns])


def require_uniform(uniform: Array) -> None:
    if ((uniform < 0) | (uniform > 1)).any():
        raise InputError(f"Uniform noise lies between 0 and 1, but this runs from {uniform.min()} to {uniform.max()}.")
