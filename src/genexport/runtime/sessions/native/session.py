"""Calls a compiled graph. The code trusts its pointers, so every array is checked here first."""

import ctypes
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any

import numpy as np

from genexport.errors import InputError
from genexport.runtime.arrays import Array
from genexport.runtime.bundle.signature import BATCH, SAMPLES
from genexport.runtime.interruption import STOP_FLAG, map_interruptibly
from genexport.runtime.sessions.native.interface import INSTRUCTION_SETS, Status, size_arguments, this_processor
from genexport.runtime.sessions.native.library import best_instruction_set, on_huge_pages, open_library
from genexport.runtime.sessions.native.second_core import SecondCore
from genexport.runtime.sessions.session import Named, Session, SessionInput, run_in_steps

# In multiplications, of which a core makes some tens of billions a second.
WORTH_A_HELPER = 2**28
WORTH_INTERRUPTING = 2**33


def variant_of(details: Mapping[str, Any]) -> str:
    return f"linux-{details['processor']}"


class NativeSession(Session):
    sets_threads = True
    helps_one_row = True

    def __init__(self, graph: SessionInput, device: str, threads: int) -> None:
        self.signature = graph.signature
        self.library = open_library(graph)
        self.size_arguments = size_arguments(graph.signature)
        self.weights_address = self.library.weights.ctypes.data
        self.second_core = SecondCore(self.library) if threads > 1 and SAMPLES in self.signature.ranges else None
        self.spare_workspaces: list[np.ndarray] = []  # one is made for each call that overlaps with others

    @classmethod
    def obstacle(cls, device: str, details: Mapping[str, Any]) -> str | None:
        processor = details.get("processor")
        if device != "cpu":
            return "native code runs only on a CPU"
        if sys.platform != "linux":
            return "native code runs only on Linux"
        if processor != this_processor() or processor not in INSTRUCTION_SETS:
            rebuild = "compile it here with: genexport native MODEL CHECKPOINT -o BUNDLE"
            return f"it was compiled for {processor}, and this processor is {this_processor()}; {rebuild}"
        if find_spec("llvmlite") is None:
            return "llvmlite is not installed (pip install llvmlite)"
        if best_instruction_set() is None:
            needed = ", ".join(INSTRUCTION_SETS[processor][-1].features).upper()
            return f"it needs a processor with {needed}, which this one is not"
        return None

    def compute(self, inputs: Named) -> dict[str, Array]:
        arrays, sizes = self._checked(inputs)
        if SAMPLES in sizes and sizes[SAMPLES] > self.signature.ranges[SAMPLES].most:
            return run_in_steps(self.compute, self.signature, inputs, self.signature.ranges[SAMPLES].most)
        output_sizes = sizes | self.library.description.fixed_axes
        outputs = {port.name: np.empty(port.sized(output_sizes), port.dtype) for port in self.signature.outputs}
        arrays += outputs.values()

        work = self.library.description.multiplications * sizes[BATCH] * sizes.get(SAMPLES, 1)
        if work >= WORTH_INTERRUPTING and threading.current_thread() is threading.main_thread():
            with ThreadPoolExecutor(1, "genexport") as pool:
                (status,) = map_interruptibly(pool, lambda each: self._call(sizes, each, work), [arrays])
        else:
            status = self._call(sizes, arrays, work)
        if status == Status.STOPPED:
            raise CancelledError
        if status == Status.BAD_SIZE:
            raise InputError(f"The model refused these inputs: it was not compiled for {sizes}.")
        return outputs

    def _checked(self, inputs: Named) -> tuple[list[np.ndarray], dict[str, int]]:
        """The inputs in calling order, each in one piece of memory, and the size of each dynamic axis."""
        arrays = []
        sizes: dict[str, int] = {}
        for port in self.signature.inputs:
            x = np.ascontiguousarray(inputs[port.name])
            fits = x.dtype == port.dtype and x.ndim == len(port.shape)
            for axis, size in zip(port.shape, x.shape, strict=False):
                fits = fits and size == (sizes.setdefault(axis, size) if isinstance(axis, str) else axis)
            if not fits:
                raise InputError(
                    f"The model refused these inputs: it takes {port} of {port.dtype}, "
                    f"with one size for each name, and not {x.shape} of {x.dtype}."
                )
            arrays.append(x)
        return arrays, sizes

    def _call(self, sizes: dict[str, int], arrays: list[np.ndarray], work: int) -> int:
        try:
            workspace = self.spare_workspaces.pop()
        except IndexError:
            workspace = on_huge_pages(self.library.description.workspace_bytes)
        stop_flag = STOP_FLAG.get()
        second_core = self.second_core if work >= WORTH_A_HELPER else None
        with second_core.mailbox() if second_core else nullcontext(0) as mailbox:
            status: int = self.library.run(
                self.weights_address,
                workspace.ctypes.data,
                mailbox,
                0 if stop_flag is None else ctypes.addressof(stop_flag),
                *[sizes[axis] for axis in self.size_arguments],
                *[x.ctypes.data for x in arrays],
            )
        self.spare_workspaces.append(workspace)
        return status
