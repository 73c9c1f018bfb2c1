"""Reads a FractalGen's sizes from the shapes of its weights. Only the head counts are not there."""

import math
from typing import Any

from genexport.errors import InputError
from genexport.reference.checkpoints.weight_sets import Weights
from genexport.runtime.fractalgen.levels import AR, MAR

NEXT = "next_fractal."


def measure(weights: Weights, name: str) -> dict[str, Any]:
    """By the names of the constructor's arguments. Those that no level of this model depends on are left out."""

    def shape(key: str, axes: int) -> tuple[int, ...]:
        if key not in weights or weights[key].dim() != axes or not weights[key].numel():
            raise InputError(f"{name}: the tensor {key}, of {axes} axes, is missing.")
        return tuple(weights[key].shape)

    def blocks_under(prefix: str) -> int:
        start = f"{prefix}blocks."
        return len({key.removeprefix(start).partition(".")[0] for key in weights if key.startswith(start)})

    sizes: list[int] = []
    widths = []
    blocks = []
    kinds = []
    found: dict[str, Any] = {"class_num": shape("class_emb.weight", 2)[0]}
    prefix = ""
    while not sizes or f"{prefix}generator.patch_emb.weight" in weights:
        generator = f"{prefix}generator."
        width, patch_values = shape(f"{generator}patch_emb.weight", 2)
        tokens = shape(f"{generator}pos_embed_learned", 3)[1]
        patch_size = max(math.isqrt(patch_values // 3), 1)
        if not sizes:  # the top level has a square number of patches, after one to five other tokens
            sizes.append(patch_size * math.isqrt(tokens - 1))
        kind = MAR if f"{generator}mask_token" in weights else AR
        if kind == MAR:
            has_guide = f"{generator}pix_proj.weight" in weights
            found.setdefault("num_conds", tokens - has_guide - (sizes[-1] // patch_size) ** 2)
            if prefix:
                found.setdefault("guiding_pixel", has_guide)
        sizes.append(patch_size)
        widths.append(width)
        blocks.append(blocks_under(generator))
        kinds.append(kind)
        prefix += NEXT

    return {
        "img_size_list": tuple(sizes),
        "embed_dim_list": (*widths, shape(f"{prefix}cond_proj.weight", 2)[0]),
        "num_blocks_list": (*blocks, blocks_under(prefix)),
        "generator_type_list": (*kinds, AR),  # the head is autoregressive
        **found,
    }
