"""Cuts squares into patches, and joins them again."""

import math

import torch
from torch import Tensor


def cut(squares: Tensor, grid: int) -> Tensor:
    """(parents, side, side, ...) -> (parents, grid², side / grid, side / grid, ...), in raster order."""
    tiles: Tensor = squares.unflatten(2, (grid, -1)).unflatten(1, (grid, -1))
    return tiles.transpose(2, 3).flatten(1, 2)


def joined(patches: Tensor) -> Tensor:
    """The inverse of `cut`."""
    grid = math.isqrt(patches.size(1))
    tiles: Tensor = patches.unflatten(1, (grid, grid))
    return tiles.transpose(2, 3).flatten(3, 4).flatten(1, 2)


def as_vectors(patches: Tensor) -> Tensor:
    """(..., side, side, 3) -> (..., 3 * side²), in the order (colour, row, column)."""
    return patches.movedim(-1, -3).flatten(-3)


def taken(x: Tensor, chosen: Tensor) -> Tensor:
    """(rows, patches, ...) and (parents, count) -> (rows * count, ...). The rows hold each branch of the parents."""
    rows = torch.arange(len(x), device=x.device)[:, None]
    return x[rows, chosen.repeat(len(x) // len(chosen), 1)].flatten(0, 1)
