"""FractalGen's graphs: one step of each level, and its heads. The driver nests them."""

from torch import Tensor, nn
from torch.nn import functional as F

from genexport.exporter.fractalgen.ar_step import ArStep
from genexport.exporter.fractalgen.mar_pass import Finish, MarPass
from genexport.exporter.graph import Affine, Constants, Graph, Plan
from genexport.exporter.pixelloss.graphs import Sample, network_of
from genexport.reference.fractalgen.ar import AR
from genexport.reference.fractalgen.mar import MAR
from genexport.reference.fractalgen.model import FractalGen
from genexport.reference.pixelloss.model import PixelLoss
from genexport.runtime.fractalgen.signatures import EMBED, SAMPLE, finish_graph, guide_graph, level_graph, signatures


class Embed(Constants):
    """label -> cond. The label after the last class is that of the unconditional branch."""

    table: Tensor

    def __init__(self, model: FractalGen) -> None:
        super().__init__()
        self.classes = model.config.class_num
        self.constant("table", model.class_table())

    def forward(self, label: Tensor) -> tuple[Tensor]:
        return (F.embedding(label.clamp(0, self.classes), self.table),)


def _exact_sampler(head: PixelLoss) -> Sample:
    """A head stays in fp32. It takes little of an image's time, and guidance would magnify its errors most."""
    sampler = Sample(network_of(head), head)
    for part in sampler.modules():
        if isinstance(part, Affine):
            part.exact = True
    return sampler


def graphs(model: FractalGen, plan: Plan) -> list[Graph]:
    modules: dict[str, nn.Module] = {EMBED: Embed(model), SAMPLE: _exact_sampler(model.head)}
    for part in model.modules():
        if isinstance(part, AR):
            modules[level_graph(part.level.depth)] = ArStep(part)
        elif isinstance(part, MAR):
            modules[level_graph(part.level.depth)] = MarPass(part)
            modules[finish_graph(part.level.depth)] = Finish(part)
            if part.level.has_guide:
                modules[guide_graph(part.level.depth)] = _exact_sampler(part.guiding_pixel_loss)
    ports = signatures(vars(model.config), plan.max_batch)
    return [Graph(name, modules[name], signature) for name, signature in ports.items()]
