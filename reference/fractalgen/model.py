"""The eager FractalGen: the oracle for every export. It draws images, and has no training code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from genexport.errors import InputError
from genexport.options import require_known
from genexport.reference.fractalgen.ar import AR
from genexport.reference.fractalgen.generator import EMBEDDING_STD, Step
from genexport.reference.fractalgen.mar import MAR
from genexport.reference.fractalgen.patches import as_vectors, cut, joined, taken
from genexport.reference.pixelloss.model import PixelLoss
from genexport.runtime.fractalgen.drawing import Draws
from genexport.runtime.fractalgen.labels import checked_labels
from genexport.runtime.fractalgen.levels import MAX_CONDS, levels_of
from genexport.runtime.fractalgen.noise import PIXELS, checked_noise, guide_key, image_seeds, noise_shapes, seeded_noise
from genexport.runtime.fractalgen.sampling import LINEAR, SAMPLING_KEYS, Sampling, usual_iterations

GENERATORS: dict[str, type[AR] | type[MAR]] = {"ar": AR, "mar": MAR}


@dataclass(frozen=True)
class FractalGenConfig:
    """The constructor's arguments that shape the model, and then the settings that it samples with by default."""

    img_size_list: tuple[int, ...]
    embed_dim_list: tuple[int, ...]
    num_blocks_list: tuple[int, ...]
    num_heads_list: tuple[int, ...]
    generator_type_list: tuple[str, ...]
    class_num: int
    guiding_pixel: bool
    num_conds: int

    num_iter_list: tuple[int, ...]
    cfg: float = Sampling.cfg
    cfg_schedule: str = Sampling.cfg_schedule
    temperature: float = Sampling.temperature
    filter_threshold: float = Sampling.filter_threshold


class FractalGen(nn.Module):
    """One level, and in `next_fractal` all that lies under it. Its arguments and its state dict are upstream's.

    The dropout rates and `grad_checkpointing` matter only in training, so they are accepted and not used.
    """

    def __init__(
        self,
        img_size_list: Sequence[int],
        embed_dim_list: Sequence[int],
        num_blocks_list: Sequence[int],
        num_heads_list: Sequence[int],
        generator_type_list: Sequence[str],
        label_drop_prob: float = 0.1,
        class_num: int = 1000,
        attn_dropout: float = 0.1,
        proj_dropout: float = 0.1,
        guiding_pixel: bool = False,
        num_conds: int = 1,
        r_weight: float = 1.0,
        grad_checkpointing: bool = False,
        fractal_level: int = 0,
    ) -> None:
        super().__init__()
        shape: dict[str, Any] = {
            "img_size_list": tuple(img_size_list),
            "embed_dim_list": tuple(embed_dim_list),
            "num_blocks_list": tuple(num_blocks_list),
            "num_heads_list": tuple(num_heads_list),
            "generator_type_list": tuple(generator_type_list),
            "class_num": class_num,
            "guiding_pixel": guiding_pixel,
            "num_conds": num_conds,
        }
        try:
            self.levels = levels_of(shape)
        except ValueError as error:
            raise InputError(f"{error}.") from error
        self.config = FractalGenConfig(**shape, num_iter_list=usual_iterations(len(self.levels)))
        self.fractal_level = fractal_level
        level = self.levels[fractal_level]

        if fractal_level == 0:
            self.class_emb = nn.Embedding(class_num, level.width)
            self.fake_latent = nn.Parameter(torch.randn(1, level.width) * EMBEDDING_STD)
            nn.init.normal_(self.class_emb.weight, std=EMBEDDING_STD)
        self.generator = GENERATORS[level.kind](level)
        self.next_fractal: FractalGen | PixelLoss
        if level.patch_size > 1:
            self.next_fractal = FractalGen(**shape, r_weight=r_weight, fractal_level=fractal_level + 1)
        else:
            self.next_fractal = PixelLoss(
                level.width, embed_dim_list[-1], num_blocks_list[-1], num_heads_list[-1], r_weight
            )

    @property
    def head(self) -> PixelLoss:
        return self.next_fractal if isinstance(self.next_fractal, PixelLoss) else self.next_fractal.head

    def class_table(self) -> Tensor:
        """The embedding of each class, and last that of the unconditional branch."""
        return torch.cat([self.class_emb.weight, self.fake_latent])

    def conditions(self, labels: Tensor, branches: int) -> list[Tensor]:
        """What the top level starts from."""
        unconditional = torch.full_like(labels, self.config.class_num)
        return [self.class_table()[torch.cat([labels, unconditional][:branches])]] * MAX_CONDS

    def generate(self, labels: Any, seed: int | None = None, noise: Any = None, **settings: Any) -> Tensor:
        """As a loaded bundle's: uint8 (images, height, width, 3)."""
        images: Tensor = self.draw(labels, seed, noise, **settings).images
        return images

    @torch.no_grad()
    def draw(
        self, labels: Any, seed: int | None = None, noise: Any = None, *, steps: int | None = None, **settings: Any
    ) -> Draws:
        """As a loaded bundle's. With `steps`, the top level stops after that many, and the rest stays black."""
        require_known(settings, SAMPLING_KEYS, "setting")
        sampling = Sampling.of(vars(self.config), **settings)
        labels = checked_labels(labels, self.config.class_num)
        if noise is None:
            noise = seeded_noise(self.levels, list(image_seeds(labels, seed)))
        else:
            noise = checked_noise(self.levels, noise, len(labels), seed)
        cond_list = self.conditions(torch.tensor(labels, device=self.fake_latent.device), sampling.branches)
        return self._draw(cond_list, self._on_device(noise), sampling, sampling.cfg, steps)

    @torch.no_grad()
    def sample(
        self,
        cond_list: Sequence[Tensor],
        num_iter_list: Sequence[int],
        cfg: float,
        cfg_schedule: str,
        temperature: float,
        filter_threshold: float,
        fractal_level: int = 0,
        noise: Any = None,
    ) -> Tensor:
        """As upstream's: from class embeddings to normalised images, (images, 3, height, width)."""
        if fractal_level != 0 or self.fractal_level != 0:
            raise InputError("sample draws whole images, so it starts at fractal_level 0.")
        settings = Sampling(tuple(num_iter_list), cfg, cfg_schedule, temperature, filter_threshold)
        sampling = Sampling.of(vars(self.config), **vars(settings))
        images, odd = divmod(len(cond_list[0]), sampling.branches)
        if odd:
            raise InputError(f"With cfg != 1 the batch must be even, not {len(cond_list[0])}.")
        if noise is None:
            noise = {key: torch.rand(images, *shape) for key, shape in noise_shapes(self.levels).items()}
        draws = self._draw(
            cond_list, self._on_device(checked_noise(self.levels, noise, images)), sampling, sampling.cfg
        )
        return self.head.normalise(draws.images).permute(0, 3, 1, 2)

    def cfg_at(self, step: Step, sampling: Sampling, cfg: Any) -> Any:
        """The guidance that a step hands down, from the one that this level was given."""
        follows_schedule = self.fractal_level == 0 and sampling.cfg_schedule == LINEAR
        return 1 + (cfg - 1) * step.progress if follows_schedule else cfg

    def _on_device(self, noise: Mapping[str, Any]) -> dict[str, Tensor]:
        return {key: torch.tensor(values.copy(), device=self.fake_latent.device) for key, values in noise.items()}

    def _draw(
        self,
        cond_list: Sequence[Tensor],
        noise: Mapping[str, Tensor],
        sampling: Sampling,
        cfg: float,
        steps: int | None = None,
    ) -> Draws:
        """Draws this level's parents. `noise` holds each parent's own square of every array."""
        generator = self.generator
        level = generator.level
        if isinstance(generator, MAR) and level.has_guide:
            head = generator.guiding_pixel_loss
            guide = _draw_pixels(head, cond_list, noise[guide_key(level.depth)], sampling, cfg).images[:, 0, 0]
            cond_list = [*cond_list, head.normalise(guide).repeat(sampling.branches, 1)]

        # An array with one value for the whole parent has served its purpose.
        noise_by_patch = {key: cut(values, level.grid) for key, values in noise.items() if values.size(1) > 1}
        log_probs = torch.zeros_like(noise_by_patch[PIXELS])  # (parents, patches, side, side, 3)
        images = torch.zeros_like(log_probs, dtype=torch.uint8)
        each_parent = torch.arange(len(images), device=images.device)[:, None]

        def draw_patches(conds: list[Tensor], chosen: Tensor, step: Step) -> Tensor:
            own_noise = {key: taken(values, chosen) for key, values in noise_by_patch.items()}
            step_cfg = self.cfg_at(step, sampling, cfg)
            if isinstance(self.next_fractal, PixelLoss):
                drawn = _draw_pixels(self.next_fractal, conds, own_noise[PIXELS], sampling, step_cfg)
            else:
                drawn = self.next_fractal._draw(conds, own_noise, sampling, step_cfg)
            images[each_parent, chosen] = drawn.images.unflatten(0, chosen.shape)
            log_probs[each_parent, chosen] = drawn.log_probs.unflatten(0, chosen.shape)
            return as_vectors(self.head.normalise(drawn.images)).reshape(*chosen.shape, -1)

        schedule = generator.steps(sampling.num_iter_list[level.depth])[:steps]
        generator.sample(cond_list, generator.order(noise), schedule, draw_patches)
        return Draws(joined(images), joined(log_probs))


def _draw_pixels(head: PixelLoss, cond_list: Sequence[Tensor], noise: Tensor, sampling: Sampling, cfg: float) -> Draws:
    """`noise` is (pixels, 1, 1, 3), and so are the results."""
    cond = cond_list[0][: len(noise)] if cfg == 1 else cond_list[0]  # a schedule can round a cfg near 1 to exactly 1
    ids, logits = head.draw([cond], sampling.temperature, cfg, sampling.filter_threshold, noise.flatten(1))
    log_probs = logits.log_softmax(-1).gather(2, ids[..., None])
    return Draws(ids.to(torch.uint8).reshape(noise.shape), log_probs.float().reshape(noise.shape))
