"""Which formats and devices work here. Where it is quick, that is found by writing and running a tiny graph."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from genexport.errors import GenexportError, first_line
from genexport.registry import FORMATS, resolve
from genexport.runtime.bundle.signature import BATCH, Port, Range, Signature

SIGNATURE = Signature((Port("x", (BATCH, 4)),), (Port("y", (BATCH, 4)),), {BATCH: Range(1, 1, 4)})


def _write(format: str, library: str | None) -> tuple[bytes | None, dict[str, Any]]:
    import torch

    from genexport.exporter.graph import Graph
    from genexport.workflows.export import Target

    class Double(torch.nn.Module):
        def forward(self, x: torch.Tensor) -> tuple[torch.Tensor]:
            return (x + x,)

    writer = Target(format, library=library).writer()
    if format == "aoti":  # compiling takes too long
        return None, {}
    with tempfile.TemporaryDirectory() as folder:
        file = writer.write(Graph("probe", Double(), SIGNATURE), Path(folder), "probe").file
        return Path(folder, file).read_bytes(), writer.details()


def _run(format: str, device: str, content: bytes | None, details: dict[str, Any]) -> str:
    kind = resolve(FORMATS[format].session)
    if obstacle := kind.obstacle(device, details):
        return f"no: {obstacle}"
    if content is None:
        return "installed, not tried"
    try:
        y = kind(content, SIGNATURE, device, 1, details).run({"x": np.ones((2, 4), np.float32)})["y"]
    except Exception as error:  # whatever stops it is the finding
        return f"no: {first_line(error)}"
    return "yes" if (y == 2).all() else "no: it computes a wrong result"


def findings() -> Iterator[tuple[str, str, str]]:
    """(format, task, verdict)"""
    for format in FORMATS:
        for library in ("tensorrt", "rtx") if format == "tensorrt" else (None,):
            name, content, details = f"{format} --library {library}" if library else format, None, {"library": library}
            try:
                content, details = _write(format, library)
                yield name, "export", "yes" if content else "installed, not tried"
            except GenexportError as error:
                yield name, "export", f"no: {error}"
            except ModuleNotFoundError as error:
                yield name, "export", f"no: {error.name} is not installed (pip install {error.name})"
            for device in ("cuda",) if library else ("cpu", "cuda"):
                yield name, f"run on {device}", _run(format, device, content, details)
