"""Writes files so that a final name never holds half of one. Like errors.py, any part may use it."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from genexport.errors import InputError

PARTIAL = ".genexport-"  # starts the name of everything that is still being written


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary name to write to. It becomes `path` if the block ends well, and is removed if not."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; a file name is needed.")
    if path.exists() and not path.is_file():  # a device or a pipe, which must not be replaced
        yield path
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{PARTIAL}{secrets.token_hex(6)}.part")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")
