"""Builds everything in genexport.toml. With nothing to do it imports no torch."""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING

from genexport.atomic import PARTIAL, write_text
from genexport.errors import GenexportError, InputError
from genexport.project import Entry
from genexport.reference.locating import checkpoint_file, recipe_file, sidecars
from genexport.registry import identify
from genexport.runtime.bundle import MANIFEST, Bundle, sha256
from genexport.text import Tell
from genexport.validation.outcome import Outcome
from genexport.validation.report import Check, Report, Status
from genexport.version import __version__

if TYPE_CHECKING:
    from genexport.exporting import Export

LIBRARIES = ("numpy", "torch", "timm", "onnx", "onnxscript", "onnxruntime", "onnxruntime-gpu", "safetensors")
ENGINE_LIBRARIES = ("tensorrt", "tensorrt-cu12", "tensorrt-cu13", "tensorrt-rtx-cu12", "tensorrt-rtx-cu13")
REMEMBERED_SIZE = 2**27  # the hash of a larger checkpoint is kept until the file changes


def _versions(names: tuple[str, ...]) -> dict[str, str]:
    versions = {"genexport": __version__}
    for name in names:
        with contextlib.suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def _content_hash(path: Path, notes: Path) -> str:
    stat = path.stat()
    if stat.st_size < REMEMBERED_SIZE:
        return sha256(path)
    identity = f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} "
    note = notes / f"{PARTIAL}hashes" / hashlib.sha256(bytes(path.resolve())).hexdigest()
    if not (note.exists() and note.read_text().startswith(identity)):
        write_text(note, identity + sha256(path))
    return note.read_text().removeprefix(identity)


def _checkpoint(entry: Entry) -> str:
    path = entry.root / entry.checkpoint
    return entry.checkpoint if entry.model == "timm" and not path.exists() else str(path)


def _input_hashes(entry: Entry) -> list[str]:
    files, given = [], entry.root / entry.checkpoint
    if entry.model != "timm" or given.exists():
        files += [file := checkpoint_file(given), *([] if entry.config or entry.preset else sidecars(file, given))]
    files += [entry.root / entry.config] if entry.config else []
    if recipe := identify(entry.model)[1]:
        files += filter(None, [recipe_file(recipe, entry.root)])
    return [_content_hash(file, entry.folder.parent) for file in files] or [entry.checkpoint]


def _key(entry: Entry, hashes: list[str], format: str, precision: str) -> str:
    """Changes with anything that can change the artifact, and not with where the files are."""
    options = {
        key: value for key, value in asdict(entry).items() if key in ("model", "preset", "head", "set", "max_batch")
    }
    engine = format == "tensorrt"
    parts = [
        hashes,
        options,
        format,
        precision,
        engine and entry.library,
        _versions(LIBRARIES + ENGINE_LIBRARIES * engine),
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def _already_built(entry: Entry, label: str, key: str) -> Report | None:
    try:
        bundle = Bundle(entry.folder)
    except InputError:
        return None
    artifact = next((a for a in bundle.manifest.artifacts if a.details.get("build_key") == key), None)
    if artifact is None or bundle.faults([bundle.manifest.weights, *artifact.files]):
        return None
    checks = [Check.of(label, "up to date", Outcome(True, "built from the same inputs, and unchanged since"))]
    for name, status in artifact.validation["checks"].items():
        if status == Status.NOT_RUN:
            checks.append(Check(label, name, Status.NOT_RUN, Outcome(False, "not run when it was built")))
    return Report(str(entry.folder), bundle.manifest.model, "", checks)


def _open(entry: Entry, tell: Tell, progress: Tell) -> "Export":
    from genexport.exporting import Export
    from genexport.reference.loading import Source

    config = entry.root / entry.config if entry.config else None
    source = Source(_checkpoint(entry), config, entry.preset, entry.set, entry.head, entry.root)
    return Export(entry.model, source, tell, progress)


def build_entry(entry: Entry, tell: Tell, progress: Tell) -> Iterator[tuple[Report, int]]:
    """A report and an exit status for each format and precision. One that fails does not stop the rest."""
    job, hashes = None, None
    for format, precision in itertools.product(entry.formats, entry.precisions):
        label = f"{format} {precision}"
        try:
            hashes = hashes or _input_hashes(entry)
            key = _key(entry, hashes, format, precision)
            if (report := _already_built(entry, label, key)) is None:
                from genexport.exporting import Target

                job = job or _open(entry, lambda text: tell(f"{entry.name}: {text}"), progress)
                report = job.add(Target(format, precision, entry.library, entry.max_batch), entry.folder, True, key)
        except (GenexportError, OSError) as error:
            yield Report.of_error(str(entry.folder), "export", error, label), getattr(error, "exit_status", 2)
        else:
            yield report, 0


def checksums(entries: list[Entry]) -> str:
    """For `sha256sum -c`, from the folder that holds the bundles."""
    lines = []
    for entry in entries:
        files = Bundle(entry.folder).manifest.files | {MANIFEST: sha256(entry.folder / MANIFEST)}
        lines += [f"{digest}  {entry.name}/{name}\n" for name, digest in sorted(files.items())]
    return "".join(lines)
