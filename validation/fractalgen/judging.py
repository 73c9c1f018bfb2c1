"""Has an artifact draw one case, and judges every level's conditions and every draw by the eager model."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from genexport.errors import ValidationError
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
from genexport.validation.checks.tolerances import EPSILON, tolerance
from genexport.validation.fractalgen.float64 import InFloat64
from genexport.validation.fractalgen.retracing import HeadPass, Retracing, Trace, head_logits
from genexport.validation.pixelloss import draws as head_draws

PLACE_AXES = ("image", "row", "column")
CONDITION_AXES = ("branch", "row", "condition", "channel")


@dataclass(frozen=True)
class Case:
    labels: np.ndarray
    sampling: Sampling
    noise: Noise
    wanted: np.ndarray  # as a Portion's
    background: np.ndarray  # the images, of which the wanted patches are drawn anew


class WatchedDrawing(Drawing):
    """It keeps the conditions that each level hands down, and the guidance of each pixel."""

    def __init__(self, driver: FractalGenDriver, case: Case) -> None:
        super().__init__(GraphRunner(driver), driver.levels, case.sampling, case.noise)
        self.handed_down: list[list[tuple[Places, np.ndarray]]] = [[] for _ in driver.levels]
        self.cfg_by_pixel = np.zeros(case.background.shape[:3])
        self.wanted[0] = case.wanted
        self.draws[PIXELS].images[:] = case.background
        self.draw(case.labels, driver.classes)

    def fill(self, depth: int, places: Places, conds: np.ndarray, cfg: float) -> None:
        if depth:
            self.handed_down[depth - 1].append((places, conds))
        if depth == len(self.levels):
            self.cfg_by_pixel[places] = cfg
        super().fill(depth, places, conds, cfg)

    def conditions(self, depth: int, places: Tensor) -> Tensor:
        """What the level handed down for these places, as the values of `Conditions`."""
        own_places, conds = (np.concatenate(parts, 1) for parts in zip(*self.handed_down[depth], strict=True))
        index_by_place = {place: i for i, place in enumerate(map(tuple, own_places.T.tolist()))}
        wanted = list(map(tuple, places.tolist()))
        if index_by_place.keys() != set(wanted):
            raise ValidationError(f"level {depth} drew other patches than eager does")
        return torch.tensor(conds[:, [index_by_place[place] for place in wanted]], device=places.device)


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
    outcomes = [_compare_guidance(drawing, double.heads[PIXELS])]
    if driver.precision == "fp32":
        outcomes += _judge_exactly(drawing, retrace(eager, case, drawn), double)
    else:
        outcomes += _judge_by_the_gate(drawing, double)

    sampling = case.sampling
    context = (
        f", at cfg {sampling.cfg:g} ({sampling.cfg_schedule}), temperature {sampling.temperature:g}, "
        f"iterations {','.join(map(str, sampling.num_iter_list))}"
    )
    inputs = {"labels": case.labels, "wanted": case.wanted, "background": case.background, **case.noise}
    exhibits = outcomes[-1].exhibits  # those of the images' own pixels
    return [replace(each, detail=each.detail + context, inputs=inputs, exhibits=exhibits) for each in outcomes]


def _compare_guidance(drawing: WatchedDrawing, head: HeadPass) -> Outcome:
    """Where both branches nearly agree, a wrong schedule would not show in the draws."""
    actual = torch.tensor(drawing.cfg_by_pixel).to(head.cfg)[head.places.unbind(1)]
    outcome = compare("the scheduled cfg", actual, head.cfg, EPSILON * (1 + head.cfg.abs()), ["row"])
    return _placed(outcome, SAMPLE, head.places)


def _judge_exactly(drawing: WatchedDrawing, single: Trace, double: Trace) -> list[Outcome]:
    outcomes = []
    for depth, (places, expected) in enumerate(double.conditions):
        allowed = tolerance(single.conditions[depth].values, expected)
        actual = drawing.conditions(depth, places)
        outcome = compare(f"a condition from level {depth}", actual, expected, allowed, CONDITION_AXES)
        outcomes.append(_placed(outcome, level_graph(depth), places))
    for key, head in double.heads.items():
        outcomes += _judge_head(drawing, key, head, tolerance(single.heads[key].logits, head.logits))
    return outcomes


def _judge_by_the_gate(drawing: WatchedDrawing, double: Trace) -> list[Outcome]:
    """The heads are in fp32 at every precision, so given the artifact's own conditions they must be exact."""
    outcomes = []
    for key, head in double.heads.items():
        conditions = drawing.conditions(head.depth, head.places)
        with InFloat64():
            logits = head_logits(head.head, head.ids, conditions)
        logit_error = tolerance(head_logits(head.head, head.ids, conditions), logits)
        outcomes += _judge_head(drawing, key, head._replace(logits=logits), logit_error)
    return outcomes + _judge_head(drawing, PIXELS, double.heads[PIXELS], None)


def _judge_head(drawing: Drawing, key: str, head: HeadPass, logit_error: float | None) -> list[Outcome]:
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
    exhibits = Exhibits(chart, pictures=tuple(pictures))
    return [replace(_placed(outcome, graph, head.places), exhibits=exhibits) for outcome in outcomes]


def _placed(outcome: Outcome, graph: str, places: Tensor) -> Outcome:
    """With a failure's row as the place in the images that it stands for."""
    if "row" not in outcome.where:
        return outcome
    where: dict[str, Any] = dict(outcome.where)
    place = dict(zip(PLACE_AXES, places[where.pop("row")].tolist(), strict=True))
    return replace(outcome, where={"graph": graph} | place | where)
