"""The kinds of file that commands write, and how to tell from a file's bytes what it is and who wrote it.

Files that `run` names by itself carry a mark, in a place that the format leaves free. So they are still known as ours
after they have been copied or restored from a cache, and no list of them has to be kept.
"""

import os
import re
import struct
import wave
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from genexport.atomic import replacing

SNIFFED_BYTES = 8192
SOFTWARE = b"genexport"
WAV_MARK = b"LIST\x16\0\0\0INFOISFT\x0a\0\0\0" + SOFTWARE + b"\0"  # the standard "software" tag, as a last chunk
# A .npy header has no field to spare, but any amount of padding is valid. NumPy itself would pad ours to 128 bytes.
NPY_HEADER_BYTES = 448
NPY_START = b"\x93NUMPY\x01\x00"
NPY_MARK = NPY_START + struct.pack("<H", NPY_HEADER_BYTES - len(NPY_START) - 2)


@dataclass(frozen=True)
class Kind:
    name: str
    start: bytes  # a pattern for the start of any file of this kind
    our_start: bytes = b""  # a pattern for the start of one that we wrote
    our_end: bytes = b""  # the last bytes of one that we wrote

    def describes(self, path: Path) -> bool:
        with path.open("rb") as file:
            return re.match(self.start, file.read(SNIFFED_BYTES), re.DOTALL) is not None

    def was_written_by_us(self, path: Path) -> bool:
        with path.open("rb") as file:
            start = file.read(SNIFFED_BYTES)
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - len(self.our_end), 0))
            return re.match(self.our_start, start, re.DOTALL) is not None and file.read() == self.our_end


WAV = Kind("a WAV file", rb"RIFF....WAVE", our_end=WAV_MARK)
PNG = Kind("a PNG image", rb"\x89PNG")
PIXEL_ARRAY = Kind("an array of pixel levels", rb"\x93NUMPY[^\n]*'\|u1'", our_start=re.escape(NPY_MARK))
NAMED_ARRAYS = Kind("an .npz file", rb"PK\x03\x04.{26}[^/\0]+\.npy", our_end=SOFTWARE)
CLASS_LIST = Kind("a list of classes", rb"[^\n]+\n +\d+\.\d%  ")
JSON_REPORT = Kind("a validation report in JSON", rb'\{\s*"passed": (true|false),\s*"bundles":')
JSON_BENCHMARK = Kind("a benchmark in JSON", rb'\{\s*"bundles": \[\s*\{\s*"bundle":')
JUNIT_REPORT = Kind(
    "a JUnit report",
    rb"(<\?xml[^>]*>)?\s*<testsuite",
    our_start=rb"<testsuites>\s+<testsuite name=\S[^>]* tests=\S+ failures=\S+ skipped=\S+>",
)
CHECKSUMS = Kind(
    "a list of checksums",
    rb"[0-9a-f]{64} [ *]",
    our_start=rb"(?=.*/manifest\.json\n)([0-9a-f]{64}  [^/\n]+/[^/\n]+\n)+([^\n]*)\Z",
)
HTML_REPORT = Kind("a validation report in HTML", rb"<!doctype html>.*<title>genexport validation</title>")
MARKDOWN_REPORT = Kind("a validation report in Markdown", rb"### [^\n]* (passed|did not pass)\s+\d+ passed, ")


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


def write_pixel_array(path: Path, levels: np.ndarray) -> None:
    header = NPY_MARK + repr(np.lib.format.header_data_from_array_1_0(levels)).encode()
    with replacing(path) as file:
        file.write(header.ljust(NPY_HEADER_BYTES - 1) + b"\n")
        file.write(levels.tobytes())


def write_named_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.comment = SOFTWARE
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
