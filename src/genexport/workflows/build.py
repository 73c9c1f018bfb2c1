"""Builds everything in genexport.toml. With nothing to do it imports no torch."""

import contextlib
import hashlib
import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING

from genexport.atomic import PARTIAL, real_path, write_text
from genexport.errors import GenexportError, InputError
from genexport.reference.checkpoints.locating import TIMM_SIDECARS, checkpoint_file, sidecars
from genexport.registry import identify
from genexport.runtime.bundle.folder import Bundle, sha256
from genexport.runtime.bundle.manifest import MANIFEST
from genexport.runtime.load import open_bundle
from genexport.text import Tell
from genexport.validation.checks.outcome import Outcome
from genexport.validation.reports.report import Check, Report, Status
from genexport.version import __version__
from genexport.workflows import recipe_dependencies
from genexport.workflows.project_file import Entry
from genexport.workflows.publish import withdraw

if TYPE_CHECKING:
    from genexport.workflows.export import Export

LIBRARIES = ("numpy", "torch", "timm", "onnx", "onnxscript", "onnxruntime", "onnxruntime-gpu", "safetensors")
ENGINE_LIBRARIES = ("tensorrt", "tensorrt-cu12", "tensorrt-cu13", "tensorrt-rtx-cu12", "tensorrt-rtx-cu13")
OPTIONS = ("preset", "head", "key", "set", "max_batch")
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


def input_files(entry: Entry) -> list[Path]:
    """The checkpoint and its config."""
    files, given = [], entry.root / entry.checkpoint
    if entry.model != "timm" or given.exists():
        files.append(file := checkpoint_file(given))
        if entry.model == "timm":
            files += sidecars(file, given, TIMM_SIDECARS)
        elif not (entry.config or entry.preset):
            files += sidecars(file, given)
    return [*files, entry.root / entry.config] if entry.config else files


def _dependency_note(entry: Entry) -> Path:
    """Lists the files that a recipe imported or read. The manifest cannot: it holds no path of this machine."""
    return entry.folder.parent / f"{PARTIAL}dependencies" / f"{entry.name}.json"


def _note_dependencies(entry: Entry, files: set[Path]) -> None:
    """Those in the project are relative to it, so that the project can move."""
    root, inputs = real_path(entry.root), {real_path(path) for path in input_files(entry)}
    others = (path for path in files if real_path(path) not in inputs)
    names = [os.fspath(path.relative_to(root) if path.is_relative_to(root) else path) for path in others]
    write_text(_dependency_note(entry), json.dumps(sorted(names), indent=1))


def _input_hashes(entry: Entry) -> list[str]:
    files = input_files(entry)
    with contextlib.suppress(OSError, ValueError, TypeError):  # without the note the key differs, so it is rebuilt
        files += [entry.root / name for name in json.loads(_dependency_note(entry).read_bytes())]
    hashes = [_content_hash(file, entry.folder.parent) if file.is_file() else "missing" for file in files]
    return hashes or [entry.checkpoint]


def _key(entry: Entry, hashes: list[str], format: str, precision: str) -> str:
    """Changes with anything that can change the artifact, and not with where the files are."""
    options = {name: value for name, value in asdict(entry).items() if name in OPTIONS}
    engine = format == "tensorrt"
    parts = [
        hashes,
        identify(entry.model),
        options,
        format,
        precision,
        engine and entry.library,
        _versions(LIBRARIES + ENGINE_LIBRARIES * engine),
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def _already_built(entry: Entry, label: str, key: str, tell: Tell) -> Report | None:
    try:
        bundle = open_bundle(entry.folder)
    except InputError:
        return None
    artifact = next((a for a in bundle.manifest.artifacts if a.details.get("build_key") == key), None)
    if artifact is None or bundle.faults([bundle.manifest.weights, *artifact.files]):
        return None
    if artifact.failures:
        tell(f"{label} failed a check ({', '.join(artifact.failures)}), so it is built again")
        return None
    checks = [Check.of(label, "up to date", Outcome(True, "built from the same inputs, and unchanged since"))]
    for name, status in artifact.validation.get("checks", {}).items():
        if status == Status.NOT_RUN:
            checks.append(Check(label, name, Status.NOT_RUN, Outcome(False, "not run when it was built")))
    return Report(str(entry.folder), bundle.manifest.model, "", checks)


def _open(entry: Entry, tell: Tell, progress: Tell) -> "Export":
    from genexport.reference.checkpoints.loader import Source
    from genexport.workflows.export import Export

    config = entry.root / entry.config if entry.config else None
    source = Source(_checkpoint(entry), config, entry.preset, entry.set, entry.head, entry.root, entry.key)
    if identify(entry.model)[1] is None:
        return Export(entry.model, source, tell, progress)
    with recipe_dependencies.watching(files := set[Path]()):
        job = Export(entry.model, source, tell, progress)
    _note_dependencies(entry, files)
    return job


def build_entry(entry: Entry, force: bool, tell: Tell, progress: Tell) -> Iterator[tuple[Report, int]]:
    """A report and an exit status for each format and precision. One that fails does not stop the rest."""
    job, hashes, current = None, None, set[str]()
    with recipe_dependencies.forgetting_users_modules():
        for format, precision in itertools.product(entry.formats, entry.precisions):
            label = f"{format} {precision}"
            try:
                hashes = hashes or _input_hashes(entry)
                report = None if force else _already_built(entry, label, _key(entry, hashes, format, precision), tell)
                if report is None:
                    from genexport.workflows.export import Target

                    if job is None:
                        job = _open(entry, tell, progress)
                        hashes = _input_hashes(entry)  # with the dependencies that the recipe has now
                    details = {
                        "build_key": _key(entry, hashes, format, precision),
                        "built_from": [entry.project.name, entry.name],
                    }
                    target = Target(format, precision, entry.library, entry.max_batch)
                    report = job.add(target, entry.folder, force=True, forget_failures=force, details=details)
            except (GenexportError, OSError) as error:
                yield Report.of_error(str(entry.folder), "export", error, label), getattr(error, "exit_status", 2)
            else:
                current.add(label)
                yield report, 0
    # If nothing could be built, the earlier bundle stays whole. Otherwise no older artifact stays beside a current one.
    if current:
        for label in withdraw(entry.folder, lambda artifact: artifact.label not in current):
            tell(f"removed {label}, which is not listed or not current")


def remove_unlisted(entries: list[Entry]) -> Iterator[Path]:
    """Remove the bundles that this project file once built and no longer lists, and yield their folders."""
    in_use = [real_path(path) for entry in entries for path in (entry.folder, entry.root / entry.checkpoint)]
    for manifest in sorted(entries[0].folder.parent.glob(f"*/{MANIFEST}")):
        folder = manifest.parent
        if not folder.is_symlink() and not any(path.is_relative_to(real_path(folder)) for path in in_use):
            with contextlib.suppress(InputError):
                artifacts = Bundle(folder).manifest.artifacts
                # A copy under another name is the user's, and so is a bundle that they have added to.
                origin = [entries[0].project.name, folder.name]
                if artifacts and all(artifact.details.get("built_from") == origin for artifact in artifacts):
                    withdraw(folder, lambda artifact: True)
                    yield folder


def checksums(entries: list[Entry]) -> str:
    """For `sha256sum -c`, from the folder that holds the bundles."""
    lines = []
    for entry in entries:
        files = Bundle(entry.folder).manifest.files | {MANIFEST: sha256(entry.folder / MANIFEST)}
        lines += [f"{digest}  {entry.name}/{name}\n" for name, digest in sorted(files.items())]
    return "".join(lines)
