"""Follows finished images through the eager model, to find what it would have drawn each pixel from.

Every step is given the images' own earlier patches. So one pixel that falls the other way does not change the rest,
an AR level needs only one pass and no cache, and each level takes all its parents at once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from genexport.reference.fractalgen.ar import AR
from genexport.reference.fractalgen.mar import MAR
from genexport.reference.fractalgen.model import FractalGen
from genexport.reference.fractalgen.patches import as_vectors, cut, taken
from genexport.reference.pixelloss.model import PixelLoss
from genexport.runtime.fractalgen.levels import conds_read_from
from genexport.runtime.fractalgen.noise import PIXELS, guide_key
from genexport.runtime.fractalgen.sampling import Sampling


class Conditions(NamedTuple):
    """What a level handed down."""

    places: Tensor  # (patches, 3): the image, and the row and column among such patches
    values: Tensor  # (branches, patches, the conditions that the next level reads, width)


class HeadPass(NamedTuple):
    head: PixelLoss
    depth: int  # of the level whose conditions it reads
    places: Tensor  # (pixels, 3), as an index into the head's noise
    ids: Tensor  # (pixels, 3)
    cfg: Tensor  # (pixels,)
    logits: Tensor  # (branches, pixels, 3, 256), before the temperature and the guidance


def head_logits(head: PixelLoss, ids: Tensor, conditions: Tensor) -> Tensor:
    """From the values of `Conditions`, to the logits of a `HeadPass`."""
    branches = len(conditions)
    return head.logits(ids.repeat(branches, 1), conditions[:, :, 0].flatten(0, 1)).reshape(branches, len(ids), 3, -1)


@dataclass
class Trace:
    conditions: list[Conditions] = field(default_factory=list)  # by depth
    heads: dict[str, HeadPass] = field(default_factory=dict)  # by the key of their noise


@dataclass
class Retracing:
    sampling: Sampling
    noise: Mapping[str, Tensor]  # only the orders are read
    drawn: Mapping[str, Tensor]  # the levels of the pixels and of any guiding pixels, by the key of their noise
    wanted: Tensor  # which patches of the top level to follow, by their rank in its order

    def through(self, model: FractalGen, labels: Tensor) -> Trace:
        trace = Trace()
        places = torch.arange(len(labels), device=labels.device)[:, None] * labels.new_tensor([1, 0, 0])
        cfg = torch.full((len(labels),), self.sampling.cfg, dtype=torch.float64, device=labels.device)
        conds = model.conditions(labels, self.sampling.branches)
        part: FractalGen | PixelLoss = model
        while isinstance(part, FractalGen):
            generator = part.generator
            if isinstance(generator, MAR) and generator.level.has_guide:
                key, head = guide_key(part.fractal_level), generator.guiding_pixel_loss
                trace.heads[key] = self._head_pass(head, key, trace, cfg)
                conds = [*conds, head.normalise(trace.heads[key].ids).repeat(self.sampling.branches, 1)]
            places, conds, cfg = self._hand_down(part, places, conds, cfg)
            values = torch.stack(conds, 1).unflatten(0, (self.sampling.branches, -1))
            trace.conditions.append(Conditions(places, values))
            part = part.next_fractal
        trace.heads[PIXELS] = self._head_pass(part, PIXELS, trace, cfg)
        return trace

    def _head_pass(self, head: PixelLoss, key: str, so_far: Trace, cfg: Tensor) -> HeadPass:
        places, conditions = so_far.conditions[-1]
        ids = self.drawn[key][places.unbind(1)].long()
        return HeadPass(head, len(so_far.conditions) - 1, places, ids, cfg, head_logits(head, ids, conditions))

    def _hand_down(
        self, model: FractalGen, places: Tensor, conds: Sequence[Tensor], cfg: Tensor
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """From the places, conditions and guidance of a level's parents, to those of their patches."""
        generator = model.generator
        level = generator.level
        branches = self.sampling.branches
        across = self.drawn[PIXELS].size(1) // level.size  # parents along one side of an image

        def of_parents(images: Tensor) -> Tensor:
            return cut(images, across)[places[:, 0], places[:, 1] * across + places[:, 2]]

        own_noise = {key: of_parents(values) for key, values in self.noise.items() if values.size(1) > across}
        order = generator.order(own_noise)
        pixels = model.head.normalise(of_parents(self.drawn[PIXELS]))
        patches = as_vectors(cut(pixels, level.grid)).repeat(branches, 1, 1)
        read = conds_read_from(level, model.levels)
        if isinstance(generator, AR):
            length = int(self.wanted.nonzero().max()) + 1 if level.depth == 0 else level.patches
            predicted = generator.predict(patches[:, :length], conds)

        # For each step: (parents, count), and (branches * parents, count, conditions, width).
        chosen_parts, cfg_parts, cond_parts = [], [], []
        for step in generator.steps(self.sampling.num_iter_list[level.depth]):
            chosen = order[:, step.ranks]
            if level.depth == 0:
                chosen = chosen[:, self.wanted[step.ranks]]
            if not chosen.numel():
                continue
            if isinstance(generator, MAR):
                predicted = generator.predict(patches, generator.mask_before(step, order).repeat(branches, 1), conds)
            chosen_parts.append(chosen)
            cfg_parts.append(model.cfg_at(step, self.sampling, cfg)[:, None].expand_as(chosen))
            step_conds = torch.stack([taken(cond, chosen) for cond in predicted[:read]], 1)
            cond_parts.append(step_conds.unflatten(0, (len(patches), -1)))

        chosen = torch.cat(chosen_parts, 1)
        image, row, column = places[:, :, None].unbind(1)
        children = [
            image.expand_as(chosen),
            row * level.grid + chosen // level.grid,
            column * level.grid + chosen % level.grid,
        ]
        next_conds = torch.cat(cond_parts, 1).flatten(0, 1).unbind(1)
        return torch.stack(children, -1).flatten(0, 1), list(next_conds), torch.cat(cfg_parts, 1).flatten()
