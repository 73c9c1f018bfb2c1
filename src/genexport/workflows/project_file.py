"""Reads genexport.toml."""

import difflib
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args, get_origin

from genexport.atomic import real_path
from genexport.errors import InputError
from genexport.registry import DEFAULT_MAX_BATCH, FORMATS, one_of
from genexport.runtime.bundle.manifest import PRECISIONS

PROJECT_FILE = "genexport.toml"
REQUIRED = ("name", "model", "checkpoint", "formats")
KEY_TYPES: dict[str, Any] = {
    **dict.fromkeys(("name", "model", "checkpoint", "config", "preset", "head", "key", "library"), str),
    **dict.fromkeys(("formats", "precisions"), list[str]),
    "max_batch": int,
    "set": dict,
}
TYPE_NAMES = {str: "text in quotes", list[str]: "a list of names", int: "a whole number", dict: "a table"}


@dataclass(frozen=True)
class Entry:
    """One [[bundle]]. Its paths are relative to `root`, the folder of the file."""

    project: Path
    name: str
    model: str
    checkpoint: str
    formats: list[str]
    precisions: list[str] = field(default_factory=lambda: ["fp32"])
    config: str | None = None
    preset: str | None = None
    head: str | None = None
    key: str | None = None
    library: str | None = None
    max_batch: int = DEFAULT_MAX_BATCH
    set: dict[str, Any] = field(default_factory=dict)

    @property
    def root(self) -> Path:
        return self.project.parent

    @property
    def folder(self) -> Path:
        return self.root / "artifacts" / self.name


def read_project(path: Path) -> list[Entry]:
    if not path.is_file():
        raise InputError(f"{path} does not exist. It lists the bundles to build, each as a [[bundle]] table.")
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text.\nSave it again as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    tables = content.get("bundle")
    if content.keys() != {"bundle"} or not _is(tables, list[dict]):  # type: ignore[type-arg]
        raise InputError(
            f"{path} must hold [[bundle]] tables and nothing else; it has: {', '.join(content) or 'nothing'}."
        )
    entries: dict[str, Entry] = {}
    for number, table in enumerate(content["bundle"], start=1):
        try:
            entry = _entry(path, table)
            if entries.setdefault(entry.name.casefold(), entry) is not entry:
                raise InputError(f"The name {entry.name!r} is used twice.")
        except InputError as error:
            raise InputError(f"{path}, bundle {number}: {error}") from error
    return list(entries.values())


def _is(value: Any, kind: Any) -> bool:
    if get_origin(kind) is list:
        return isinstance(value, list) and bool(value) and all(type(item) is get_args(kind)[0] for item in value)
    return type(value) is kind


def _entry(project: Path, table: dict[str, Any]) -> Entry:
    for key, value in table.items():
        if key not in KEY_TYPES:
            close = difflib.get_close_matches(key.lower(), KEY_TYPES, n=1)
            raise InputError(f"There is no key {key!r}." + (f" Did you mean {close[0]}?" if close else ""))
        if not _is(value, KEY_TYPES[key]):
            raise InputError(f"{key} is {value!r}, but must be {TYPE_NAMES[KEY_TYPES[key]]}.")
    if missing := [key for key in REQUIRED if key not in table]:
        raise InputError(f"It needs {' and '.join(missing)}.")
    entry = Entry(project, **table)
    if not entry.name or entry.name.startswith(".") or set(entry.name) & set("/\\:") or not entry.name.isprintable():
        raise InputError(f"The name {entry.name!r} must be a plain folder name.")
    for values, choices, what in ((entry.formats, FORMATS, "format"), (entry.precisions, PRECISIONS, "precision")):
        for value in values:
            one_of(value, choices, what)
    return entry


def recipe_for(bundle: Path) -> str | None:
    """The recipe that the current folder's genexport.toml gives for this bundle. The bundle itself has no say."""
    from genexport.runtime.bundle.folder import Bundle

    if Bundle(bundle).manifest.model != "recipe" or not Path(PROJECT_FILE).is_file():
        return None
    return next((e.model for e in read_project(Path(PROJECT_FILE)) if real_path(e.folder) == real_path(bundle)), None)
