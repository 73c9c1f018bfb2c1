"""The one rule for what a command's output may replace. Commands apply it before they do any work.

An output never replaces an input, part of a bundle, or a file of another kind. A name that genexport derived never
replaces a file that genexport did not write, unless `--force` is given.
"""

import stat
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from genexport.atomic import clear_abandoned, real_path
from genexport.errors import InputError
from genexport.runtime.bundle.folder import Bundle
from genexport.runtime.bundle.manifest import MANIFEST
from genexport.runtime.files.kinds import Kind


class Output(NamedTuple):
    path: Path
    kind: Kind
    derived: bool = False  # the user did not type this name


def prepare_outputs(outputs: Sequence[Output], inputs: Iterable[Path] = (), force: bool = False) -> None:
    """Raise if any output would lose a file, and otherwise clear what killed runs left in their folders."""
    read = {_identity(path) for path in inputs if path.exists()}
    written: set[Path] = set()
    for output in outputs:
        try:
            status = output.path.stat()
        except FileNotFoundError:
            status = None
        if status and stat.S_ISDIR(status.st_mode):
            raise InputError(f"{output.path} is a folder; a file name is needed.")
        if status and not stat.S_ISREG(status.st_mode):  # a device or a pipe is written to, and never replaced
            continue
        target = real_path(output.path)
        if target in written:
            raise InputError(f"Two outputs would both be written to {output.path}.\nGive each its own name.")
        written.add(target)
        if status and _identity(target) in read:
            raise InputError(f"{output.path} is an input, and would be overwritten.\nChoose another output.")
        if status and status.st_size:  # scripts make empty files to write to, with mktemp
            _require_replaceable(output, target, force)
    for folder in {path.parent for path in written}:
        clear_abandoned(folder)


def _identity(path: Path) -> tuple[int, int]:
    """The same for every name of one file."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _require_replaceable(output: Output, target: Path, force: bool) -> None:
    if _is_part_of_a_bundle(target):
        raise InputError(f"{output.path} is part of a bundle, so it is never replaced.\nChoose another output.")
    if not output.kind.describes(target):
        raise InputError(
            f"{output.path} exists and is not {output.kind.name}, so it is never replaced.\n"
            f"Choose another output, or move that file."
        )
    if output.derived and not force and not output.kind.was_written_by_us(target):
        raise InputError(
            f"{output.path} exists, and genexport did not write it.\nChoose another output, or replace it with --force."
        )


def _is_part_of_a_bundle(path: Path) -> bool:
    try:
        return path.name in (MANIFEST, *Bundle(path.parent).manifest.files)
    except InputError:
        return False
