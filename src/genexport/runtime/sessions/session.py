"""What every format's session does: it maps named arrays to named arrays."""

import ctypes
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, ClassVar

from genexport.errors import GenexportError, InputError
from genexport.runtime.arrays import Array, namespace
from genexport.runtime.bundle.signature import SAMPLES, Signature

Named = Mapping[str, Array]
MOST_QUOTED = 200  # characters of an engine's error
REPLAY_SAMPLES = 64  # covered by one CUDA graph


@cache
def has_gpu() -> bool:
    """Asks the driver itself, so that no framework has to be imported."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return bool(driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value)


class Session(ABC):
    """One open graph. `run` may be called from several threads.

    NumPy inputs give NumPy outputs and CUDA tensors give CUDA tensors. On a GPU, a state output stays there,
    and is only good for feeding back.
    """

    # Whether `threads` is honoured, so that a share of the batch can run on each core.
    sets_threads: ClassVar[bool] = False
    # Whether it has started threads of its own, which a forked child would lack.
    owns_threads = False

    @abstractmethod
    def __init__(self, content: bytes, signature: Signature, device: str, threads: int, details: Mapping[str, Any]):
        """Raises UnavailableError if the device cannot run this file."""

    @classmethod
    @abstractmethod
    def obstacle(cls, device: str, details: Mapping[str, Any]) -> str | None:
        """Why this format cannot run on the device here, and what to do about it."""

    @abstractmethod
    def compute(self, inputs: Named) -> dict[str, Array]:
        """`run`, with the engine's own exceptions."""

    def run(self, inputs: Named) -> dict[str, Array]:
        try:
            return self.compute(inputs)
        except GenexportError:
            raise
        except Exception as error:  # such as an index outside a table; each engine has types of its own
            cause = str(error).strip().splitlines() or [type(error).__name__]
            # TorchScript puts a listing of its code first.
            gist = cause[-1] if "TorchScript" in cause[0] else cause[0]
            # ONNX Runtime puts its source file and a C++ signature first.
            gist = gist if len(gist) <= MOST_QUOTED else f"…{gist[-MOST_QUOTED:]}"
            raise InputError(f"The model refused these inputs: {gist}") from error


def run_in_steps(run: Callable[[Named], dict[str, Array]], signature: Signature, inputs: Named, steps: int) -> Any:
    """Cut the samples into calls of `steps`, then of the stride, and carry the state from each to the next."""
    total, at = signature.sizes(inputs)[SAMPLES], 0
    scanned = [port.name for port in signature.inputs if port.shape[0] == SAMPLES]
    carried, calls = dict(inputs), []
    while at < total:
        count = steps if at + steps <= total else signature.stride
        outputs = run(carried | {name: inputs[name][at : at + count] for name in scanned})
        carried |= {name: outputs.pop(source) for name, source in signature.state.items()}
        calls.append(outputs)
        at += count
    joined = {name: namespace(first).concatenate([call[name] for call in calls]) for name, first in calls[0].items()}
    return joined | {source: carried[name] for name, source in signature.state.items()}
