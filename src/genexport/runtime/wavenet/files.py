"""Mel files to WAV files."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from genexport.errors import InputError, first_line
from genexport.runtime.arrays import Arrays
from genexport.runtime.files.inputs import ARRAY_SUFFIXES, Progress, RunOptions, destinations, read_array
from genexport.runtime.files.kinds import WAV, wav_writer
from genexport.runtime.wavenet.driver import WaveNetDriver, checked_speaker
from genexport.runtime.wavenet.mel_files import MEL_NAMES, read_mel, require_usual_range

if TYPE_CHECKING:
    from genexport.validation.checks.scoring import Sample

FILES_AT_ONCE = 128
MOST_PADDING_FRAMES = 8  # tools differ in how they pad a recording for its mel
MAX_WAV_SAMPLES = 2**31 - 64  # its sizes have 32 bits


def _is_a_mel(path: Path) -> bool:
    """r9y9's tools save each mel's recording beside it, as NAME-wave.npy. A mel may have such a name too."""
    return not path.name.endswith("-wave.npy") or read_array(path, MEL_NAMES, mapped=True).ndim != 1


def run(
    model: WaveNetDriver, inputs: Sequence[Path], output: Path | None, options: RunOptions, progress: Progress
) -> Iterator[str]:
    options.allow_only("seed", "speaker", "sample_rate", "layout", "any_range", "parallel")
    rate = options.sample_rate or model.sample_rate
    plan = destinations(inputs, output, {".wav": WAV}, options.force, _is_a_mel)
    if rate is None:
        raise InputError("The bundle does not know its sample rate.\nGive it with --sample-rate N.")
    checked_speaker(model.config, options.speaker)

    def read(path: Path) -> np.ndarray:
        return read_mel(path, model.config, options.layout)

    lengths = {}
    for path in plan:  # every file is checked before any is generated
        mel = read(path)
        if not options.any_range:
            require_usual_range(mel, path, model.config["family"])
        lengths[path] = mel.shape[1] * model.hop_size
        if lengths[path] > MAX_WAV_SAMPLES:
            raise InputError(f"{path} would give {lengths[path]:,} samples; a WAV file holds {MAX_WAV_SAMPLES:,}.")
    advance, ordered = progress(sum(lengths.values())), sorted(plan, key=lambda path: -lengths[path])

    def written(path: Path) -> str:
        return f"Wrote {plan[path]} ({lengths[path] / rate:.2f} s at {rate:,} Hz)"

    for path in ordered if options.parallel else ():
        with wav_writer(plan[path], rate) as write:
            for audio in model.parallel_pieces(read(path), options.seed, options.speaker, advance):
                write(audio)
        yield written(path)
    for first in () if options.parallel else range(0, len(ordered), FILES_AT_ONCE):
        group = ordered[first : first + FILES_AT_ONCE]
        with ExitStack() as unfinished:
            files = [unfinished.enter_context(ExitStack()) for _ in group]
            writers = [
                file.enter_context(wav_writer(plan[path], rate)) for file, path in zip(files, group, strict=True)
            ]
            left = [lengths[path] for path in group]
            for i, piece in model.pieces([read(path) for path in group], options.seed, None, options.speaker):
                writers[i](piece.audio)
                advance(len(piece.audio))
                left[i] -= len(piece.audio)
                if not left[i]:
                    files[i].close()
                    yield written(group[i])


def read_samples(
    config: Mapping[str, Any], inputs: Sequence[Path], targets: Sequence[Path], options: RunOptions
) -> list["Sample"]:
    from genexport.validation.checks.scoring import Sample

    checked_speaker(config, options.speaker)
    samples = []
    for i, path in enumerate(inputs):
        mel, audio = read_mel(path, config, options.layout), None
        if targets:
            if not options.any_range:  # such a mel would make a right config look wrong
                require_usual_range(mel, path, config["family"])
            audio = _recording_of(mel, path, targets[i], config)
        samples.append(Sample(path.name, mel, audio, options.speaker))
    return samples


def _recording_of(mel: np.ndarray, mel_path: Path, path: Path, config: Mapping[str, Any]) -> np.ndarray:
    """The recording at `path`, with its first sample at the mel's first frame."""
    changed_for_training = config["postprocess"] or config["global_gain_scale"] != 1 or config["input_type"] != "raw"
    if path.name.endswith("-wave.npy") and changed_for_training:
        raise InputError(
            f"{path} is named like r9y9's training targets, which have the gain, pre-emphasis or companding applied.\n"
            f"Give the recording itself."
        )
    audio, hop = _read_recording(path, config), int(np.prod(config["upsample_scales"]))
    shortfall = mel.shape[1] * hop - len(audio)
    if abs(shortfall) > MOST_PADDING_FRAMES * hop or len(audio) < hop:
        raise InputError(f"{path} has {len(audio):,} samples, but {mel_path} covers {mel.shape[1] * hop:,}.")
    if config["family"] == "r9y9-0.1" and shortfall > hop:  # its analysis puts whole hops of zeros before the audio
        return np.pad(audio, (shortfall // hop * hop, 0))
    return audio


def _read_recording(path: Path, config: Mapping[str, Any]) -> np.ndarray:
    import soundfile

    if path.suffix.lower() in ARRAY_SUFFIXES:
        audio, rate = read_array(path, ("audio", "wav")).squeeze(), config["sample_rate"]
    else:
        try:
            audio, rate = soundfile.read(path, dtype="float32")
        except soundfile.SoundFileError as error:
            raise InputError(f"{path} cannot be read as audio: {first_line(error)}") from error
    if config["sample_rate"] not in (None, rate):
        raise InputError(f"{path} is at {rate:,} Hz, but the model is at {config['sample_rate']:,} Hz.")
    checked: np.ndarray = Arrays(None, "cpu").floats(audio, str(path))
    if checked.ndim != 1 or np.abs(checked).max(initial=0) > 1.001:
        raise InputError(f"{path} must be one channel of audio between -1 and 1.")
    return checked
