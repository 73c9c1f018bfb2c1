"""Writes WAV files."""

import struct
import wave
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from genexport.atomic import replacing
from genexport.runtime.files.kinds import SOFTWARE, Kind

MAX_WAV_SAMPLES = 2**31 - 64  # its sizes have 32 bits
WAV_MARK = b"LIST\x16\0\0\0INFOISFT\x0a\0\0\0" + SOFTWARE + b"\0"  # the standard "software" tag, as a last chunk
WAV = Kind("a WAV file", rb"RIFF....WAVE", our_end=WAV_MARK)


@contextmanager
def wav_writer(path: Path, rate: int) -> Iterator[Callable[[np.ndarray], None]]:
    """16-bit mono, written as it comes."""

    def write(audio: np.ndarray) -> None:
        wav.writeframesraw((audio * 32768).round().clip(-32768, 32767).astype(np.int16).tobytes())

    with replacing(path) as file:
        with wave.open(file, "wb") as wav:
            wav.setparams((1, 2, rate, 0, "NONE", ""))
            yield write
        file.write(WAV_MARK)
        size = file.tell()
        file.seek(len(b"RIFF"))
        file.write(struct.pack("<I", size - 8))  # the size of everything after this field
