"""Where patches lie in a group of images."""

from functools import cache
from typing import NamedTuple

import numpy as np


class Places(NamedTuple):
    """Squares of one size. Rows and columns count such squares, so for pixels this is an index into the images."""

    image: np.ndarray
    row: np.ndarray
    column: np.ndarray

    @classmethod
    def of_images(cls, count: int) -> "Places":
        return cls(np.arange(count), np.zeros(count, np.int64), np.zeros(count, np.int64))

    def part(self, cut: slice) -> "Places":
        return Places(self.image[cut], self.row[cut], self.column[cut])

    def children(self, grid: int, chosen: np.ndarray) -> "Places":
        """`chosen` is (places, count), and numbers the patches of each place in raster order."""
        rows, columns = np.divmod(chosen, grid)
        return Places(
            self.image.repeat(chosen.shape[1]),
            (self.row[:, None] * grid + rows).ravel(),
            (self.column[:, None] * grid + columns).ravel(),
        )

    def squares(self, values: np.ndarray, side: int) -> np.ndarray:
        """(images, height, width, ...) -> (places, side, side, ...), where a place is `side` values wide."""
        images, height, _, *rest = values.shape
        tiles = values.reshape(images, height // side, side, height // side, side, *rest)
        return tiles[self.image, self.row, :, self.column]


@cache
def neighbours(grid: int) -> np.ndarray:
    """(patches, 5): each patch itself, then those above, to the right, below and to the left; or -1 past the edge."""
    padded = np.pad(np.arange(grid * grid).reshape(grid, grid), 1, constant_values=-1)
    around = [padded[1:-1, 1:-1], padded[:-2, 1:-1], padded[1:-1, 2:], padded[2:, 1:-1], padded[1:-1, :-2]]
    return np.stack(around, -1).reshape(grid * grid, len(around))
