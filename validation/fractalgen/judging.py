"""Has an artifact draw one case, and judges every level's conditions and every draw by the eager model."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from genexport.reference.fractalgen.model import FractalGen
from genexport.reference.pixelloss.model import guide
from genexport.reference.sampling import pick
from genexport.runtime.fractalgen.drawing import Drawing
from genexport.runtime.fractalgen.driver import FractalGenDriver
from genexport.runtime.fractalgen.graph_runner import GraphRunner
from genexport.runtime.fractalgen.noise import PIXELS, Noise
from genexport.runtime.fractalgen.places import Places
from genexport.runtime.fractalgen.sampling import Sampling
from genexport.runtime.fractalgen.signatures import SAMPLE, level_graph
from genexport.validation.checks.comparison import compare
from genexport.validation.checks.exhibits import Exhibits, Picture
from genexport.validation.checks.outcome import Outcome
from genexport.validation.checks.tolerances import tolerance
from genexport.validation.fractalgen.float64 import InFloat64
from genexport.validation.fractalgen.retracing import Conditions, HeadPass, Retracing, Trace
from genexport.validation.pixelloss import draws as head_draws

PLACE_AXES = ("image", "row", "column")
FEWEST_GATED = 64  # pixels of a guiding head, since the gate is a mean


@dataclass(frozen=True)
class Case:
    labels: np.ndarray
    sampling: Sampling
    noise: Noise
    wanted: np.ndarray  # as a Portion's
    background: np.ndarray  # the images, of which the wanted patches are drawn anew


class WatchedDrawing(Drawing):
    """It keeps the conditions that each level hands down."""

    def __init__(self, driver: FractalGenDriver, case: Case) -> None:
        super().__init__(GraphRunner(driver), driver.levels, case.sampling, case.noise)
        self.handed_down: list[list[tuple[Places, np.ndarray]]] = [[] for _ in driver.levels]
        self.wanted[0] = case.wanted
        self.draws[PIXELS].images[:] = case.background
        self.draw(case.labels, driver.classes)

    def fill(self, depth: int, places: Places, conds: np.ndarray, cfg: float) -> None:
        if depth:
            self.handed_down[depth - 1].append((places, conds))
        super().fill(depth, places, conds, cfg)

    def conditions(self, depth: int, device: torch.device) -> Conditions:
        places, conds = zip(*self.handed_down[depth], strict=True)
        joined = [np.concatenate(places, 1).T, np.concatenate(conds, 1)]
        return Conditions(*(torch.tensor(x, device=device) for x in joined))


def retrace(eager: FractalGen, case: Case, drawn: dict[str, np.ndarray]) -> Trace:
    def tensor(x: np.ndarray) -> Tensor:
        return torch.tensor(x, device=eager.fake_latent.device)

    noise = {key: tensor(x) for key, x in case.noise.items()}
    levels = {key: tensor(x) for key, x in drawn.items()}
    return Retracing(case.sampling, noise, levels, tensor(case.wanted)).through(eager, tensor(case.labels))


def judge(driver: FractalGenDriver, eager: FractalGen, case: Case) -> list[Outcome]:
    """From the top level down, so that the first failure is where the fault lies."""
    drawing = WatchedDrawing(driver, case)
    drawn = {key: draws.images for key, draws in drawing.draws.items()}
    with InFloat64():
        double = retrace(eager, case, drawn)
    single = retrace(eager, case, drawn) if driver.precision == "fp32" else None

    outcomes = []
    if single:
        for depth, expected in enumerate(double.conditions):
            allowed = tolerance(single.conditions[depth].values, expected.values)
            actual = drawing.conditions(depth, expected.values.device)
            outcomes.append(_compare_conditions(actual, expected, allowed, depth))
    for key, head in double.heads.items():
        if single or key == PIXELS or len(head.ids) >= FEWEST_GATED:
            logit_error = tolerance(single.heads[key].logits, head.logits) if single else None
            found, exhibits = _judge_head(drawing, key, head, logit_error)
            outcomes += found

    sampling = case.sampling
    context = (
        f", at cfg {sampling.cfg:g} ({sampling.cfg_schedule}), temperature {sampling.temperature:g}, "
        f"iterations {','.join(map(str, sampling.num_iter_list))}"
    )
    inputs = {"labels": case.labels, "wanted": case.wanted, "background": case.background, **case.noise}
    # The exhibits are those of the last head, which drew the images.
    return [replace(each, detail=each.detail + context, inputs=inputs, exhibits=exhibits) for each in outcomes]


def _in_raster_order(conditions: Conditions) -> Conditions:
    order = torch.tensor(np.lexsort(conditions.places.cpu().numpy().T[::-1]), device=conditions.places.device)
    return Conditions(conditions.places[order], conditions.values[:, order])


def _compare_conditions(actual: Conditions, expected: Conditions, allowed: float, depth: int) -> Outcome:
    actual, expected = _in_raster_order(actual), _in_raster_order(expected)
    if not actual.places.equal(expected.places):
        return Outcome(False, f"level {depth} drew other patches than eager does", where={"graph": level_graph(depth)})
    axes = ["branch", "row", "condition", "channel"]
    outcome = compare(f"a condition from level {depth}", actual.values, expected.values, allowed, axes)
    return _placed(outcome, level_graph(depth), expected.places)


def _judge_head(
    drawing: Drawing, key: str, head: HeadPass, logit_error: float | None
) -> tuple[list[Outcome], Exhibits]:
    """Without a `logit_error`, by the gate for lower precisions."""
    sampling = drawing.sampling
    index = tuple(head.places.cpu().numpy().T)
    log_probs, uniform = (
        torch.tensor(x[index]).to(head.logits) for x in (drawing.draws[key].log_probs, drawing.noise[key])
    )
    scaled = head.logits * sampling.temperature
    guided = guide(scaled[0], scaled[-1], head.cfg[:, None, None], sampling.filter_threshold)
    drawn = head_draws.Drawn(head.ids, log_probs, uniform[..., None], guided)
    settings = head_draws.Sampling(sampling.temperature, head.cfg, sampling.filter_threshold)
    if logit_error is None:
        outcomes, chart = head_draws.gated_draws(drawn, settings)
    else:
        outcomes, chart = head_draws.exact_draws(drawn, settings, head.logits[0], logit_error)

    levels_by_caption = {
        "Exported": head.ids,
        "Eager, given the export's earlier pixels": pick(guided.softmax(-1), drawn.uniform)[..., 0],
    }
    pictures = []
    for caption, levels in levels_by_caption.items():
        images = np.zeros_like(drawing.draws[key].images)  # what was not drawn stays black
        images[index] = levels.cpu().numpy()
        pictures.append(Picture(caption, np.concatenate(list(images), 1)))
    graph = SAMPLE if key == PIXELS else key
    return [_placed(outcome, graph, head.places) for outcome in outcomes], Exhibits(chart, pictures=tuple(pictures))


def _placed(outcome: Outcome, graph: str, places: Tensor) -> Outcome:
    """With a failure's row as the place in the images that it stands for."""
    if "row" not in outcome.where:
        return outcome
    where: dict[str, Any] = dict(outcome.where)
    place = dict(zip(PLACE_AXES, places[where.pop("row")].tolist(), strict=True))
    return replace(outcome, where={"graph": graph} | place | where)
