"""The checks of a PixelLoss artifact."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from genexport.reference.sampling import pick
from genexport.runtime.noise import open_unit
from genexport.runtime.pixelloss.driver import PixelLossDriver
from genexport.validation.checks.check import OWN_INPUTS
from genexport.validation.checks.comparison import class_gate, compare, worst
from genexport.validation.checks.exhibits import Exhibits, Picture
from genexport.validation.checks.outcome import Outcome
from genexport.validation.checks.scoring import Scorer
from genexport.validation.checks.suite import Probe, Suite, Workload
from genexport.validation.checks.tolerances import EPSILON, ROUNDING_FACTOR, tolerance
from genexport.validation.pixelloss.draws import AXES, Drawn, Sampling, exact_draws, gated_draws, log_probs_of
from genexport.validation.pixelloss.scorer import PixelLossScorer

SWATCHES = 64  # how many pixels the HTML report shows


# Each with the number of pixels to draw.
SETTINGS = {
    Sampling(1.0, 1.0, 0.0): 300,
    Sampling(0.7, 1.0, 1e-2): 1,
    Sampling(1.3, 1.0, 0.0): 7,
    Sampling(1.02, 2.5, 0.0): 2,
    Sampling(0.9, 6.5, 1e-4): 150,
    Sampling(1.1, 3.0, 5e-3): 129,
    Sampling(1.0, 21.0, 1e-3): 64,
    Sampling(2.0, 0.5, 0.05): 33,
}
GATED_PIXELS = 400  # for each setting at a lower precision, since the gate is a mean


class Pass(NamedTuple):
    """The inputs of one `predict`, and eager's logits."""

    ids: np.ndarray
    cond: np.ndarray
    logits: Tensor


class PixelLossSuite(Suite):
    unit = "pixels"
    batches = (1, 256, 4096)

    def probes(self) -> dict[str, Probe]:
        probes = {
            "predict": Probe("predict", self._predict),
            "sample": Probe("sample", self._sample, illustrated=True),
            "repeat": Probe("sample", self._repeat),
        }
        if self.samples:
            probes[OWN_INPUTS] = Probe("sample", self._own_inputs, illustrated=True)
        return probes

    def workload(self, batch: int) -> Workload:
        cond = self._conditions(self.random("workload"), 2 * batch)
        settings = Sampling(1.02, 6.5, 1e-4)
        eager = partial(self.single.sample, [self.tensor(cond, self.single)], *settings)
        return Workload("sample", ([cond], *settings), eager, batch)

    def exercise(self) -> Tensor:
        return self._logits(self.single, self._passes[-1].ids, self._passes[-1].cond)

    def compare_twin(self, twin: Any) -> Outcome:
        ids, cond, expected = self._passes[-1]
        logits, levels = twin.predict(self.single.normalise(self.tensor(ids)).cpu(), [torch.tensor(cond)])
        outcomes = [
            compare("a level", self.tensor(levels), self.tensor(ids), 0.0, ["row", "channel"]),
            compare("a logit", self.tensor(logits), expected, self._logit_tolerance, ["row", "channel", "level"]),
        ]
        return worst(outcomes, "levels and logits")

    def scorer(self) -> Scorer:
        return PixelLossScorer(self.device)

    @cached_property
    def _passes(self) -> list[Pass]:
        random = self.random("predict")
        passes = []
        for batch in (1, 2, 7, 601):
            ids = random.integers(256, size=(batch, 3))
            if batch > 256:  # every level of every colour, 0 and 255 among them
                ids[:256] = np.stack([random.permutation(256) for _ in range(3)], axis=1)
            cond = self._conditions(random, batch)
            passes.append(Pass(ids, cond, self._logits(self.double, ids, cond)))
        return passes

    def _predict(self, driver: PixelLossDriver) -> Outcome:
        outcomes = []
        for ids, cond, expected in self._passes:
            target = self.single.normalise(self.tensor(ids)).cpu().numpy()
            logits, levels = map(self.tensor, driver.predict(target, [cond]))
            loss = self.tensor(np.reshape(driver.forward(target, [cond]), 1))
            # At a lower precision the loss must follow from the artifact's own logits, which the gate judges.
            scored_logits = expected if driver.precision == "fp32" else logits
            expected_loss = -log_probs_of(scored_logits, self.tensor(ids)).mean()[None]
            loss_tolerance = self._logit_tolerance + ROUNDING_FACTOR * EPSILON * float(expected_loss)

            found = []
            if driver.precision == "fp32":
                found.append(compare("a logit", logits, expected, self._logit_tolerance, [*AXES, "level"]))
            elif len(ids) > 256:  # a mean needs many rows
                found.append(class_gate(logits, expected, self.tensor(self.random("gate").random((len(ids), 3, 1)))))
            found.append(compare("a level", levels, self.tensor(ids), 0.0, AXES))
            found.append(compare("the loss", loss, expected_loss, loss_tolerance, ["row"]))
            outcomes += [replace(outcome, inputs={"target": target, "cond": cond}) for outcome in found]
        return worst(outcomes, "logits, levels and loss; batches 1, 2, 7 and 601")

    def _sample(self, driver: PixelLossDriver) -> Outcome:
        random = self.random("sample")
        outcomes = []
        for settings, exact_pixels in SETTINGS.items():
            pixels = exact_pixels if driver.precision == "fp32" else GATED_PIXELS
            outcomes += self._judge(driver, self._conditions(random, pixels * _branches(settings)), random, settings)
        return worst(outcomes, f"{len(SETTINGS)} settings, cfg 0.5 to 21")

    def _own_inputs(self, driver: PixelLossDriver) -> Outcome:
        random = self.random("own")
        outcomes = []
        for sample in self.samples:
            outcomes += self._judge(driver, sample.inputs, random, Sampling(1.0, 1.0, 0.0), sample.target)
        pixels = sum(len(sample.inputs) for sample in self.samples)
        return worst(outcomes, f"{pixels:,} pixels from {', '.join(sample.name for sample in self.samples)}")

    def _repeat(self, driver: PixelLossDriver) -> Outcome:
        a, b = (self._conditions(self.random(name), 14) for name in "ab")
        first, _, again = (self.tensor(driver.draw([cond], 1.0, 2.0, seed=0).log_probs) for cond in (a, b, a))
        outcome = compare("a log-probability at the second run", again, first, 0.0, AXES, "the first run")
        return replace(worst([outcome], "A, B, A gives the same A"), inputs={"cond": a})

    def _judge(
        self,
        driver: PixelLossDriver,
        cond: np.ndarray,
        random: np.random.Generator,
        settings: Sampling,
        target: np.ndarray | None = None,
    ) -> list[Outcome]:
        """Give eager the artifact's own earlier colours, and ask what it would draw for each."""
        noise = open_unit(random.random((len(cond) // _branches(settings), 3)))
        pixels, ids, log_probs = map(self.tensor, driver.draw([cond], *settings, noise=noise))
        eager_logits = self.double.guided_logits(ids, self.tensor(cond), *settings)
        drawn = Drawn(ids, log_probs, self.tensor(noise)[..., None], eager_logits)
        if driver.precision == "fp32":
            ids_of_each_branch = ids.repeat(_branches(settings), 1)
            unguided = self._logits(self.double, ids_of_each_branch, cond)
            rounding = tolerance(self._logits(self.single, ids_of_each_branch, cond), unguided)
            outcomes, chart = exact_draws(drawn, settings, unguided[: len(ids)], max(rounding, self._logit_tolerance))
        else:
            outcomes, chart = gated_draws(drawn, settings)
        outcomes.append(compare("a pixel", pixels, self.double.normalise(ids), 3 * ROUNDING_FACTOR * EPSILON, AXES))

        eager_ids = pick(eager_logits.softmax(-1), drawn.uniform)[..., 0]
        levels_by_caption = {"Exported": ids.cpu().numpy(), "Eager": eager_ids.cpu().numpy()}
        if target is not None:
            levels_by_caption["Target"] = target
        pictures = tuple(Picture(caption, levels[None, :SWATCHES]) for caption, levels in levels_by_caption.items())
        exhibits = Exhibits(chart, pictures=pictures)
        inputs = {"cond": cond, "noise": noise, "settings": np.array(settings)}
        context = f", at temperature {settings.temperature:g}, cfg {settings.cfg:g}, threshold {settings.threshold:g}"
        return [replace(o, detail=o.detail + context, inputs=inputs, exhibits=exhibits) for o in outcomes]

    @cached_property
    def _logit_tolerance(self) -> float:
        return tolerance(self.exercise(), self._passes[-1].logits)

    def _logits(self, model: Any, ids: Any, cond: np.ndarray) -> Tensor:
        logits: Tensor = model.logits(self.tensor(ids), self.tensor(cond, model))
        return logits

    def _conditions(self, random: np.random.Generator, rows: int) -> np.ndarray:
        return random.standard_normal((rows, self.single.config.c_channels), np.float32)


def _branches(settings: Sampling) -> int:
    return 1 if settings.cfg == 1 else 2
