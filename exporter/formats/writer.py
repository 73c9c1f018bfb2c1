"""What every format's writer does."""

import logging
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar

import torch

from genexport.errors import GenexportError, InputError, first_line
from genexport.exporter.graph import Capabilities, Graph, Plan
from genexport.exporter.source_lines import users_line_of
from genexport.runtime.bundle.manifest import PRECISIONS, GraphFile
from genexport.text import Tell
from genexport.version import __version__


@dataclass(frozen=True)
class WriterOptions:
    precision: str
    max_batch: int
    library: str | None
    device: str | None
    progress: Tell


@contextmanager
def quiet_torch(graph: Graph, format: str) -> Iterator[None]:
    """Silences PyTorch's exporters, whose warnings validation supersedes, and turns their failures into ours."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            yield
    except (OSError, GenexportError):
        raise
    except Exception as error:  # a user's module can fail in any way
        place = f", at {line}" if (line := users_line_of(error)) else ""
        raise InputError(
            f"PyTorch cannot convert the {graph.name} graph to {format}{place}: {first_line(error)}"
        ) from error
    finally:
        logging.disable(before)


class Writer(ABC):
    precisions: ClassVar[tuple[str, ...]] = PRECISIONS
    libraries: ClassVar[tuple[str, ...]] = ("torch",)  # those whose version can change the files

    def __init__(self, options: WriterOptions) -> None:
        self.options = options

    def plan(self) -> Plan:
        return Plan(self.options.precision, self.options.max_batch, self.capabilities())

    @abstractmethod
    def capabilities(self) -> Capabilities: ...

    @abstractmethod
    def write(self, graph: Graph, folder: Path, stem: str) -> GraphFile: ...

    def versions(self) -> dict[str, str]:
        return {"genexport": __version__} | {name: version(name) for name in self.libraries}

    def details(self) -> dict[str, Any]:
        """What the manifest records beside the files, once they are written."""
        return {}

    def announcement(self) -> str | None:
        """A choice that the writer made, for the user to know."""
        return None
