"""What the drivers of all models share: one artifact's sessions, and the cores to run them on."""

import ctypes
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, TypeVar

from genexport.errors import GenexportError, InputError, first_line
from genexport.runtime.arrays import Arrays
from genexport.runtime.bundle.folder import Bundle
from genexport.runtime.bundle.manifest import Artifact
from genexport.runtime.bundle.signature import Signature
from genexport.runtime.sessions.session import Session

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Driver(ABC):
    """A loaded model. It keeps nothing between calls, so threads and streams can share it."""

    main_graph: ClassVar[str]

    def __init__(
        self, bundle: Bundle, artifact: Artifact, kind: type[Session], device: str, threads: int | None = None
    ) -> None:
        self.config, self.artifact, self.device = bundle.manifest.config, artifact, device
        self.model, self.format, self.precision = bundle.manifest.model, artifact.format, artifact.precision
        self.signatures = artifact.signatures
        self.threads = threads or usable_cores()
        # How many pieces of a batch run side by side.
        self.workers = self.threads if device == "cpu" and kind.sets_threads else 1
        # Read now, so that the folder may change or go; opened at first use.
        self._contents = {name: bundle.read(graph.file) for name, graph in artifact.graphs.items()}
        self._kind, self._lock = kind, threading.Lock()
        self._sessions: dict[tuple[str, int], Session] = {}
        self._pool: ThreadPoolExecutor | None = None
        _DRIVERS.add(self)

    @staticmethod
    @abstractmethod
    def check_manifest(config: Mapping[str, Any], found: Mapping[str, Signature], /) -> None:
        """Raises ValueError unless the config is sound and fits an artifact's signatures. It needs only NumPy."""

    def warm_up(self) -> None:
        """Open the main graph, so that a device that cannot run it is found out at once."""
        self.session(self.main_graph, one_core=not self.is_large(self.main_graph))

    def is_large(self, graph: str) -> bool:
        """Whether the weights outgrow the cache, so that even one row is worth several cores."""
        return len(self._contents[graph]) > 20 * 2**20

    def session(self, graph: str, one_core: bool = False) -> Session:
        key = graph, 1 if one_core and self.workers > 1 else self.threads
        if key in self._sessions:
            return self._sessions[key]
        with self._lock:
            if key not in self._sessions:
                content, signature = self._contents[graph], self.signatures[graph]
                try:
                    self._sessions[key] = self._kind(content, signature, self.device, key[1], self.artifact.details)
                except GenexportError:
                    raise
                except Exception as error:  # each engine has exception types of its own
                    file = self.artifact.graphs[graph].file
                    raise InputError(f"{file} cannot be opened: {first_line(error)}\nExport it again.") from error
            return self._sessions[key]

    def arrays(self, example: object) -> Arrays:
        return Arrays(example, self.device)

    def spread(self, work: Callable[[Item], Result], pieces: Sequence[Item]) -> Iterable[Result]:
        """Do the work on each piece, one piece to a core."""
        if self.workers == 1 or len(pieces) == 1:
            return [work(piece) for piece in pieces]
        with self._lock:
            self._pool = self._pool or ThreadPoolExecutor(self.workers, "genexport")
        return list(self._pool.map(work, pieces))

    def _forget_threads(self) -> None:
        """For a forked child, which has none of its parent's threads."""
        self._lock, self._pool = threading.Lock(), None
        for key, session in list(self._sessions.items()):
            if session.owns_threads:
                # Freeing it would wait for those threads for ever. This reference is never dropped, even at exit.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._sessions.pop(key)))


_DRIVERS: weakref.WeakSet[Driver] = weakref.WeakSet()


def _after_fork() -> None:
    for driver in _DRIVERS:
        driver._forget_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
