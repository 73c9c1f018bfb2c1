"""The checks of a FractalGen artifact."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from genexport.reference.fractalgen.model import FractalGen
from genexport.runtime.bundle.signature import Signature
from genexport.runtime.fractalgen.driver import FractalGenDriver
from genexport.runtime.fractalgen.levels import Level
from genexport.runtime.fractalgen.noise import PIXELS, image_seeds, seeded_noise
from genexport.runtime.fractalgen.sampling import Sampling, steps_of, work_of
from genexport.validation.checks.comparison import compare, worst
from genexport.validation.checks.outcome import Outcome
from genexport.validation.checks.scoring import Scorer
from genexport.validation.checks.suite import Probe, Suite, Workload
from genexport.validation.fractalgen.judging import Case, WatchedDrawing, judge, retrace
from genexport.validation.fractalgen.portions import Budget, Portion, affordable, first_patches
from genexport.validation.fractalgen.scorer import FractalGenScorer
from genexport.validation.fractalgen.twin import compare_twin

CASE_BUDGET = Budget(work=2**39, pixels=1024)
BATCH_IMAGES = 15  # guided, they make 16 + 8 + 4 + 2 rows, and a format may have other code for each of those
TIMED_WORK = 2**35  # multiplications for each image of a timed call
TIMED_PIXELS = 256


class FractalGenSuite(Suite):
    unit = "pixels"
    batches = (1, 8)
    single: FractalGen

    def probes(self) -> dict[str, Probe]:
        return {
            "generate": Probe("", self._generate, illustrated=True),
            "settings": Probe("", self._other_settings),
            "batch": Probe("", self._batch),
            "repeat": Probe("", self._repeat),
        }

    def workload(self, batch: int) -> Workload:
        """Whole images of a small model, and the first steps of a large one."""
        top, sampling = self._levels[0], self._defaults
        steps = steps_of(top, sampling, sampling.cfg)
        share = min(TIMED_WORK / work_of(self._levels, sampling), TIMED_PIXELS / top.size**2)
        steps = steps[: max(int(share * len(steps)), 1)]
        pixels = sum(step.ranks.stop - step.ranks.start for step in steps) * top.patch_size**2
        labels = [i % self.single.config.class_num for i in range(batch)]
        eager = partial(self.single.draw, labels, seed=0, steps=len(steps))
        return Workload("draw_first_steps", (labels, len(steps)), eager, batch * pixels)

    def exercise(self) -> Tensor:
        case = self._case("exercise", self._defaults, images=1)
        # Any levels will do for the guiding pixels.
        drawn = {key: (255 * x).astype(np.uint8) for key, x in case.noise.items()}
        return retrace(self.single, case, drawn).heads[PIXELS].logits

    def compare_twin(self, twin: Any) -> Outcome:
        return compare_twin(self.single, twin, self.random("twin"))

    def scorer(self) -> Scorer:
        return FractalGenScorer(self.device, self._levels)

    def graph_inputs(self, signature: Signature) -> dict[str, np.ndarray]:
        """An AR step reads its condition only at position 0, and the patch and the caches only after that."""
        inputs = super().graph_inputs(signature)
        if "position" in inputs:
            inputs["position"][0] = 0
        if "masked" in inputs:
            inputs["masked"][:] = np.arange(inputs["masked"].shape[1]) % 2
            return signature.rows(inputs, 0, 1)  # a row takes seconds in a large model
        return inputs

    @property
    def _levels(self) -> list[Level]:
        return self.single.levels

    @property
    def _defaults(self) -> Sampling:
        return Sampling.of(vars(self.single.config))

    def _case(self, name: str, sampling: Sampling, images: int) -> Case:
        portion = affordable(self._levels, sampling, images, CASE_BUDGET, self.random(f"patches of {name}"))
        return self._case_of(name, sampling, portion)

    def _case_of(self, name: str, sampling: Sampling, portion: Portion) -> Case:
        random = self.random(name)
        labels = random.integers(self.single.config.class_num, size=portion.images)
        noise = seeded_noise(self._levels, list(image_seeds(labels, int(random.integers(2**32)))))
        return Case(
            labels, sampling, noise, portion.wanted, random.integers(256, size=noise[PIXELS].shape, dtype=np.uint8)
        )

    def _generate(self, driver: FractalGenDriver) -> Outcome:
        case = self._case("generate", self._defaults, images=4)
        return worst(judge(driver, self.single, case), f"{self._extent([case])}, with the checkpoint's settings")

    def _other_settings(self, driver: FractalGenDriver) -> Outcome:
        depths = range(len(self._levels))
        one_at_a_time = tuple(level.patches for level in self._levels)
        images_by_sampling = {
            Sampling(one_at_a_time, cfg=1.0): 1,
            Sampling(tuple(3 + depth for depth in depths), 6.5, "linear", 0.9, 5e-3): 3,
            Sampling(tuple(2 - depth % 2 for depth in depths), 2.0, "constant", 1.2, 0.0): 2,
        }
        cases = [self._case(repr(sampling), sampling, images) for sampling, images in images_by_sampling.items()]
        outcomes = [outcome for case in cases for outcome in judge(driver, self.single, case)]
        return worst(outcomes, f"{self._extent(cases)}, with cfg 1 to 6.5 and both schedules")

    def _batch(self, driver: FractalGenDriver) -> Outcome:
        sampling = Sampling((4,) * len(self._levels), cfg=2.0)
        case = self._case_of("batch", sampling, first_patches(self._levels, sampling, BATCH_IMAGES, CASE_BUDGET))
        return worst(judge(driver, self.single, case), self._extent([case]))

    def _repeat(self, driver: FractalGenDriver) -> Outcome:
        sampling = Sampling((2,) * len(self._levels), cfg=2.0)
        portion = first_patches(self._levels, sampling, 1, CASE_BUDGET)
        a, b = (self._case_of(name, sampling, portion) for name in "ab")
        first, _, again = (torch.tensor(WatchedDrawing(driver, case).draws[PIXELS].log_probs) for case in (a, b, a))
        axes = ["image", "row", "column", "channel"]
        outcome = compare("a log-probability at the second run", again, first, 0.0, axes, "the first run")
        return worst([outcome], "A, B, A gives the same A")

    def _extent(self, cases: list[Case]) -> str:
        images = sum(len(case.labels) for case in cases)
        patches = sum(len(case.labels) * int(case.wanted.sum()) for case in cases)
        draws = f"{patches * self._levels[0].patch_values:,} draws"
        of_images = "1 image" if images == 1 else f"{images} images"
        is_whole = all(case.wanted.all() for case in cases)
        return f"{draws} in {of_images}" if is_whole else f"{draws} in {patches} patches of {of_images}"
