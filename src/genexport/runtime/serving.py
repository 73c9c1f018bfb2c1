"""Answers a server's batch of requests, for each model. A request's answer never depends on its neighbours."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from genexport.errors import InputError
from genexport.runtime.arrays import Arrays
from genexport.runtime.noise import generator, open_unit
from genexport.runtime.pixelloss import branches, number
from genexport.runtime.signature import BATCH, Port, Signature
from genexport.runtime.wavenet.driver import checked_speaker

Named = Mapping[str, np.ndarray]
HOST = Arrays(None, "cpu")


class Interface(NamedTuple):
    required: list[Port]
    optional: list[Port]
    outputs: list[Port]

    @property
    def batches(self) -> bool:
        return all(port.shape[:1] == (BATCH,) and len(port.shape) > 1 for side in self for port in side)


def _setting(name: str, dtype: str) -> Port:
    return Port(name, (BATCH, 1), dtype)


def _value(request: Named, name: str, default: Any = None) -> Any:
    return request[name].item() if name in request else default


class Service(ABC):
    streams: ClassVar[bool] = False

    def __init__(self, model: Any) -> None:
        self.model = model

    @staticmethod
    @abstractmethod
    def interface(config: Mapping[str, Any], signatures: Mapping[str, Signature]) -> Interface: ...

    @abstractmethod
    def checked(self, request: Named) -> Any:
        """One request, ready for `compute`. Raises InputError."""

    @abstractmethod
    def compute(self, jobs: Sequence[Any]) -> list[Named]: ...

    def answer(self, requests: Sequence[Named]) -> list[Named | Exception]:
        try:
            return list(self.compute([self.checked(request) for request in requests]))
        except Exception as error:  # whatever one request does, the others are still answered
            if len(requests) == 1:
                return [error]
        half = len(requests) // 2
        return self.answer(requests[:half]) + self.answer(requests[half:])

    def _require_one_row(self, request: Named) -> None:
        if any(len(x) != 1 for x in request.values()):
            raise InputError("The batch axis of a request must be 1: the server makes the batches.")


class WaveNetService(Service):
    streams = True

    @staticmethod
    def interface(config: Mapping[str, Any], signatures: Mapping[str, Signature]) -> Interface:
        mel, audio = Port("mel", (BATCH, config["cin_channels"], "frames")), Port("audio", (BATCH, "samples"))
        return Interface([mel], [_setting("seed", "int64"), _setting("speaker", "int64")], [audio])

    def checked(self, request: Named) -> Any:
        self._require_one_row(request)
        seed, speaker = _value(request, "seed"), _value(request, "speaker")
        generator(seed)
        checked_speaker(self.model.config, speaker)
        return self.model.checked_mel(request["mel"][0], HOST, "The mel"), seed, speaker

    def compute(self, jobs: Sequence[Any]) -> list[Named]:
        mels, seeds, speakers = zip(*jobs, strict=True)
        return [{"audio": audio[None]} for audio in self.model.generate_batch(mels, seeds, None, speakers)]

    def stream(self, requests: Sequence[Named]) -> Iterator[tuple[int, Named | Exception, bool]]:
        """(which request, its next audio or its error, whether that is its last answer)."""
        jobs, sent = {}, [0] * len(requests)
        for i, request in enumerate(requests):
            try:
                # Without a seed it gets a fresh one, so that it can be resumed if a neighbour fails.
                jobs[i] = self.checked({"seed": generator(None).integers(2**63, size=(1, 1)), **request})
            except InputError as error:
                yield i, error, True
        groups = [list(jobs)] if jobs else []
        while groups:
            group, made = groups.pop(), [0] * len(requests)
            mels, seeds, speakers = zip(*(jobs[i] for i in group), strict=True)
            total = {i: jobs[i][0].shape[1] * self.model.hop_size for i in group}
            try:
                for row, piece in self.model.pieces(mels, seeds, None, speakers):
                    i = group[row]
                    audio, made[i] = piece.audio[max(sent[i] - made[i], 0) :], made[i] + len(piece.audio)
                    if len(audio):
                        sent[i] = made[i]
                        yield i, {"audio": audio[None]}, sent[i] == total[i]
            except InputError as error:
                if len(group) == 1:
                    yield group[0], error, True
                else:
                    groups += [[i] for i in group if sent[i] < total[i]]


class PixelLossService(Service):
    DEFAULTS: ClassVar = {"temperature": 1.0, "cfg": 1.0, "filter_threshold": 0.0}

    @staticmethod
    def interface(config: Mapping[str, Any], signatures: Mapping[str, Signature]) -> Interface:
        settings = [_setting(name, "float32") for name in PixelLossService.DEFAULTS]
        outputs = [Port("pixels", (BATCH, "pixels", 3)), Port("ids", (BATCH, "pixels", 3), "int64")]
        return Interface(
            [Port("cond", (BATCH, "rows", config["c_channels"]))], [_setting("seed", "int64"), *settings], outputs
        )

    def checked(self, request: Named) -> Any:
        self._require_one_row(request)
        settings = {name: number(_value(request, name, default), name) for name, default in self.DEFAULTS.items()}
        cond = branches(self.model.checked_conditions(request["cond"][0], HOST), settings["cfg"])
        noise = open_unit(generator(_value(request, "seed")).random((cond.shape[1], 3)))
        return {name: np.full(len(noise), x, np.float32) for name, x in settings.items()} | {
            "cond": cond,
            "noise": noise,
        }

    def compute(self, jobs: Sequence[Any]) -> list[Named]:
        # An unguided request among guided ones is its own second branch, which changes nothing.
        count = max(len(job["cond"]) for job in jobs)
        inputs = {name: np.concatenate([job[name] for job in jobs]) for name in ("noise", *self.DEFAULTS)}
        inputs["cond"] = np.concatenate([job["cond"].repeat(count // len(job["cond"]), 0) for job in jobs], axis=1)
        draws, ends = self.model.sample_rows(HOST, inputs), np.cumsum([len(job["noise"]) for job in jobs])[:-1]
        pairs = zip(np.split(draws.pixels, ends), np.split(draws.ids, ends), strict=True)
        return [{"pixels": pixels[None], "ids": ids[None]} for pixels, ids in pairs]


class RecipeService(Service):
    """One run of the graph. A sampler's noise and state are inputs like any other."""

    @staticmethod
    def interface(config: Mapping[str, Any], signatures: Mapping[str, Signature]) -> Interface:
        return Interface(list(signatures["forward"].inputs), [], list(signatures["forward"].outputs))

    def checked(self, request: Named) -> Any:
        return self.model.checked(request, HOST)[0]

    def compute(self, jobs: Sequence[Any]) -> list[Named]:
        shapes = {tuple(job[name].shape[1:] for name in sorted(job)) for job in jobs}
        if len(shapes) > 1 or not self.interface({}, self.model.signatures).batches:
            return [self.model.run(job) for job in jobs]
        outputs = self.model.run({name: np.concatenate([job[name] for job in jobs]) for name in jobs[0]})
        ends = np.cumsum([len(next(iter(job.values()))) for job in jobs])[:-1]
        parts = {name: np.split(y, ends) for name, y in outputs.items()}
        return [{name: parts[name][i] for name in parts} for i in range(len(jobs))]
