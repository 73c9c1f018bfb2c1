"""A bundle on disk: its manifest, and its files checked against their hashes."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from genexport.errors import InputError, first_line
from genexport.runtime.bundle.held_file import HeldFile, sha256
from genexport.runtime.bundle.manifest import FORMAT_VERSION, MANIFEST, Artifact, Manifest
from genexport.runtime.bundle.migration import from_format_1
from genexport.runtime.bundle.value_checks import whole_number

MAX_MANIFEST_BYTES = 2**24
MISSING = "is missing"
CHANGED = "has changed since it was exported (its SHA-256 differs)"


@contextmanager
def reading_manifest(path: Path) -> Iterator[None]:
    """Turns whatever a damaged or edited manifest makes the block raise into one error that names the file."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"{path} is not a genexport manifest as written: {cause}.\nExport the model again.") from error


def _read_manifest(path: Path) -> Manifest:
    whole_number(path.stat().st_size, "its size in bytes", 1, MAX_MANIFEST_BYTES)
    data = json.loads(path.read_bytes())
    version = whole_number(data["format_version"], "format_version")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}.\nUpgrade genexport."
        )
    manifest = Manifest.from_json(from_format_1(data) if version == 1 else data)

    used = [manifest.weights, *(name for artifact in manifest.artifacts for name in artifact.files)]
    named = [*used, *manifest.files, *manifest.retired]
    if manifest.pending:
        named.append(manifest.pending)
    for name in named:
        if PurePosixPath(name).name != name or name in ("", "..") or set(name) & set("\\:\0"):
            raise InputError(f"{path} names {name!r}, a path that leaves the bundle's folder.")
    for name in used:
        if name not in manifest.files:
            raise InputError(f"{path} has no hash for {name}.\nExport the model again.")
    return manifest


class Bundle:
    """A folder that holds a manifest. Opening it reads no other file."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        path = folder / MANIFEST
        if not path.is_file():
            cause = f"it has no {MANIFEST}" if folder.is_dir() else "it is not a folder"
            raise InputError(f"{folder} is not a bundle: {cause}.\nMake one with: genexport onnx MODEL CHECKPOINT")
        with reading_manifest(path):
            self.manifest = _read_manifest(path)

    def path(self, name: str) -> Path:
        if self.manifest.pending:
            newer = self.folder / self.manifest.pending / name
            if newer.exists():
                return newer
        return self.folder / name

    def faults(self, names: Iterable[str] | None = None) -> dict[str, str]:
        """What is wrong with each file that is not as it was written. By default all files are checked."""
        if names is None:
            names = self.manifest.files
        faults = {}
        for name in names:
            if not self.path(name).is_file():
                faults[name] = MISSING
            elif sha256(self.path(name)) != self.manifest.files[name]:
                faults[name] = CHANGED
        return faults

    def require_whole(self) -> None:
        for name, fault in self.faults().items():
            raise self._damaged(name, fault)

    def hold(self, name: str) -> HeldFile:
        """Open one file, and check it against its hash."""
        if not self.path(name).is_file():
            raise self._damaged(name, MISSING)
        file = HeldFile(self.path(name))
        if file.digest != self.manifest.files[name]:
            raise self._damaged(name, CHANGED)
        return file

    def select(self, format: str | None, precision: str | None) -> list[Artifact]:
        artifacts = self.manifest.artifacts
        chosen = [a for a in artifacts if format in (None, a.format) and precision in (None, a.precision)]
        if not chosen:
            wanted = " ".join(filter(None, [format, precision]))
            present = ", ".join(map(self.manifest.label, artifacts))
            raise InputError(f"{self.folder} holds no {wanted} artifact; it holds: {present or 'none'}.")
        return chosen

    def _damaged(self, name: str, fault: str) -> InputError:
        return InputError(f"{self.folder / name} {fault}.\nCopy the bundle again, or export it again.")


def find_bundles(folder: Path) -> list[Path]:
    """The folder itself if it is a bundle, or else every bundle below it."""
    if (folder / MANIFEST).exists():
        return [folder]
    return sorted(path.parent for path in folder.rglob(MANIFEST))
