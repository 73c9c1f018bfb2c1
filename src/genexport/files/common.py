"""Finds input files, reads arrays from them, and names their outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from genexport.errors import InputError, first_line

ARRAY_SUFFIXES = (".npy", ".npz", ".pt", ".pth")

# Called once with the total, to give a function that is called with each amount done.
Progress = Callable[[int], Callable[[int], object]]


@dataclass(frozen=True)
class RunOptions:
    """None means not given."""

    seed: int | None = None
    speaker: int | None = None
    sample_rate: int | None = None
    layout: str | None = None
    any_range: bool | None = None
    parallel: bool | None = None
    temperature: float | None = None
    cfg: float | None = None
    filter_threshold: float | None = None
    top: int | None = None
    steps: int | None = None

    def allow_only(self, *names: str) -> None:
        for option in fields(self):
            if option.name not in names and getattr(self, option.name) is not None:
                raise InputError(f"--{option.name.replace('_', '-')} does not apply to this bundle's model.")


def read_arrays(path: Path, what: str, names: Sequence[str] = (), mapped: bool = False) -> dict[str, np.ndarray]:
    """By name; a lone array's is empty. If a file has any of `names`, the rest may be left out."""
    if not path.is_file():
        raise InputError(f"{path} is not a file.")
    if path.suffix.lower() not in ARRAY_SUFFIXES:
        kind = "a waveform" if path.suffix.lower() in (".wav", ".flac", ".mp3", ".ogg") else "not an array file"
        raise InputError(f"{path} is {kind}; expected {what} as .npy, .npz or .pt.")
    if path.suffix.lower() in (".pt", ".pth"):
        from genexport.reference.checkpoint import read_tensors

        found = read_tensors(path)
    else:
        try:
            content = np.load(path, mmap_mode="r" if mapped else None, allow_pickle=False)
            if isinstance(content, np.ndarray):
                found = {"": content}
            else:
                with content:
                    found = {name: content[name] for name in [n for n in content if n in names] or content}
        except Exception as error:  # NumPy, zipfile and zlib each have their own
            cause = "it holds Python objects or is not NumPy's" if "pickle" in str(error) else first_line(error)
            raise InputError(f"{path} cannot be read as an array: {cause}.\nSave it with numpy.save.") from error
    return found


def read_array(path: Path, names: Sequence[str], mapped: bool = False) -> np.ndarray:
    """The one array in a file, or the one under one of `names`. With `mapped`, a .npy file is read only where used."""
    found = read_arrays(path, names[0], names, mapped)
    candidates = [name for name in found if name in names] or list(found)
    if len(candidates) != 1:
        raise InputError(f"{path} holds {len(found)} arrays ({', '.join(found)}); name the one to use {names[0]!r}.")
    if (array := found[candidates[0]]).dtype.kind not in "fiu":
        raise InputError(f"{path} holds {array.dtype} values, not real numbers.")
    return array


def expand(paths: Sequence[Path], suffixes: Sequence[str] = ARRAY_SUFFIXES) -> list[Path]:
    """Each folder gives the input files in it."""
    files = []
    for path in paths:
        inside = [f for f in sorted(path.iterdir()) if f.suffix.lower() in suffixes] if path.is_dir() else [path]
        if path.is_dir():  # skip macOS's ._ files, and the recordings that r9y9's tools save beside each mel
            inside = [f for f in inside if not f.name.startswith(".") and not f.name.endswith("-wave.npy")]
        if not inside:
            raise InputError(f"{path} holds no {', '.join(suffixes)} files.")
        files += inside
    return files


def destinations(paths: Sequence[Path], output: Path | None, suffixes: Sequence[str]) -> dict[Path, Path]:
    """Input file -> output file. One input goes to `output`; several go into it as a folder."""
    if output is None:
        raise InputError(f"Say where to write, with -o FILE{suffixes[0]} or -o FOLDER.")
    files = expand(paths)
    names_a_file = output.suffix.lower() in suffixes and not output.is_dir()
    if names_a_file and len(files) > 1:
        raise InputError(f"{len(files)} inputs cannot all be written to {output}.\nGive a folder after -o.")
    if not names_a_file and not output.is_dir() and (output.exists() or (output.suffix and paths == files[:1])):
        raise InputError(f"{output} must be a folder or end in {' or '.join(suffixes)}.")
    sources, taken, plan = {file.resolve() for file in files}, dict[str, Path](), {}
    for file in files:
        plan[file] = target = output if names_a_file else output / (file.stem + suffixes[0])
        if target.resolve() in sources:
            raise InputError(f"{target} is an input, and would be overwritten.\nChoose another output.")
        # Many file systems ignore case.
        if (other := taken.setdefault(target.name.casefold(), file)) is not file:
            raise InputError(f"{other} and {file} would both be written to {target}.\nRename one, or run them apart.")
    return plan
