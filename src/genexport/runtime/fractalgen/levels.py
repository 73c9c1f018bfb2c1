"""The sizes of a FractalGen's levels, which follow from its config.

A level is a transformer over the patches of one square, which is called their parent. For each patch it makes
conditions, from which the next level draws that patch. The last level's patches are pixels, which the head draws.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from genexport.runtime.bundle.value_checks import of_type, one_of, require, whole_number

AR = "ar"
MAR = "mar"
MAX_LEVELS = 10
MAX_IMAGE_SIZE = 2**MAX_LEVELS
MAX_GRID = 64  # patches along one side of a parent
MAX_BLOCKS = 256
MAX_CONDS = 5  # from a patch itself, and from its neighbours above, to the right, below and to the left
SIZE_KEYS = ("img_size_list", "embed_dim_list", "num_blocks_list", "num_heads_list")


@dataclass(frozen=True)
class Level:
    depth: int  # 0 for the level whose parent is the whole image
    kind: str
    size: int  # of a parent's side, in pixels
    patch_size: int
    cond_width: int
    width: int
    blocks: int
    heads: int
    conds: int  # how many conditions it reads
    has_guide: bool  # it first draws a guiding pixel, which stands for the parent's mean colour

    @property
    def grid(self) -> int:
        return self.size // self.patch_size

    @property
    def patches(self) -> int:
        return self.grid**2

    @property
    def patch_values(self) -> int:
        return 3 * self.patch_size**2

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @property
    def step_tokens(self) -> int:
        """How many tokens of a parent go through the transformer in one step."""
        return 1 if self.kind == AR else self.has_guide + self.conds + self.patches

    @property
    def step_work(self) -> int:
        """The multiplications of one step, roughly, for one parent and one branch."""
        attention = 2 * self.blocks * self.patches * self.width
        return self.step_tokens * (transformer_weights(self.width, self.blocks) + attention)

    def step_count(self, iterations: int) -> int:
        return self.patches if self.kind == AR else min(self.patches, iterations)


def transformer_weights(width: int, blocks: int) -> int:
    """Roughly: a block has four square matrices for attention, and as much as eight more in its MLP."""
    return 12 * blocks * width**2


def conds_read_from(level: Level, levels: Sequence[Level]) -> int:
    """How many of the level's conditions for a patch are read: by the next level, or by the head."""
    return levels[level.depth + 1].conds if level.patch_size > 1 else 1


def levels_of(config: Mapping[str, Any]) -> list[Level]:
    """Without the head. Raises ValueError unless the config describes a model that can draw."""
    _check_sizes(config)
    sizes, widths, blocks, heads = (config[key] for key in SIZE_KEYS)
    levels: list[Level] = []
    for depth in range(len(sizes) - 1):
        kind = one_of(config["generator_type_list"][depth], "a generator type", (AR, MAR))
        level = Level(
            depth=depth,
            kind=kind,
            size=sizes[depth],
            patch_size=sizes[depth + 1],
            cond_width=widths[max(depth - 1, 0)],
            width=widths[depth],
            blocks=blocks[depth],
            heads=heads[depth],
            conds=config["num_conds"] if kind == MAR else 1,
            has_guide=config["guiding_pixel"] and kind == MAR and depth > 0,
        )
        if kind == AR:
            # The rotary embedding gives half of a head's pairs of channels to the row, and half to the column.
            fits = level.head_width % 4 == 0
            require(fits, "num_heads_list", heads, "such that AR heads have a multiple of 4 channels")
        if levels and levels[-1].kind == AR:
            require(level.conds == 1, "num_conds", level.conds, "1 where a MAR level lies under an AR level")
        levels.append(level)
    return levels


def _check_sizes(config: Mapping[str, Any]) -> None:
    sizes = config["img_size_list"]
    require(len(sizes) >= 2 and sizes[-1] == 1, "img_size_list", sizes, "two or more sizes, of which the last is 1")
    for key, most in zip(SIZE_KEYS, (MAX_IMAGE_SIZE, 2**16, MAX_BLOCKS, 2**16), strict=True):
        require(
            len(config[key]) == len(sizes), key, config[key], f"{len(sizes)} numbers: one for each level and the head"
        )
        for number in config[key]:
            whole_number(number, f"a number in {key}", most=most)
    kinds = config["generator_type_list"]
    require(len(kinds) >= len(sizes) - 1, "generator_type_list", kinds, "a kind for each level")
    for size, patch_size in pairwise(sizes):
        fits = size % patch_size == 0 and 2 <= size // patch_size <= MAX_GRID
        require(fits, "img_size_list", sizes, f"sizes of which each is 2 to {MAX_GRID} whole times the next")
    widths, heads = config["embed_dim_list"], config["num_heads_list"]
    divides = all(width % count == 0 for width, count in zip(widths, heads, strict=True))
    require(divides, "num_heads_list", heads, f"divisors of the widths {list(widths)}")
    whole_number(config["class_num"], "class_num")
    whole_number(config["num_conds"], "num_conds", most=MAX_CONDS)
    of_type(config["guiding_pixel"], "guiding_pixel", bool)
