"""The checks of a PixelLoss artifact."""

import math
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from genexport.reference.sampling import pick
from genexport.runtime.noise import open_unit
from genexport.runtime.pixelloss.driver import PixelLossDriver
from genexport.validation.checks.comparison import compare, gate, worst
from genexport.validation.checks.draws import check_choices, check_choices_roughly
from genexport.validation.checks.outcome import Outcome
from genexport.validation.checks.scoring import Scorer
from genexport.validation.checks.suite import Probe, Suite, Workload
from genexport.validation.checks.tolerances import EPSILON, ROUNDING_FACTOR, tolerance
from genexport.validation.pixelloss.scorer import MAX_USER_ROWS, PixelLossScorer

# (temperature, cfg, threshold, pixels)
SETTINGS = (
    (1.0, 1.0, 0.0, 300),
    (0.7, 1.0, 1e-2, 1),
    (1.3, 1.0, 0.0, 7),
    (1.02, 2.5, 0.0, 2),
    (0.9, 6.5, 1e-4, 150),
    (1.1, 3.0, 5e-3, 129),
    (1.0, 21.0, 1e-3, 64),
    (2.0, 0.5, 0.05, 33),
)


class PixelLossSuite(Suite):
    unit = "pixels"
    batches = (1, 256, 4096)

    def probes(self) -> dict[str, Probe]:
        probes = {
            "predict": Probe("predict", self._predict),
            "sample": Probe("sample", self._sample),
            "repeat": Probe("sample", self._repeat),
        }
        return probes | ({"own inputs": Probe("sample", self._own_inputs)} if self.samples else {})

    def workload(self, batch: int) -> Workload:
        cond, settings = self._conditions(self.random("workload"), 2 * batch), (1.02, 6.5, 1e-4)
        eager = partial(self.single.sample, [self.tensor(cond, self.single)], *settings)
        return Workload("sample", ([cond], *settings), eager, batch)

    def exercise(self) -> Tensor:
        return self._logits(self.single, *self._passes[-1][:2])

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
    def _passes(self) -> list[tuple[np.ndarray, np.ndarray, Tensor]]:
        random, passes = self.random("predict"), []
        for batch in (1, 2, 7, 601):
            ids = random.integers(256, size=(batch, 3))
            if batch > 256:  # every level of every colour, 0 and 255 among them
                ids[:256] = np.stack([random.permutation(256) for _ in range(3)], axis=1)
            cond = self._conditions(random, batch)
            passes.append((ids, cond, self._logits(self.double, ids, cond)))
        return passes

    def _predict(self, driver: PixelLossDriver) -> Outcome:
        allowed, outcomes = self._logit_tolerance, []
        for ids, cond, expected in self._passes:
            target = self.single.normalise(self.tensor(ids)).cpu().numpy()
            logits, levels = map(self.tensor, driver.predict(target, [cond]))
            loss = self.tensor(np.reshape(driver.forward(target, [cond]), 1))
            source = expected if driver.precision == "fp32" else logits
            expected_loss = -_chosen(source, self.tensor(ids)).mean()[None]
            rounding = ROUNDING_FACTOR * EPSILON * float(expected_loss)
            found = [
                compare("a level", levels, self.tensor(ids), 0.0, ["row", "channel"]),
                compare("the loss", loss, expected_loss, allowed + rounding, ["row"]),
            ]
            if driver.precision == "fp32":
                found.insert(0, compare("a logit", logits, expected, allowed, ["row", "channel", "level"]))
            elif len(ids) > 256:
                ratio = logits.log_softmax(-1) - expected.log_softmax(-1)
                likely = pick(expected.softmax(-1), self.tensor(self.random("gate").random((len(ids), 3, 1))))
                judged = gate(-(expected.softmax(-1) * ratio).sum(-1), ratio.gather(-1, likely))
                found = [judged, *(outcome for outcome in found if not outcome.passed)]
            else:
                found = [outcome for outcome in found if not outcome.passed]
            outcomes += [replace(outcome, inputs={"target": target, "cond": cond}) for outcome in found]
        return worst(outcomes, "logits, levels and loss; batches 1, 2, 7 and 601")

    def _sample(self, driver: PixelLossDriver) -> Outcome:
        random, outcomes = self.random("sample"), []
        for *settings, pixels in SETTINGS:
            pixels = pixels if driver.precision == "fp32" else 400  # the gate is a mean
            outcomes += self._judge(
                driver, self._conditions(random, pixels * (1 + (settings[1] != 1))), random, *settings
            )
        return worst(outcomes, f"{len(SETTINGS)} settings, cfg 0.5 to 21")

    def _own_inputs(self, driver: PixelLossDriver) -> Outcome:
        random, conds = self.random("own"), [sample.inputs[:MAX_USER_ROWS] for sample in self.samples]
        outcomes = [outcome for cond in conds for outcome in self._judge(driver, cond, random, 1.0, 1.0, 0.0)]
        names = ", ".join(sample.name for sample in self.samples)
        return worst(outcomes, f"{sum(map(len, conds)):,} pixels from {names}")

    def _repeat(self, driver: PixelLossDriver) -> Outcome:
        a, b = (self._conditions(self.random(name), 14) for name in "ab")
        first, _, again = (self.tensor(driver.draw([cond], 1.0, 2.0, seed=0).log_probs) for cond in (a, b, a))
        outcome = compare("a log-probability at the second run", again, first, 0.0, ["row", "channel"])
        return replace(worst([outcome], "A, B, A gives the same A"), inputs={"cond": a})

    def _judge(
        self, driver: PixelLossDriver, cond: np.ndarray, random: np.random.Generator, *settings: float
    ) -> list[Outcome]:
        """Give eager the artifact's own earlier colours, and ask what it would draw for each."""
        temperature, cfg, threshold = settings
        noise = open_unit(random.random((len(cond) // (1 + (cfg != 1)), 3)))
        pixels, ids, log_probs = map(self.tensor, driver.draw([cond], temperature, cfg, threshold, noise=noise))
        logits = self.double.guided_logits(ids, self.tensor(cond), *settings)
        uniform, probabilities, axes = self.tensor(noise)[..., None], logits.softmax(-1), ["row", "channel"]
        expected = _chosen(logits, ids)
        # Guidance multiplies the logits' error.
        gain = abs(temperature) * (abs(cfg) + abs(cfg - 1))
        found = [compare("a pixel", pixels, self.double.normalise(ids), 3 * ROUNDING_FACTOR * EPSILON, axes)]
        if driver.precision == "fp32":
            both = ids.repeat(len(cond) // len(ids), 1)
            plain = self._logits(self.double, both, cond)
            error = max(tolerance(self._logits(self.single, both, cond), plain), self._logit_tolerance)
            # The threshold is a boundary too: a level within rounding of it may fall on either side.
            distance = (plain[: len(ids)] * temperature).log_softmax(-1) - math.log(max(threshold, 1e-300))
            doubtful = (distance.abs() < error * temperature).any(-1) & (cfg != 1)
            allowed = gain * error + ROUNDING_FACTOR * EPSILON * (1 + logits.abs().amax(-1))
            forgiven = doubtful & ((log_probs - expected).abs() > allowed) & log_probs.isfinite()
            chosen = check_choices(ids[..., None], probabilities, uniform, gain * error, axes, forgiven[..., None])
            found.append(replace(chosen, excused=max(chosen.excused, int(forgiven.sum()))))
            found.append(compare("a log-probability", log_probs.where(~forgiven, expected), expected, allowed, axes))
        else:
            # So the gate is on the error before guidance. A level that crosses the threshold is an outlier to clip.
            ratio = ((log_probs - expected) / max(gain, 1.0)).clamp(-1.0, 1.0)
            follows = check_choices_roughly(ids[..., None], probabilities, uniform, max(gain, 1.0))
            found = [gate(ratio.square() / 2, -ratio), *(o for o in (*found, follows) if not o.passed)]
        inputs = {"cond": cond, "noise": noise, "settings": np.array(settings)}
        swatches = {"eager": pick(probabilities, uniform)[..., 0].cpu().numpy(), "exported": ids.cpu().numpy()}
        exhibits = {"errors": (log_probs - expected).abs().flatten().cpu().numpy(), "pixels": swatches}
        context = f" (temperature {temperature:g}, cfg {cfg:g}, threshold {threshold:g})"
        return [replace(o, detail=o.detail + context, inputs=inputs, exhibits=exhibits) for o in found]

    @cached_property
    def _logit_tolerance(self) -> float:
        return tolerance(self.exercise(), self._passes[-1][2])

    def _logits(self, model: Any, ids: Any, cond: np.ndarray) -> Tensor:
        logits: Tensor = model.logits(self.tensor(ids), self.tensor(cond, model))
        return logits

    def _conditions(self, random: np.random.Generator, rows: int) -> np.ndarray:
        return random.standard_normal((rows, self.single.config.c_channels), np.float32)


def _chosen(logits: Tensor, ids: Tensor) -> Tensor:
    return torch.log_softmax(logits, -1).gather(-1, ids[..., None])[..., 0]
