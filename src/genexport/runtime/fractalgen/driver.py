"""A loaded FractalGen."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from genexport.registry import MAX_BATCH
from genexport.runtime.arrays import Array
from genexport.runtime.bundle.signature import BATCH, Signature, require_signatures
from genexport.runtime.bundle.value_checks import whole_number
from genexport.runtime.driver import Driver
from genexport.runtime.files.inputs import Advance
from genexport.runtime.fractalgen.drawing import Drawing, Draws
from genexport.runtime.fractalgen.graph_runner import GraphRunner
from genexport.runtime.fractalgen.labels import checked_labels
from genexport.runtime.fractalgen.levels import Level, levels_of
from genexport.runtime.fractalgen.noise import ImageSeed, checked_noise, image_seeds, seeded_noise
from genexport.runtime.fractalgen.sampling import Sampling, steps_of
from genexport.runtime.fractalgen.signatures import EMBED, SAMPLE, level_graph, signatures

MAX_GROUP_PIXELS = 2**20


class FractalGenDriver(Driver):
    main_graph = SAMPLE

    @staticmethod
    def check_manifest(config: Mapping[str, Any], found: Mapping[str, Signature]) -> None:
        max_batch = whole_number(found[EMBED].ranges[BATCH].most // 2, "the largest batch", most=MAX_BATCH)
        require_signatures(found, signatures(config, max_batch))
        Sampling.of(config)

    @cached_property
    def levels(self) -> list[Level]:
        return levels_of(self.config)

    @property
    def image_size(self) -> int:
        return self.levels[0].size

    @property
    def classes(self) -> int:
        return int(self.config["class_num"])

    def is_large(self, graph: str) -> bool:
        """By the graph's own weights, although it may share a file with all the others."""
        return GraphRunner(self).is_large(graph)

    def generate(
        self,
        labels: Any,
        seed: int | None = None,
        noise: Mapping[str, Array] | None = None,
        num_iter_list: Sequence[int] | str | None = None,
        cfg: float | None = None,
        cfg_schedule: str | None = None,
        temperature: float | None = None,
        filter_threshold: float | None = None,
    ) -> Array:
        """An image of each class in `labels`, as uint8 (images, height, width, 3).

        A setting that is left out is the checkpoint's. The temperature multiplies the logits.
        """
        return self.draw(labels, seed, noise, num_iter_list, cfg, cfg_schedule, temperature, filter_threshold).images

    def draw(
        self,
        labels: Any,
        seed: int | None = None,
        noise: Mapping[str, Array] | None = None,
        num_iter_list: Sequence[int] | str | None = None,
        cfg: float | None = None,
        cfg_schedule: str | None = None,
        temperature: float | None = None,
        filter_threshold: float | None = None,
    ) -> Draws:
        """`generate`, with the log-probability of each level that was drawn."""
        sampling = Sampling.of(
            self.config,
            num_iter_list=num_iter_list,
            cfg=cfg,
            cfg_schedule=cfg_schedule,
            temperature=temperature,
            filter_threshold=filter_threshold,
        )
        checked = checked_labels(labels, self.classes)
        if noise is None:
            groups = [draws for _, draws in self.draw_groups(image_seeds(checked, seed), sampling)]
        else:
            given = checked_noise(self.levels, noise, len(checked), seed)
            groups = []
            for first in range(0, len(checked), self._group_size):
                cut = slice(first, first + self._group_size)
                drawing = Drawing(GraphRunner(self), self.levels, sampling, {key: x[cut] for key, x in given.items()})
                groups.append(drawing.draw(checked[cut], self.classes))
        arrays = self.arrays(labels)
        return Draws(*(arrays.returned(np.concatenate(parts)) for parts in zip(*groups, strict=True)))

    def draw_groups(
        self, seeds: Iterable[ImageSeed], sampling: Sampling, advance: Advance = lambda work: None
    ) -> Iterator[tuple[list[ImageSeed], Draws]]:
        """A few images at a time, so that the memory does not grow with their number."""
        waiting = iter(seeds)
        while group := list(islice(waiting, self._group_size)):
            drawing = Drawing(GraphRunner(self), self.levels, sampling, seeded_noise(self.levels, group), advance)
            yield group, drawing.draw(np.array([each.label for each in group], np.int64), self.classes)

    def draw_first_steps(self, labels: Sequence[int], steps: int) -> None:
        """For timing a model whose whole image takes minutes: the top level stops after this many steps."""
        sampling = Sampling.of(self.config)
        noise = seeded_noise(self.levels, list(image_seeds(labels, 0)))
        drawing = Drawing(GraphRunner(self), self.levels, sampling, noise)
        for step in steps_of(self.levels[0], sampling, sampling.cfg)[steps:]:
            drawing.wanted[0][step.ranks] = False
        drawing.draw(np.array(labels, np.int64), self.classes)

    @cached_property
    def _group_size(self) -> int:
        most_rows = self.signatures[level_graph(0)].ranges[BATCH].most
        return min(most_rows // 2, MAX_GROUP_PIXELS // self.image_size**2)
