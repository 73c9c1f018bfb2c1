"""NVIDIA's two libraries. They share an API, but not their engines."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from genexport.errors import UnavailableError, first_line
from genexport.runtime.sessions.cuda import Cuda


@dataclass(frozen=True)
class Library:
    name: str
    title: str
    module: str
    extra: str
    times_kernels: bool  # on the GPU at hand, while building; TensorRT-RTX compiles when an engine is loaded

    def missing(self) -> str | None:
        if find_spec(self.module):
            return None
        return f"{self.title} is not installed (in genexport's folder: pip install '.[{self.extra}]')"

    def load(self) -> Any:
        try:
            return import_module(self.module)
        except (ImportError, OSError) as error:
            raise UnavailableError(f"{self.title} cannot be loaded: {first_line(error)}") from error

    def target_gpus(self) -> str:
        return Cuda().describe_gpu() if self.times_kernels else "RTX GPUs from Ampere on"

    @cache  # noqa: B019 - the library keeps the first logger that it is given, for the life of the process
    def logger(self) -> Any:
        base = self.load().ILogger

        class Logger(base):  # type: ignore[misc, valid-type]
            def __init__(self) -> None:
                base.__init__(self)
                self.errors: list[str] = []

            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(base.Severity.ERROR):
                    self.errors[:] = [*self.errors[-19:], message]

        return Logger()


LIBRARIES = {
    "tensorrt": Library("tensorrt", "TensorRT", "tensorrt", "tensorrt", times_kernels=True),
    "rtx": Library("rtx", "TensorRT-RTX", "tensorrt_rtx", "tensorrt-rtx", times_kernels=False),
}


def variant_of(details: Mapping[str, Any]) -> str:
    """rtx, whose engines suit any RTX GPU; or such as tensorrt-nvidia-h100-sm_90."""
    library = LIBRARIES[details["library"]]
    if not library.times_kernels:
        return library.name
    return "-".join([library.name, *details["target_gpus"].split()])
