"""What a model brings to validation."""

import copy
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from genexport.runtime.bundle.signature import BATCH, Signature
from genexport.validation.checks.outcome import Outcome
from genexport.validation.checks.scoring import Samples, Scorer


class Probe(NamedTuple):
    graph: str
    run: Callable[[Any], Outcome]  # takes a driver
    lower_precisions_only: bool = False


class Workload(NamedTuple):
    """A call to time."""

    method: str
    arguments: tuple[Any, ...]
    eager: Callable[[], object]
    items: int
    audio_seconds: float | None = None
    stream: tuple[Any, ...] | None = None  # the arguments of `stream`, if there is one


class Suite(ABC):
    unit: str  # what a workload counts
    batches: tuple[int, ...]  # the sizes to benchmark
    needs_headroom = False  # whether an export refuses a narrow pass when it has nothing more careful to try

    def __init__(self, eager: nn.Module, device: str, seed: int, samples: Samples) -> None:
        self.device, self.seed, self.samples = device, seed, samples
        self.single: Any = eager if device == "cpu" else copy.deepcopy(eager).to(device)

    @cached_property
    def double(self) -> Any:
        return copy.deepcopy(self.single).to(torch.float64)

    @abstractmethod
    def probes(self) -> dict[str, Probe]:
        """The checks, by name."""

    @abstractmethod
    def workload(self, batch: int) -> Workload: ...

    @abstractmethod
    def exercise(self) -> object:
        """Run the float32 eager model once on typical inputs."""

    @abstractmethod
    def compare_twin(self, twin: Any) -> Outcome:
        """Whether another float32 eager model, on the CPU, computes what this one does."""

    def graph_inputs(self, signature: Signature) -> dict[str, np.ndarray]:
        """Small inputs, none of them zero, for calling a graph directly."""
        random, inert = self.random("live inputs"), self.inert_inputs()
        sizes = {axis: min(-(-16 // least) * least, most) for axis, (least, _, most) in signature.ranges.items()}
        sizes[BATCH] = min(sizes[BATCH], 3)
        return {
            port.name: random.uniform(0.1, 0.9, port.sized(sizes)).astype(port.dtype)
            if port.dtype == "float32"
            else np.full(port.sized(sizes), port.name not in inert, port.dtype)
            for port in signature.inputs
        }

    def inert_inputs(self) -> set[str]:
        """Graph inputs that the eager model itself ignores."""
        return set()

    def scorer(self) -> Scorer:
        """For the check of the config. Only a model whose `read_samples` takes targets needs one."""
        raise NotImplementedError

    def random(self, purpose: str) -> np.random.Generator:
        """Each check has its own numbers, so it repeats alone."""
        return np.random.default_rng([self.seed, zlib.crc32(purpose.encode())])

    def tensor(self, x: Any, model: nn.Module | None = None) -> Tensor:
        """On the eager device; floats in the model's precision, by default float64."""
        y = torch.as_tensor(x.copy() if isinstance(x, np.ndarray) else x, device=self.device)
        return y.to(torch.float32 if model is self.single else torch.float64) if y.is_floating_point() else y
