"""The few CUDA calls that a session without torch needs, each with its return code checked."""

import math
import weakref
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from genexport.errors import UnavailableError


class DeviceArray:
    """Contiguous device memory, freed with its last reference."""

    def __init__(self, cuda: "Cuda", shape: tuple[int, ...], dtype: str) -> None:
        self.shape = shape
        self.address = int(cuda.call("cudaMalloc", max(math.prod(shape), 1) * np.dtype(dtype).itemsize))
        weakref.finalize(self, cuda.call, "cudaFree", self.address).atexit = False


class CapturedGraph:
    def __init__(self, cuda: "Cuda", stream: int, enqueue: Callable[[], None]) -> None:
        self.cuda = cuda
        self.stream = stream
        cuda.call("cudaStreamBeginCapture", stream, cuda.api.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal)
        try:
            enqueue()
        finally:
            graph = cuda.call("cudaStreamEndCapture", stream)
        self.executable = cuda.call("cudaGraphInstantiate", graph, 0)
        cuda.call("cudaGraphDestroy", graph)
        weakref.finalize(self, cuda.call, "cudaGraphExecDestroy", self.executable).atexit = False

    def launch(self) -> None:
        self.cuda.call("cudaGraphLaunch", self.executable, self.stream)


class Cuda:
    def __init__(self, api: Any = None) -> None:
        try:
            self.api = api or import_module("cuda.bindings.runtime")
        except ImportError as error:
            raise UnavailableError("cuda-python is not installed (pip install cuda-python)") from error

    def call(self, function: str, *arguments: Any) -> Any:
        status, *results = getattr(self.api, function)(*arguments)
        if int(status):
            raise UnavailableError(f"CUDA failed in {function}: {getattr(status, 'name', status)}")
        return results[0] if results else None

    def describe_gpu(self) -> str:
        properties = self.call("cudaGetDeviceProperties", self.call("cudaGetDevice"))
        return f"{properties.name.decode()} (sm_{properties.major}{properties.minor})"

    def new_stream(self, owner: object) -> int:
        stream = int(self.call("cudaStreamCreateWithFlags", self.api.cudaStreamNonBlocking))
        weakref.finalize(owner, self.call, "cudaStreamDestroy", stream).atexit = False
        return stream

    def copy(self, stream: int, to: int, source: int, size: int) -> None:
        self.call("cudaMemcpyAsync", to, source, size, self.api.cudaMemcpyKind.cudaMemcpyDefault, stream)

    def copy_rows(self, stream: int, to: tuple[int, int], source: tuple[int, int], width: int, rows: int) -> None:
        """`rows` runs of `width` bytes. Each side is an address and the distance between its runs."""
        has_no_gaps = rows == 1 or (to[1] == width and source[1] == width)
        if has_no_gaps:
            self.copy(stream, to[0], source[0], width * rows)
        else:
            self.call("cudaMemcpy2DAsync", *to, *source, width, rows, self.api.cudaMemcpyKind.cudaMemcpyDefault, stream)
