"""Compiles graphs to native code with torch.export and AOTInductor."""

import os
import shutil
from pathlib import Path
from typing import Any

import torch

from genexport.errors import InputError, UnavailableError
from genexport.exporter.formats.base import Writer, WriterOptions, quiet_torch
from genexport.exporter.graph import Graph, Plan
from genexport.runtime.bundle import GraphFile
from genexport.runtime.sessions.aoti import this_machine


class AotiWriter(Writer):
    def __init__(self, options: WriterOptions) -> None:
        super().__init__(options)
        self.device = options.device or "cpu"
        if self.device not in ("cpu", "cuda"):
            raise InputError(f"AOTInductor compiles for cpu or cuda, not {self.device!r}.")
        if self.device == "cuda" and not torch.cuda.is_available():
            raise UnavailableError("Compiling for CUDA needs a GPU, and PyTorch finds none.")
        if not any(shutil.which(name) for name in (os.environ.get("CXX", "g++"), "clang++", "cl")):
            raise UnavailableError("AOTInductor needs a C++ compiler. Install g++, or set CXX.")

    def plan(self) -> Plan:
        # Compile time grows with the block, and AOTInductor has no loop with a dynamic length.
        return Plan(block=4, host_loop=True, max_batch=self.options.max_batch)

    def write(self, graph: Graph, folder: Path, stem: str) -> GraphFile:
        self.options.progress(f"Compiling {graph.name}")
        with quiet_torch(graph, "native code"):
            torch._inductor.aoti_compile_and_package(
                graph.program(self.device), package_path=str(folder / f"{stem}.pt2")
            )
        return GraphFile(f"{stem}.pt2", graph.signature)

    def details(self) -> dict[str, Any]:
        return this_machine(self.device)
