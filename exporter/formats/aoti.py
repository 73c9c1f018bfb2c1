"""Compiles graphs to native code with torch.export and AOTInductor."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from genexport.errors import InputError, UnavailableError
from genexport.exporter.formats.writer import Writer, WriterOptions, quiet_torch
from genexport.exporter.graph import Affine, Capabilities, Graph, replaced
from genexport.runtime.bundle.manifest import GraphFile
from genexport.runtime.sessions.aoti import this_machine


class InlineAffine(nn.Module):
    """An Affine as a plain sum, which Inductor compiles. A BLAS call costs more than one step's multiplication."""

    rows: Tensor
    bias: Tensor | None

    def __init__(self, affine: Affine) -> None:
        super().__init__()
        self.register_buffer("rows", affine.weight.T.contiguous())
        self.register_buffer("bias", affine.bias if affine.biased else None)

    def forward(self, x: Tensor, addend: Tensor | None = None, keep: float = 1.0, consume: bool = False) -> Tensor:
        y = (x.unsqueeze(-2) * self.rows).sum(-1)
        y = y if addend is None else y + addend * keep
        return y if self.bias is None else y + self.bias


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

    def capabilities(self) -> Capabilities:
        # Inductor tunes its CUDA kernels on random inputs as it compiles, so there a graph must bear any index.
        return Capabilities(loop=False, fuse_biases=True, survive_bad_indices=self.device != "cuda")

    def write(self, graph: Graph, folder: Path, stem: str) -> GraphFile:
        self.options.progress(f"Compiling {graph.name}")
        settings = {}
        if graph.signature.host_loop:
            settings = {"cpp.threads": 1}  # threads would meet at a barrier after every small multiplication
            graph = replace(
                graph,
                module=replaced(
                    graph.module, lambda p: InlineAffine(p) if isinstance(p, Affine) and not p.exact else p
                ),
            )
        with quiet_torch(graph, "native code"):
            torch._inductor.aoti_compile_and_package(
                graph.program(self.device), package_path=str(folder / f"{stem}.pt2"), inductor_configs=settings
            )
        return GraphFile(f"{stem}.pt2", graph.signature)

    def details(self) -> dict[str, Any]:
        return this_machine(self.device)
