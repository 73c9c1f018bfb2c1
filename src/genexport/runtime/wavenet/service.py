"""Answers a server's requests for audio, whole or as a stream."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from genexport.errors import InputError
from genexport.runtime.arrays import HOST
from genexport.runtime.bundle.signature import BATCH, Port, Signature
from genexport.runtime.noise import generator
from genexport.runtime.service import Named, ServedPorts, Service, setting_of, setting_port
from genexport.runtime.wavenet.driver import require_speaker


class WaveNetService(Service):
    streams = True

    @staticmethod
    def ports(config: Mapping[str, Any], signatures: Mapping[str, Signature]) -> ServedPorts:
        mel, audio = Port("mel", (BATCH, config["cin_channels"], "frames")), Port("audio", (BATCH, "samples"))
        return ServedPorts([mel], [setting_port("seed", "int64"), setting_port("speaker", "int64")], [audio])

    def checked(self, request: Named) -> Any:
        self._require_one_row(request)
        seed, speaker = setting_of(request, "seed"), setting_of(request, "speaker")
        generator(seed)
        require_speaker(self.model.config, speaker)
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
