"""A bundle on disk: its manifest, and its files checked against their hashes."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from genexport.errors import InputError, first_line
from genexport.runtime.bundle.manifest import FORMAT_VERSION, MANIFEST, Artifact, Manifest
from genexport.runtime.bundle.value_checks import whole_number

MAX_MANIFEST_BYTES = 2**24


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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


class Bundle:
    """A folder that holds a manifest. Opening it reads no other file."""

    def __init__(self, folder: Path) -> None:
        self.folder, path = folder, folder / MANIFEST
        if not path.is_file():
            cause = f"it has no {MANIFEST}" if folder.is_dir() else "it is not a folder"
            raise InputError(f"{folder} is not a bundle: {cause}.\nMake one with: genexport onnx MODEL CHECKPOINT")
        with reading_manifest(path):
            whole_number(path.stat().st_size, "its size in bytes", 1, MAX_MANIFEST_BYTES)
            data = json.loads(path.read_bytes())
            if whole_number(data["format_version"], "format_version") > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format version {data['format_version']}, and this release reads up to "
                    f"{FORMAT_VERSION}.\nUpgrade genexport."
                )
            self.manifest = manifest = Manifest.from_json(data)
            used = [manifest.weights, *(name for artifact in manifest.artifacts for name in artifact.files)]
            for name in [*used, *manifest.files, *manifest.retired, *filter(None, [manifest.pending])]:
                if PurePosixPath(name).name != name or name in ("", "..") or set(name) & set("\\:\0"):
                    raise InputError(f"{path} names {name!r}, a path that leaves the bundle's folder.")
            if unhashed := [name for name in used if name not in manifest.files]:
                raise InputError(f"{path} has no hash for {unhashed[0]}.\nExport the model again.")

    def path(self, name: str) -> Path:
        if self.manifest.pending and (newer := self.folder / self.manifest.pending / name).exists():
            return newer
        return self.folder / name

    def faults(self, names: Iterable[str] | None = None) -> dict[str, str]:
        """What is wrong with each file that is not as it was written."""
        faults = {}
        for name in self.manifest.files if names is None else names:
            if not self.path(name).is_file():
                faults[name] = "is missing"
            elif sha256(self.path(name)) != self.manifest.files[name]:
                faults[name] = "has changed since it was exported (its SHA-256 differs)"
        return faults

    def require_whole(self) -> None:
        for name, fault in self.faults().items():
            raise InputError(f"{self.folder / name} {fault}.\nCopy the bundle again, or export it again.")

    def read(self, name: str) -> bytes:
        content = self.path(name).read_bytes()
        if hashlib.sha256(content).hexdigest() != self.manifest.files[name]:
            raise InputError(f"{self.folder / name} changed while the bundle was being opened.\nTry again.")
        return content

    def select(self, format: str | None, precision: str | None) -> list[Artifact]:
        artifacts = self.manifest.artifacts
        chosen = [a for a in artifacts if format in (None, a.format) and precision in (None, a.precision)]
        if not chosen:
            wanted, present = " ".join(filter(None, [format, precision])), ", ".join(a.label for a in artifacts)
            raise InputError(f"{self.folder} holds no {wanted} artifact; it holds: {present or 'none'}.")
        return chosen


def find_bundles(folder: Path) -> list[Path]:
    """The folder itself if it is a bundle, or else every bundle below it."""
    if (folder / MANIFEST).exists():
        return [folder]
    return sorted(path.parent for path in folder.rglob(MANIFEST))
