"""The names and signatures of FractalGen's graphs. docs/bundle.md says how they fit together.

A row of a level's graph is one branch of one parent.
"""

from collections.abc import Mapping
from typing import Any

from genexport.runtime.bundle.signature import BATCH, Port, Range, Signature
from genexport.runtime.fractalgen.levels import AR, Level, levels_of
from genexport.runtime.fractalgen.noise import guide_key
from genexport.runtime.pixelloss.signatures import signatures as head_signatures

EMBED = "embed"
SAMPLE = "sample"
# --max-batch counts images. These give the most rows of the other graphs from it.
TOKENS_PER_IMAGE = 32
PIXELS_PER_IMAGE = 64
MAX_CACHE_BYTES = 2**30


def level_graph(depth: int) -> str:
    return f"level{depth}"


def finish_graph(depth: int) -> str:
    return f"finish{depth}"


def guide_graph(depth: int) -> str:
    return guide_key(depth)


def cache_names(level: Level) -> list[str]:
    return [f"{part}{block}" for block in range(level.blocks) for part in ("keys", "values")]


def _rows(most: int) -> dict[str, Range]:
    """There is always room for both branches of one parent."""
    return {BATCH: Range(1, 2, max(most, 2))}


def _ar_step(level: Level, max_batch: int) -> Signature:
    cache_shape = (BATCH, level.heads, level.patches, level.head_width)
    inputs = (
        Port("cond", (BATCH, level.cond_width)),
        Port("patch", (BATCH, level.patch_values)),
        Port("position", (BATCH,), "int64"),
        *(Port(name, cache_shape) for name in cache_names(level)),
    )
    outputs = (
        Port("next_cond", (BATCH, level.width)),
        Port("entries", (BATCH, 2 * level.blocks, level.heads, level.head_width)),
    )
    row_bytes = 4 * 2 * level.blocks * level.patches * level.width
    return Signature(inputs, outputs, _rows(min(2 * max_batch, MAX_CACHE_BYTES // row_bytes)))


def _mar_pass(level: Level, max_batch: int) -> Signature:
    inputs = [
        Port("conds", (BATCH, level.conds, level.cond_width)),
        Port("patches", (BATCH, level.patches, level.patch_values)),
        Port("masked", (BATCH, level.patches)),
    ]
    if level.has_guide:
        inputs.append(Port("guide", (BATCH, 3)))
    hidden = Port("hidden", (BATCH, level.patches, 2 * level.width))
    return Signature(tuple(inputs), (hidden,), _rows(TOKENS_PER_IMAGE * max_batch // level.step_tokens))


def signatures(config: Mapping[str, Any], max_batch: int) -> dict[str, Signature]:
    """By graph."""
    levels = levels_of(config)
    most_pixels = PIXELS_PER_IMAGE * max_batch
    label, cond = Port("label", (BATCH,), "int64"), Port("cond", (BATCH, levels[0].cond_width))
    found = {EMBED: Signature((label,), (cond,), _rows(2 * max_batch))}
    for level in levels:
        if level.has_guide:
            found[guide_graph(level.depth)] = head_signatures(level.cond_width, most_pixels)[SAMPLE]
        if level.kind == AR:
            found[level_graph(level.depth)] = _ar_step(level, max_batch)
        else:
            found[level_graph(level.depth)] = _mar_pass(level, max_batch)
            hidden, next_cond = Port("hidden", (BATCH, 2 * level.width)), Port("next_cond", (BATCH, level.width))
            found[finish_graph(level.depth)] = Signature((hidden,), (next_cond,), _rows(most_pixels))
    found[SAMPLE] = head_signatures(levels[-1].width, most_pixels)[SAMPLE]
    return found
