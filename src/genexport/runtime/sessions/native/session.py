"""Calls a compiled graph. The code trusts its pointers, so every array is checked here first."""

import ctypes
import sys
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from genexport.errors import InputError
from genexport.runtime.arrays import Array
from genexport.runtime.bundle.signature import BATCH, SAMPLES, Signature
from genexport.runtime.interruption import STOP_FLAG, map_interruptibly
from genexport.runtime.sessions.native.interface import (
    INSTRUCTION_SETS,
    Description,
    Status,
    size_arguments,
    this_processor,
)
from genexport.runtime.sessions.native.library import best_instruction_set, on_huge_pages, open_library
from genexport.runtime.sessions.native.second_core import SecondCore
from genexport.runtime.sessions.session import Named, Session, SessionInput, run_in_steps

# In multiplications, of which a core makes some tens of billions a second.
WORTH_A_HELPER = 2**28
WORTH_INTERRUPTING = 2**33

# Within `many_calls`: the address of the mailbox that a helper is watching. It helps any graph.
_OPEN_MAILBOX = ContextVar("open mailbox", default=0)


def variant_of(details: Mapping[str, Any]) -> str:
    return f"linux-{details['processor']}"


class Call(NamedTuple):
    """What follows from the shapes of a call's inputs."""

    sizes: dict[str, int]  # of the dynamic axes, in calling order
    outputs: list[tuple[str, tuple[int, ...], np.dtype]]  # each one's name, shape and type
    work: int  # in multiplications
    is_too_long: bool  # it has more samples than the code takes at once


def _checked_call(
    signature: Signature, description: Description, inputs: tuple[tuple[tuple[int, ...], np.dtype], ...]
) -> Call:
    """`inputs` has the shape and the type of each."""
    sizes: dict[str, int] = {}
    for port, (shape, dtype) in zip(signature.inputs, inputs, strict=True):
        for axis, size in zip(port.shape, shape, strict=False):
            if isinstance(axis, str):
                sizes.setdefault(axis, size)
        if dtype != port.dtype or len(shape) != len(port.shape) or shape != port.sized(sizes) or 0 in shape:
            raise InputError(
                f"The model refused these inputs: it takes {port} of {port.dtype}, "
                f"with one size for each name, and not {shape} of {dtype}."
            )
    output_sizes = sizes | description.fixed_axes
    return Call(
        sizes={axis: sizes[axis] for axis in size_arguments(signature)},
        outputs=[(port.name, port.sized(output_sizes), np.dtype(port.dtype)) for port in signature.outputs],
        work=description.multiplications * sizes[BATCH] * sizes.get(SAMPLES, 1),
        is_too_long=SAMPLES in sizes and sizes[SAMPLES] > signature.ranges[SAMPLES].most,
    )


class NativeSession(Session):
    sets_threads = True
    threads_per_call = 2

    def __init__(self, graph: SessionInput, device: str, threads: int) -> None:
        self.signature = graph.signature
        self.library = open_library(graph)
        self._call_for = lru_cache(maxsize=32)(partial(_checked_call, graph.signature, self.library.description))
        self.weights_address = self.library.weights.ctypes.data
        self.second_core = SecondCore(self.library) if threads > 1 and self.library.description.has_jobs else None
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

    @contextmanager
    def many_calls(self) -> Iterator[None]:
        with self.second_core.mailbox() if self.second_core else nullcontext(0) as mailbox:
            token = _OPEN_MAILBOX.set(mailbox)
            try:
                yield
            finally:
                _OPEN_MAILBOX.reset(token)

    def compute(self, inputs: Named) -> dict[str, Array]:
        arrays = [_in_one_piece(inputs[port.name]) for port in self.signature.inputs]
        call = self._call_for(tuple([(x.shape, x.dtype) for x in arrays]))
        if call.is_too_long:
            return run_in_steps(self.compute, self.signature, inputs, self.signature.ranges[SAMPLES].most)
        outputs = {name: np.empty(shape, dtype) for name, shape, dtype in call.outputs}
        arrays += outputs.values()

        in_main_thread = threading.current_thread() is threading.main_thread()
        if call.work >= WORTH_INTERRUPTING and in_main_thread and not _OPEN_MAILBOX.get():
            with ThreadPoolExecutor(1, "genexport") as pool:
                (status,) = map_interruptibly(pool, partial(self._run, call), [arrays])
        else:
            status = self._run(call, arrays)
        if status == Status.STOPPED:
            raise CancelledError
        if status == Status.BAD_SIZE:
            raise InputError(f"The model refused these inputs: it was not compiled for {call.sizes}.")
        return outputs

    def _run(self, call: Call, arrays: list[np.ndarray]) -> int:
        try:
            workspace = self.spare_workspaces.pop()
        except IndexError:
            workspace = on_huge_pages(self.library.description.workspace_bytes)
        stop_flag = STOP_FLAG.get()
        open_mailbox = _OPEN_MAILBOX.get()
        second_core = self.second_core if call.work >= WORTH_A_HELPER and not open_mailbox else None
        with second_core.mailbox() if second_core else nullcontext(open_mailbox) as mailbox:
            status: int = self.library.run(
                self.weights_address,
                _address(workspace),
                mailbox,
                0 if stop_flag is None else ctypes.addressof(stop_flag),
                *call.sizes.values(),
                *map(_address, arrays),
            )
        self.spare_workspaces.append(workspace)
        return status


def _in_one_piece(x: Array) -> np.ndarray:
    """And writable, for `_address`."""
    return x if isinstance(x, np.ndarray) and x.flags.carray else np.array(x, order="C")


def _address(x: np.ndarray) -> int:
    """Several times as fast as x.ctypes.data, which matters for a single small call."""
    return ctypes.addressof(ctypes.c_char.from_buffer(x.data))
