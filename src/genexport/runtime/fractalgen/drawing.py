"""Draws one group of images, by calling each level's graph within the steps of the level above.

Conditions are always (branches, places, conditions of a place, width).
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from genexport.errors import InputError
from genexport.runtime.arrays import Array
from genexport.runtime.files.inputs import Advance
from genexport.runtime.fractalgen.graph_runner import GraphRunner
from genexport.runtime.fractalgen.levels import AR, Level, conds_read_from
from genexport.runtime.fractalgen.noise import PIXELS, Noise, guide_key, order_key
from genexport.runtime.fractalgen.places import Places, neighbours
from genexport.runtime.fractalgen.sampling import Sampling, steps_of
from genexport.runtime.fractalgen.signatures import EMBED, SAMPLE, cache_names, finish_graph, guide_graph, level_graph
from genexport.runtime.pixelloss.pixels import PIXEL_MEAN, PIXEL_STD

MEAN = np.array(PIXEL_MEAN, np.float32)
STD = np.array(PIXEL_STD, np.float32)


class Draws(NamedTuple):
    """Each is (images, height, width, 3)."""

    images: Array  # levels from 0 to 255
    log_probs: Array  # of each level, after the temperature and the guidance


class Drawing:
    def __init__(
        self,
        runner: GraphRunner,
        levels: Sequence[Level],
        sampling: Sampling,
        noise: Noise,
        advance: Advance = lambda work: None,
    ) -> None:
        self.runner = runner
        self.levels = levels
        self.sampling = sampling
        self.noise = noise
        self.advance = advance
        # By the key of their noise: the pixels, and each level's guiding pixels.
        keys = [PIXELS, *(guide_key(level.depth) for level in levels if level.has_guide)]
        self.draws = {key: Draws(np.zeros(noise[key].shape, np.uint8), np.zeros_like(noise[key])) for key in keys}
        # For each level, which patches are drawn, by their rank in the order. The others keep the pixels they have.
        # Only checks and timings, which draw a part of a large image, leave any out.
        self.wanted = [np.ones(level.patches, bool) for level in levels]

    def draw(self, labels: np.ndarray, classes: int) -> Draws:
        unconditional = np.full_like(labels, classes)
        rows = np.concatenate([labels, unconditional][: self.sampling.branches])
        cond = self.runner.run(EMBED, {"label": rows})["cond"].reshape(self.sampling.branches, len(labels), 1, -1)
        self.fill(0, Places.of_images(len(labels)), cond.repeat(self.levels[0].conds, 2), self.sampling.cfg)
        return self.draws[PIXELS]

    def fill(self, depth: int, places: Places, conds: np.ndarray, cfg: float) -> None:
        """Draws every pixel of these places, which are parents of the level at `depth`."""
        if depth == len(self.levels):
            self._draw_pixels(SAMPLE, PIXELS, places, conds, cfg)
            return
        level = self.levels[depth]
        draw_level = self._draw_in_raster_order if level.kind == AR else self._draw_by_unmasking
        at_once = self.runner.most_rows(level_graph(depth)) // len(conds)
        for first in range(0, len(places.image), at_once):
            cut = slice(first, first + at_once)
            draw_level(level, places.part(cut), conds[:, cut], cfg)

    def _draw_in_raster_order(self, level: Level, places: Places, conds: np.ndarray, cfg: float) -> None:
        branches, parents = conds.shape[:2]
        rows = branches * parents
        graph = level_graph(level.depth)
        wanted = self.wanted[level.depth]
        steps = steps_of(level, self.sampling, cfg)[: np.flatnonzero(wanted)[-1] + 1]
        # A step returns only its own keys and values, since returning the whole cache would copy it.
        cache = np.zeros((2 * level.blocks, rows, level.heads, level.patches, level.head_width), np.float32)
        inputs = dict(zip(cache_names(level), cache, strict=True))
        inputs["cond"] = conds[:, :, 0].reshape(rows, -1)
        inputs["patch"] = np.zeros((rows, level.patch_values), np.float32)

        with self.runner.many_calls(graph, rows, parents) if level.patch_size == 1 else nullcontext():
            for position, step in enumerate(steps):
                inputs["position"] = np.full(rows, position, np.int64)
                outputs = self.runner.run(graph, inputs)
                self.advance(rows * level.step_work)
                cache[:, :, :, position] = outputs["entries"].swapaxes(0, 1)
                children = places.children(level.grid, np.full((parents, 1), position))
                if wanted[position]:
                    self.fill(
                        level.depth + 1, children, outputs["next_cond"].reshape(branches, parents, 1, -1), step.cfg
                    )
                inputs["patch"] = np.concatenate([self._patches(level, children)] * branches)

    def _draw_by_unmasking(self, level: Level, places: Places, conds: np.ndarray, cfg: float) -> None:
        branches, parents = conds.shape[:2]
        rows = branches * parents
        order_noise = places.squares(self.noise[order_key(level.depth)], level.grid)
        order = order_noise.reshape(parents, -1).argsort(1, kind="stable")
        patches = np.zeros((branches, parents, level.patches, level.patch_values), np.float32)
        masked = np.ones((branches, parents, level.patches), np.float32)
        inputs = {
            "conds": conds.reshape(rows, level.conds, -1),
            "patches": patches.reshape(rows, level.patches, -1),
            "masked": masked.reshape(rows, -1),
        }
        if level.has_guide:
            guide = self._draw_pixels(guide_graph(level.depth), guide_key(level.depth), places, conds, cfg)
            inputs["guide"] = np.concatenate([guide] * branches)

        each_parent = np.arange(parents)[:, None]
        for step in steps_of(level, self.sampling, cfg):
            unmasked = order[:, step.ranks]  # (parents, count)
            chosen = unmasked[:, self.wanted[level.depth][step.ranks]]
            if chosen.size:
                hidden = self.runner.run(level_graph(level.depth), inputs)["hidden"]
                self.advance(rows * level.step_work)
                next_conds = self._conds_around(level, hidden.reshape(branches, parents * level.patches, -1), chosen)
                self.fill(level.depth + 1, places.children(level.grid, chosen), next_conds, step.cfg)
            drawn = self._patches(level, places.children(level.grid, unmasked))
            patches[:, each_parent, unmasked] = drawn.reshape(*unmasked.shape, -1)
            masked[:, each_parent, unmasked] = 0

    def _conds_around(self, level: Level, hidden: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """Finishes the last block, but only for the patches whose outputs the next level reads."""
        branches = len(hidden)
        count = conds_read_from(level, self.levels)
        around = neighbours(level.grid)[chosen, :count]  # (parents, chosen, count)
        inside = around >= 0
        tokens = around + level.patches * np.arange(len(chosen))[:, None, None]
        needed, index_in_needed = np.unique(tokens[inside], return_inverse=True)
        rows = hidden[:, needed].reshape(branches * len(needed), -1)
        finished = self.runner.run(finish_graph(level.depth), {"hidden": rows})["next_cond"]
        conds = np.zeros((branches, *around.shape, level.width), np.float32)
        conds[:, inside] = finished.reshape(branches, len(needed), -1)[:, index_in_needed]
        return conds.reshape(branches, -1, count, level.width)

    def _draw_pixels(self, graph: str, key: str, places: Places, conds: np.ndarray, cfg: float) -> np.ndarray:
        """One for each place, which is kept under `key`. Returns them normalised, (places, 3)."""
        settings = np.array([self.sampling.temperature, cfg, self.sampling.filter_threshold], np.float32)
        per_pixel = settings[:, None].repeat(len(places.image), 1)
        inputs = {
            "cond": np.ascontiguousarray(conds[:, :, 0]),
            "noise": self.noise[key][places],
            "temperature": per_pixel[0],
            "cfg": per_pixel[1],
            "filter_threshold": per_pixel[2],
        }
        outputs = self.runner.run(graph, inputs)
        if np.isnan(outputs["log_probs"]).any():
            raise InputError("Sampling gave NaN: cfg or the temperature is too large for this model and precision.")
        self.draws[key].images[places] = outputs["ids"]
        self.draws[key].log_probs[places] = outputs["log_probs"]
        return outputs["pixels"]

    def _patches(self, level: Level, children: Places) -> np.ndarray:
        """(children, values), normalised, in the order (colour, row, column)."""
        levels = children.squares(self.draws[PIXELS].images, level.patch_size)
        normalised = (levels.astype(np.float32) / 255 - MEAN) / STD
        return normalised.transpose(0, 3, 1, 2).reshape(len(levels), -1)
