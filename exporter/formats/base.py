"""What every format's writer does."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar

from genexport.exporter.graph import Graph, Plan
from genexport.runtime.bundle import PRECISIONS, GraphFile
from genexport.version import __version__


@dataclass(frozen=True)
class WriterOptions:
    precision: str
    max_batch: int
    library: str | None
    progress: Callable[[str], object]


class Writer(ABC):
    precisions: ClassVar[tuple[str, ...]] = PRECISIONS
    libraries: ClassVar[tuple[str, ...]] = ("torch",)  # those whose version can change the files

    def __init__(self, options: WriterOptions) -> None:
        self.options = options

    @abstractmethod
    def plan(self) -> Plan: ...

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
