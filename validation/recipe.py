"""The checks of a recipe's or a timm model's artifact."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from genexport.reference.recipe import Recipe
from genexport.reference.sampling import pick
from genexport.runtime.arrays import Arrays
from genexport.runtime.recipe import RecipeDriver
from genexport.runtime.signature import BATCH, Signature
from genexport.validation.draws import MAX_EXCUSED_SHARE
from genexport.validation.outcome import Outcome
from genexport.validation.suite import Probe, Suite, Workload, compare, gate, tolerance, worst

ROLLOUT_STEPS = 64
NOISE_SLACK = 1e-5  # a draw is a near-tie if eager makes it with the noise moved this far
# At a lower precision, for outputs that are not logits.
MAX_RELATIVE_ERROR = 0.03
MAX_DIFFERING_SHARE = 0.1

Named = Mapping[str, np.ndarray]


class InFloat64(TorchFunctionMode):
    """Widens the tensors that a module makes for itself, which `module.double()` does not reach."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, _widened, (args, kwargs or {}))
        result = function(*args, **kwargs)
        return _widened(result) if isinstance(result, Tensor) else result


def _widened(x: Tensor) -> Tensor:
    return x.double() if x.dtype == torch.float32 else x


class RecipeSuite(Suite):
    unit = "rows"
    batches = (1, 8, 32)

    @property
    def recipe(self) -> Recipe:
        recipe: Recipe = self.single.recipe
        return recipe

    def probes(self) -> dict[str, Probe]:
        probes = {"forward": Probe("forward", self._forward), "repeat": Probe("forward", self._repeat)}
        probes |= {"rollout": Probe("forward", self._rollout)} if self.recipe.noise or self.recipe.state else {}
        return probes | ({"own inputs": Probe("forward", self._own_inputs)} if self.samples else {})

    def workload(self, batch: int) -> Workload:
        inputs = self._example("workload", **{BATCH: batch})
        eager = partial(self.single, *(self.tensor(x, self.single) for x in inputs.values()))
        return Workload("forward", tuple(inputs.values()), eager, batch if BATCH in self.recipe.axes else 1)

    def exercise(self) -> object:
        return self._eager(self.single, self._example("exercise"))

    def graph_inputs(self, signature: Signature) -> dict[str, np.ndarray]:
        return self._example("live inputs")

    def inert_inputs(self) -> set[str]:
        inputs = self._example("live inputs")
        before = self._eager(self.single, inputs)
        changed = {name: self._eager(self.single, inputs | {name: np.zeros_like(x)}) for name, x in inputs.items()}
        return {name for name, after in changed.items() if all(torch.allclose(after[y], before[y]) for y in before)}

    @cached_property
    def _cases(self) -> list[dict[str, np.ndarray]]:
        """Each axis at its least and at sizes that export never saw."""
        sizes = [{axis: least for axis, (least, _) in self.recipe.axes.items()}, {}]
        sizes += [{axis: 7 if axis == BATCH else most} for axis, (_, most) in self.recipe.axes.items()]
        sizes += [{axis: 17 if axis == BATCH else least + 5 for axis, (least, _) in self.recipe.axes.items()}]
        return [self._example(f"forward {i}", **each) for i, each in enumerate(sizes)]

    def _forward(self, driver: RecipeDriver) -> Outcome:
        steps = [(inputs, driver.run(inputs)) for inputs in self._cases]
        return self._judge(driver, steps, "case", f"{len(steps)} sets of sizes")

    def _own_inputs(self, driver: RecipeDriver) -> Outcome:
        steps = [(sample.inputs, driver.run(sample.inputs)) for sample in self.samples]
        return self._judge(driver, steps, "case", ", ".join(sample.name for sample in self.samples))

    def _rollout(self, driver: RecipeDriver) -> Outcome:
        """Eager is given the artifact's own state at each step, so one near-tie cannot part them for good."""
        example = self._example("rollout", **{BATCH: 5})
        start = {
            name: x * (name not in self.recipe.state) for name, x in example.items() if name not in self.recipe.noise
        }
        steps = list(driver.steps(ROLLOUT_STEPS, start, self.seed, None, 5, Arrays(None, "cpu")))
        return self._judge(driver, steps, "step", f"{ROLLOUT_STEPS} steps")

    def _repeat(self, driver: RecipeDriver) -> Outcome:
        a, b = self._example("a"), self._example("b")
        first, _, again = (driver.run(inputs) for inputs in (a, b, a))
        outcomes = [
            compare(
                f"{name} at the second run",
                self.tensor(again[name]).flatten(),
                self.tensor(y).flatten(),
                0.0,
                ["index"],
            )
            for name, y in first.items()
        ]
        return replace(worst(outcomes, "A, B, A gives the same A"), inputs=a)

    def _judge(self, driver: RecipeDriver, steps: list[Any], axis: str, summary: str) -> Outcome:
        expected = [self._eager(self.double, inputs) for inputs, _ in steps]
        actual = [{name: self.tensor(y) for name, y in outputs.items()} for _, outputs in steps]
        if driver.precision != "fp32":
            return replace(worst(self._gates(actual, expected), summary), inputs=dict(steps[-1][0]))
        singles = [self._eager(self.single, inputs) for inputs, _ in steps]
        # Where eager's two precisions drew differently, their gap is no rounding error.
        agreeing = [
            (single, double)
            for single, double in zip(singles, expected, strict=True)
            if all(torch.equal(single[name], y) for name, y in double.items() if not y.is_floating_point())
        ]
        allowed = {
            name: float(np.max([tolerance(s[name], d[name]) for s, d in agreeing] or 0.0))
            if y.is_floating_point()
            else 0.0
            for name, y in expected[0].items()
        }
        outcomes = []
        for i, (inputs, _) in enumerate(steps):
            outcome = self._parity(actual[i], expected[i], allowed)
            for shift in (-NOISE_SLACK, NOISE_SLACK) if self.recipe.noise and not outcome.passed else ():
                moved = self._eager(
                    self.double, {**inputs, **{name: inputs[name] + shift for name in self.recipe.noise}}
                )
                outcome = (
                    replace(tie, excused=1) if (tie := self._parity(actual[i], moved, allowed)).passed else outcome
                )
            outcomes.append(replace(outcome, where={axis: i} | outcome.where, inputs=dict(inputs)))
        result = worst(outcomes, summary)
        if result.excused > 2 + MAX_EXCUSED_SHARE * len(steps):
            return Outcome(False, f"{result.excused} of {len(steps)} steps differ near a boundary, too many to excuse")
        return result

    def _parity(
        self, actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], allowed: Mapping[str, float]
    ) -> Outcome:
        outcomes = []
        for name, y in expected.items():
            axes = [f"axis {i}" for i in range(max(y.dim(), 1))]
            outcomes.append(compare(name, torch.atleast_1d(actual[name]), torch.atleast_1d(y), allowed[name], axes))
        return worst(outcomes, "")

    def _gates(self, actual: list[dict[str, Tensor]], expected: list[dict[str, Tensor]]) -> list[Outcome]:
        outcomes = []
        for name in self.recipe.outputs:
            width = expected[0][name].size(-1) if name in self.recipe.logits else 1
            ours, eager = (torch.cat([each[name].reshape(-1, width) for each in side]) for side in (actual, expected))
            if name in self.recipe.logits:
                ratio, probabilities = ours.log_softmax(-1) - eager.log_softmax(-1), eager.softmax(-1)
                likely = pick(probabilities, self.tensor(self.random("gate").random((len(eager), 1))))
                outcomes.append(
                    gate(-(probabilities * ratio).where(probabilities > 0, 0.0).sum(-1), ratio.gather(-1, likely))
                )
            elif eager.is_floating_point():
                error = float((ours - eager).norm() / eager.norm().clamp(min=1e-30))
                outcomes.append(
                    Outcome(error <= MAX_RELATIVE_ERROR, f"{name} is off by {error:.1%}", error, MAX_RELATIVE_ERROR)
                )
            else:
                share = float((ours != eager).double().mean())
                outcomes.append(
                    Outcome(share <= MAX_DIFFERING_SHARE, f"{share:.1%} of {name} differ", share, MAX_DIFFERING_SHARE)
                )
        return outcomes

    def _eager(self, model: Any, inputs: Named) -> dict[str, Tensor]:
        ordered = [self.tensor(inputs[name], model) for name in self._cases[0]]
        with InFloat64() if model is self.double else nullcontext():
            outputs = model(*ordered)
        return dict(zip(self.recipe.outputs, outputs, strict=True))

    def _example(self, purpose: str, **wanted: int) -> dict[str, np.ndarray]:
        axes = self.recipe.axes
        sizes = {axis: min(max(size, axes[axis][0]), axes[axis][1]) for axis, size in wanted.items() if axis in axes}
        example = self.single.example(int(self.random(purpose).integers(2**63)), **sizes)
        return {name: x.numpy() for name, x in example.items()}
