"""Moves a validated artifact into a bundle. Whenever the process dies, the manifest describes a whole bundle."""

import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from genexport.atomic import PARTIAL, clear_abandoned, replacing, write_text
from genexport.errors import InputError
from genexport.runtime.bundle.folder import Bundle
from genexport.runtime.bundle.manifest import MANIFEST, Artifact, Manifest

INCOMING = f"{PARTIAL}incoming-"
DESKTOP_LITTER = (".DS_Store", "Thumbs.db")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One writer at a time. The lock leaves nothing in the folder, and ends with the process."""
    if sys.platform == "win32":
        from filelock import FileLock

        with FileLock(Path(tempfile.gettempdir(), f"genexport-{sha256(bytes(folder.resolve())).hexdigest()}.lock")):
            yield
    else:
        import fcntl

        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)


def difference(old: Manifest, new: Manifest) -> str | None:
    if old.model != new.model or old.files[old.weights] != new.files[new.weights]:
        return "other weights"
    changed = [key for key in old.config | new.config if old.config.get(key) != new.config.get(key)]
    return f"another config ({', '.join(changed)})" if changed else None


def check_destination(folder: Path, new: Manifest, force: bool) -> Manifest | None:
    """The bundle that is there now, if any. Raises if the new one may not go there."""
    if not folder.exists():
        return None
    if not folder.is_dir():
        raise InputError(f"{folder} is a file, but a bundle is a folder.\nChoose another with -o.")
    old = Bundle(folder).manifest if (folder / MANIFEST).exists() else None
    ours = {MANIFEST, *old.files, *old.retired} if old else set()
    names = (path.name for path in folder.iterdir())
    foreign = sorted(name for name in names if name not in (*ours, *DESKTOP_LITTER) and not name.startswith(PARTIAL))
    differs = difference(old, new) if old else None
    if blocking := [name for name in foreign if old is None or differs or name in new.files]:
        raise InputError(
            f"{folder} holds files that are not part of a bundle ({', '.join(blocking[:3])}), so it is never replaced."
            f"\nChoose another folder with -o."
        )
    if differs and not force:
        raise InputError(f"{folder} holds a bundle of {differs}.\nReplace it with --force, or choose another with -o.")
    return old


def publish(staged: Bundle, folder: Path, force: bool) -> None:
    new = staged.manifest
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        old = check_destination(folder, new, force)
        _settle(folder)
        labels = {artifact.label for artifact in new.artifacts}
        kept = [a for a in old.artifacts if a.label not in labels] if old and not difference(old, new) else []
        files = {name: old.files[name] for artifact in kept for name in artifact.files if old} | new.files
        artifacts = sorted(kept + new.artifacts, key=lambda artifact: artifact.label)
        retired = [name for name in old.files if name not in files] if old else []
        incoming = INCOMING + secrets.token_hex(4)
        try:
            for name in new.files:
                with replacing(folder / incoming / name) as file, staged.path(name).open("rb") as source:
                    shutil.copyfileobj(source, file)
            merged = replace(new, files=dict(sorted(files.items())), artifacts=artifacts)
            # The new bundle exists from this line on.
            write_text(folder / MANIFEST, replace(merged, pending=incoming, retired=retired).to_json())
        finally:
            _settle(folder)


def _settle(folder: Path) -> None:
    """Finish the replacement that the manifest records, and clear away any that it does not."""
    manifest = Bundle(folder).manifest if (folder / MANIFEST).exists() else None
    if manifest and (manifest.pending or manifest.retired):
        for name in manifest.files:
            if manifest.pending and (newer := folder / manifest.pending / name).exists():
                newer.replace(folder / name)
        for name in manifest.retired:
            (folder / name).unlink(missing_ok=True)
        write_text(folder / MANIFEST, replace(manifest, pending=None, retired=[]).to_json())
    for abandoned in folder.glob(f"{INCOMING}*"):
        shutil.rmtree(abandoned)
    clear_abandoned(folder)


def update_record(seen: Bundle, label: str, change: Callable[[Artifact], dict[str, Any]]) -> None:
    """Change an artifact's validation record, unless the artifact has been replaced since the bundle was opened."""
    with locked(seen.folder):
        manifest = Bundle(seen.folder).manifest
        for artifact in manifest.artifacts:
            same_files = all(manifest.files[name] == seen.manifest.files.get(name) for name in artifact.files)
            if artifact.label == label and same_files and not difference(seen.manifest, manifest):
                artifact.validation = change(artifact)
                write_text(seen.folder / MANIFEST, manifest.to_json())


def withdraw(folder: Path, unwanted: Callable[[Artifact], bool]) -> list[str]:
    """Remove some artifacts, and the bundle with the last of them. Returns their labels."""
    with locked(folder):
        _settle(folder)
        old = Bundle(folder).manifest
        gone = [artifact for artifact in old.artifacts if unwanted(artifact)]
        kept = [artifact for artifact in old.artifacts if artifact not in gone]
        if gone:
            needed = {old.weights, *(name for artifact in kept for name in artifact.files)}
            files = {name: digest for name, digest in old.files.items() if name in needed}
            retired = [name for name in old.files if name not in needed]
            write_text(folder / MANIFEST, replace(old, files=files, artifacts=kept, retired=retired).to_json())
            _settle(folder)
        if gone and not kept:
            (folder / old.weights).unlink(missing_ok=True)
            (folder / MANIFEST).unlink()
            with suppress(OSError):  # it also holds files of the user's
                folder.rmdir()
    return [artifact.label for artifact in gone]
