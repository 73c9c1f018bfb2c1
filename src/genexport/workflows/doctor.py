"""Which formats and devices work here. Where it is quick, that is found by writing and running a tiny graph."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from genexport.errors import GenexportError, first_line
from genexport.options import flag_of
from genexport.registry import FORMATS, resolve
from genexport.runtime.bundle.signature import BATCH, Port, Range, Signature
from genexport.runtime.sessions.session import Session, SessionInput

SIGNATURE = Signature((Port("x", (BATCH, 4)),), (Port("y", (BATCH, 4)),), {BATCH: Range(1, 1, 4)})
NOT_TRIED = "installed, not tried"


class Finding(NamedTuple):
    format: str
    task: str
    verdict: str


def findings() -> Iterator[Finding]:
    for name, row in FORMATS.items():
        # A format is tried once for each choice of an option, such as which library builds it.
        choices = [{option.name: choice} for option in row.options for choice in option.choices]
        for options in choices or [{}]:
            yield from _try_format(name, options)


def _try_format(format: str, options: dict[str, Any]) -> Iterator[Finding]:
    row = FORMATS[format]
    title = " ".join([format, *(f"{flag_of(name)} {value}" for name, value in options.items())])
    content = None
    details = options
    try:
        content, details = _write(format, options)
        yield Finding(title, "export", "yes" if content else NOT_TRIED)
    except GenexportError as error:
        yield Finding(title, "export", f"no: {error}")
    except ModuleNotFoundError as error:
        yield Finding(title, "export", f"no: {error.name} is not installed (pip install {error.name})")
    for device in row.devices:
        yield Finding(title, f"run on {device}", _run(resolve(row.session), device, content, details))


def _write(format: str, options: dict[str, Any]) -> tuple[bytes | None, dict[str, Any]]:
    """A file that doubles its input, and the details that a manifest would record of it."""
    import torch

    from genexport.exporter.formats.writer import Destination, Target
    from genexport.exporter.graph import Graph

    class Double(torch.nn.Module):
        def forward(self, x: torch.Tensor) -> tuple[torch.Tensor]:
            return (x + x,)

    writer = Target(format, options=options).writer()
    if FORMATS[format].slow_to_write:
        return None, options
    with tempfile.TemporaryDirectory() as folder:
        files = writer.write([Graph("probe", Double(), SIGNATURE)], Destination(Path(folder), "fp32"))
        return Path(folder, files["probe"].file).read_bytes(), writer.details()


def _run(session_type: type[Session], device: str, content: bytes | None, details: dict[str, Any]) -> str:
    if obstacle := session_type.obstacle(device, details):
        return f"no: {obstacle}"
    if content is None:
        return NOT_TRIED
    try:
        session = session_type(SessionInput(content, SIGNATURE, details), device, threads=1)
        y = session.run({"x": np.ones((2, 4), np.float32)})["y"]
    except Exception as error:  # whatever stops it is the finding
        return f"no: {first_line(error)}"
    return "yes" if (y == 2).all() else "no: it computes a wrong result"
