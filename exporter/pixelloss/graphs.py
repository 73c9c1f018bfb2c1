"""PixelLoss's two graphs."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from genexport.exporter.graph import Affine, Constants, Graph, Plan
from genexport.exporter.pixelloss.network import Network
from genexport.reference.pixelloss.model import LEVELS, PixelLoss
from genexport.runtime.pixelloss.signatures import signatures

PIXELS_PER_BATCH_ROW = 64  # --max-batch counts utterances; a pixel is far smaller
GROUP = 16
STEEP = 2.0**100


class Predict(nn.Module):
    """(target, cond) -> (logits, ids, each row's loss)."""

    def __init__(self, network: Network, plan: Plan) -> None:
        super().__init__()
        self.network = network
        self.fails_on_bad_pixels = plan.can.survive_bad_indices

    def forward(self, target: Tensor, cond: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        levels = ((target * self.network.std + self.network.mean) * 255.0).round()
        if self.fails_on_bad_pixels:
            # ONNX would read a negative index from the end, while one past the end fails.
            ids = levels.long()
            ids = torch.where(ids < 0, LEVELS, ids)
        else:  # a pixel out of range makes its row NaN
            inside = levels.clamp(0, LEVELS - 1)
            ids = inside.long()
            cond = cond.where((inside == levels).all(1, keepdim=True), torch.nan)
        red, caches = self.network.first(cond)
        later = [self.network.next(colour, ids[:, colour - 1 : colour].squeeze(1), caches) for colour in (1, 2)]
        logits = torch.cat([red, *later], 1).reshape(-1, 3, LEVELS)
        log_probs = logits.log_softmax(-1).gather(2, ids.unsqueeze(2))
        return logits, ids, -log_probs.squeeze(2).mean(1)


class Pick(nn.Module):
    """reference.sampling.pick for 256 levels.

    A cumulative sum is slow in most engines. So it is two small matrix multiplications here, across and within groups
    of 16 levels.
    """

    def __init__(self) -> None:
        super().__init__()
        ones = torch.ones(GROUP, GROUP)
        self.before_group = Affine(-STEEP * ones.triu(1).repeat_interleave(GROUP, 0), exact=True)
        self.within_group = Affine(-STEEP * ones.triu(), exact=True)

    def forward(self, probabilities: Tensor, uniform: Tensor) -> Tensor:
        # STEEP * (uniform - running sum), cut to between 0 and 1, is 1 for each level passed and 0 for the others.
        left = self.before_group(probabilities, uniform, keep=STEEP).reshape(-1, 1)
        left = self.within_group(probabilities.reshape(-1, GROUP), left)
        passed = F.hardtanh(left, 0.0, 1.0).reshape(-1, LEVELS).sum(1, keepdim=True)
        return passed.long().clamp(0, LEVELS - 1)  # NaN too must stay an index, or a GPU would abort


def _guide(branches: Tensor, excess: Tensor, threshold: Tensor) -> Tensor:
    """The eager `guide` of (branches, pixels, levels), less a constant for each pixel. `excess` is cfg - 1."""
    below_peak = branches - branches.amax(2, keepdim=True)
    cond = below_peak[0]
    gap = cond - below_peak[-1]
    likely = (cond.softmax(1) >= threshold).to(torch.float32)
    return cond + excess * torch.minimum(gap, gap * likely)


class Sample(Constants):
    """All three draws. `cond` has two branches for guidance, or one, which then guides itself: no branch is frozen."""

    normalised: Tensor

    def __init__(self, network: Network, eager: PixelLoss) -> None:
        super().__init__()
        self.network = network
        self.pick = Pick()
        self.constant("normalised", eager.normalise(torch.arange(LEVELS)[:, None]))

    def forward(
        self, cond: Tensor, noise: Tensor, temperature: Tensor, cfg: Tensor, filter_threshold: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        temperature, excess, threshold = (x.unsqueeze(1) for x in (temperature, cfg - 1.0, filter_threshold))
        branches = cond.size(0)
        logits, caches = self.network.first(cond.flatten(0, 1), branches)
        draws: list[Tensor] = []
        chosen = []
        for colour, uniform in enumerate(noise.chunk(3, 1)):
            if colour:
                logits = self.network.next(colour, draws[-1].squeeze(1), caches)
            probabilities = _guide(logits.reshape(branches, -1, LEVELS) * temperature, excess, threshold).softmax(1)
            draws.append(self.pick(probabilities, uniform))
            chosen.append(probabilities.gather(1, draws[-1]))
        ids = torch.cat(draws, 1)
        return torch.gather(self.normalised, 0, ids), ids, torch.cat(chosen, 1).log()


def network_of(model: PixelLoss) -> Network:
    return Network(copy.deepcopy(model).double().requires_grad_(False))


def graphs(model: PixelLoss, plan: Plan) -> list[Graph]:
    network = network_of(model)
    ports = signatures(model.config.c_channels, plan.max_batch * PIXELS_PER_BATCH_ROW)
    modules = {"predict": Predict(network, plan), "sample": Sample(network, model)}
    return [Graph(name, module, ports[name]) for name, module in modules.items()]
