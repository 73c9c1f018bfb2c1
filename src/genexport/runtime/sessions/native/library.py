"""Loads an object file and its weights into this process, with no linker."""

import ctypes
import json
import weakref
from functools import cache
from typing import Any

import numpy as np

from genexport.runtime.bundle.held_file import HeldFile
from genexport.runtime.bundle.signature import Signature
from genexport.runtime.sessions.native.interface import (
    INSTRUCTION_SETS,
    Description,
    InstructionSet,
    signature_text,
    symbol,
    this_processor,
)
from genexport.runtime.sessions.session import SessionInput

HUGE_PAGE = 2**21


@cache
def processor_features() -> frozenset[str]:
    """Those that both the processor and the operating system support."""
    from llvmlite import binding

    return frozenset(name for name, present in binding.get_host_cpu_features().items() if present)


def best_instruction_set() -> InstructionSet | None:
    for candidate in INSTRUCTION_SETS[this_processor()]:
        if not candidate.features or processor_features() >= set(candidate.features):
            return candidate
    return None


def on_huge_pages(size: int) -> np.ndarray:
    """Bytes that are not set. They cost nothing until they are used, and then need few address translations."""
    memory = np.empty(size + 2 * HUGE_PAGE, np.uint8)  # NumPy asks for huge pages from 4 MB up
    start = -memory.ctypes.data % HUGE_PAGE
    return memory[start : start + size]


class Library:
    """One graph's code and weights. They stay in memory as long as this object does."""

    def __init__(self, graph: str, code: bytes, weights: HeldFile, signature: Signature) -> None:
        instruction_set = best_instruction_set()
        assert instruction_set is not None  # a session's obstacle has ruled that out
        self.instruction_set = instruction_set.name
        names = {part: symbol(graph, part) for part in (instruction_set.name, "help", "description")}
        self._engine, self._linked = _link(code, list(names.values()))
        addresses = {part: self._linked[name] for part, name in names.items()}

        self.description = Description(**json.loads(ctypes.string_at(addresses["description"])))
        if self.description.signature != signature_text(signature):
            raise ValueError("the manifest describes other inputs and outputs than those that it was compiled for")
        if self.description.weights_sha256 != weights.digest:
            raise ValueError(f"it was not compiled for the weights in {weights.path.name}")
        self.weights = on_huge_pages(weights.size)
        weights.read_into(self.weights.data)

        # A call through ctypes releases the GIL. Every argument is an address or a size, of 64 bits.
        argument_count = 4 + len(signature.ranges) + len(signature.inputs) + len(signature.outputs)
        self.run = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * argument_count)(addresses[instruction_set.name])
        self.help = ctypes.CFUNCTYPE(None, ctypes.c_int64)(addresses["help"])

    def __del__(self) -> None:
        if hasattr(self, "_linked"):
            self._linked.close()  # before the engine that it belongs to


# By the file of weights, which each loaded model holds once. Its sessions for one and two cores share a library.
_LIBRARIES: weakref.WeakKeyDictionary[HeldFile, Library] = weakref.WeakKeyDictionary()


def open_library(graph: SessionInput) -> Library:
    weights, _header = graph.data
    if weights not in _LIBRARIES:
        code = graph.file if isinstance(graph.file, bytes) else graph.file.read_bytes()
        _LIBRARIES[weights] = Library(graph.name, code, weights, graph.signature)
    return _LIBRARIES[weights]


def _link(code: bytes, symbols: list[str]) -> tuple[Any, Any]:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # The older linker may place code and constants further apart than an instruction can reach, and then aborts.
    engine = binding.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
    builder = binding.JITLibraryBuilder().add_object_img(code)
    for name in symbols:
        builder.export_symbol(name)
    return engine, builder.link(engine, "graph")
