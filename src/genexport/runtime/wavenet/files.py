"""Mel files to WAV files."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from genexport.errors import InputError
from genexport.runtime.files.inputs import Advance, RunRequest, destinations, read_array
from genexport.runtime.wavenet.driver import WaveNetDriver, require_speaker
from genexport.runtime.wavenet.mel_files import MEL_NAMES, read_mel, require_usual_range
from genexport.runtime.wavenet.wav_files import MAX_WAV_SAMPLES, WAV, wav_writer

FILES_AT_ONCE = 128


class FileJob(NamedTuple):
    read_mel: Callable[[], np.ndarray]  # it is read again when its turn comes, so that not all are held at once
    output: Path
    samples: int
    rate: int


def _is_a_mel(path: Path) -> bool:
    """r9y9's tools save each mel's recording beside it, as NAME-wave.npy. A mel may have such a name too."""
    return not path.name.endswith("-wave.npy") or read_array(path, MEL_NAMES, mapped=True).ndim != 1


def run(
    model: WaveNetDriver,
    request: RunRequest,
    seed: int | None = None,
    speaker: int | None = None,
    layout: str | None = None,
    any_range: bool = False,
    sample_rate: int | None = None,
    parallel: bool = False,
) -> Iterator[str]:
    outputs = destinations(request, {".wav": WAV}, _is_a_mel)
    rate = sample_rate or model.sample_rate
    if rate is None:
        raise InputError("The bundle does not know its sample rate.\nGive it with --sample-rate N.")
    require_speaker(model.config, speaker)

    jobs = []
    for path, output in outputs.items():  # every file is checked before any is generated
        mel = read_mel(path, model.config, layout)
        if not any_range:
            require_usual_range(mel, path, model.config["family"])
        samples = mel.shape[1] * model.hop_size
        if samples > MAX_WAV_SAMPLES:
            raise InputError(f"{path} would give {samples:,} samples; a WAV file holds {MAX_WAV_SAMPLES:,}.")
        jobs.append(FileJob(partial(read_mel, path, model.config, layout), output, samples, rate))
    jobs.sort(key=lambda job: -job.samples)  # mels of like lengths share a batch best

    advance = request.progress(sum(job.samples for job in jobs))
    generate = _each_in_segments if parallel else _in_batches
    for job in generate(model, jobs, seed, speaker, advance):
        yield f"Wrote {job.output} ({job.samples / rate:.2f} s at {rate:,} Hz)"


def _each_in_segments(
    model: WaveNetDriver, jobs: list[FileJob], seed: int | None, speaker: int | None, advance: Advance
) -> Iterator[FileJob]:
    for job in jobs:
        with wav_writer(job.output, job.rate) as write:
            for audio in model.parallel_pieces(job.read_mel(), seed, speaker, advance):
                write(audio)
        yield job


def _in_batches(
    model: WaveNetDriver, jobs: list[FileJob], seed: int | None, speaker: int | None, advance: Advance
) -> Iterator[FileJob]:
    """Each file is finished, and its job yielded, as soon as its own audio is complete."""
    for first in range(0, len(jobs), FILES_AT_ONCE):
        group = jobs[first : first + FILES_AT_ONCE]
        with ExitStack() as unfinished:
            files = [unfinished.enter_context(ExitStack()) for _ in group]
            writers = [
                file.enter_context(wav_writer(job.output, job.rate)) for file, job in zip(files, group, strict=True)
            ]
            samples_left = [job.samples for job in group]
            for i, piece in model.pieces([job.read_mel() for job in group], seed, None, speaker):
                writers[i](piece.audio)
                advance(len(piece.audio))
                samples_left[i] -= len(piece.audio)
                if not samples_left[i]:
                    files[i].close()
                    yield group[i]
