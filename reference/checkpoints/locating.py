"""Which files a checkpoint's path or a recipe's name stands for."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from genexport.errors import InputError

SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
TRAINING_STATE = ("optimizer", "scheduler", "scaler", "random_states", "sampler", "training_args")


def checkpoint_file(path: Path) -> Path:
    """The file itself, or the one checkpoint in a folder."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_dir():
        return path
    files = [
        f for f in sorted(path.iterdir()) if f.suffix in SUFFIXES and not f.name.startswith((*TRAINING_STATE, "."))
    ]
    if len(files) != 1:
        found = ", ".join(file.name for file in files[:6]) or "none"
        raise InputError(f"{path} must hold exactly one checkpoint; found: {found}.\nName the file itself.")
    return files[0]


def configs_beside(checkpoint: Path, given: Path, names: tuple[str, ...]) -> Iterator[Path]:
    """The config files beside a checkpoint, and then those beside its folder if the user named the folder."""
    for place in dict.fromkeys([checkpoint, given]):
        stem = place.name if place.is_dir() else place.stem
        for name in names:
            path = place.parent / name.format(stem=stem)
            if path.is_file():
                yield path


@contextmanager
def importable(folder: Path) -> Iterator[None]:
    """Lets a recipe be found in a project's folder, after everything that is installed."""
    entry = str(folder.resolve())
    sys.path.append(entry)
    try:
        yield
    finally:
        sys.path.remove(entry)


def recipe_file(name: str, root: Path) -> Path | None:
    """The file that defines package.module:recipe."""
    try:
        with importable(root):
            spec = find_spec(name.partition(":")[0])
    except (ImportError, ValueError):
        return None
    return Path(spec.origin) if spec and spec.origin and spec.has_location else None
