"""Writes each graph as an object file, a file of weights and a C header."""

import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from genexport.errors import UnavailableError
from genexport.exporter.formats.native.copies import remove_copies
from genexport.exporter.formats.native.fusion import simplify
from genexport.exporter.formats.native.header import header
from genexport.exporter.formats.native.llvm.object_file import ObjectFile
from genexport.exporter.formats.native.memory import plan_memory
from genexport.exporter.formats.native.prefetching import add_prefetches
from genexport.exporter.formats.native.program import (
    CACHE_LINE,
    Constant,
    MatMul,
    Program,
    arithmetic_in,
    multiplications,
)
from genexport.exporter.formats.native.second_core import has_jobs, shared
from genexport.exporter.formats.native.tracing import Tracer
from genexport.exporter.formats.writer import Destination, Target, Writer
from genexport.exporter.graph import Affine, Capabilities, Graph
from genexport.runtime.bundle.held_file import sha256
from genexport.runtime.bundle.manifest import GraphFile
from genexport.runtime.bundle.signature import BATCH, SAMPLES
from genexport.runtime.sessions.native.interface import INSTRUCTION_SETS, Description, signature_text, this_processor
from genexport.runtime.sessions.native.session import NativeSession, variant_of
from genexport.text import Tell

ROW_COUNTS = (1, 2, 4, 8, 16)  # more rows at once are no faster
LEAST_TO_SHARE = 2**23  # multiplications for one row, in a graph that does not step along samples
MAX_BUFFER_BYTES = 2**29  # no program for more rows is made once it would need more than this


class NativeWriter(Writer):
    libraries = ("torch", "llvmlite")

    def __init__(self, target: Target, progress: Tell) -> None:
        super().__init__(target, progress)
        self.processor = target.options.get("processor", this_processor())
        if self.processor not in INSTRUCTION_SETS:
            raise UnavailableError(
                f"Native code is not made for {self.processor} processors.\n"
                f"Compile for another machine with --processor {' or '.join(INSTRUCTION_SETS)}, or choose onnx."
            )
        # Why no native code at all can run on this machine, if none can.
        self.obstacle = NativeSession.obstacle("cpu", {"processor": this_processor()})
        if self.obstacle and target.precision != "fp32":
            raise UnavailableError(
                f"Native {target.precision} must pass the accuracy gate, which cannot be run here: {self.obstacle}.\n"
                f"Export it on a machine that runs native code, or choose fp32."
            )

    def twin_for_this_machine(self) -> Target | None:
        if self.obstacle or self.processor == this_processor():
            return None
        return replace(self.target, options={"processor": this_processor()})

    def capabilities(self) -> Capabilities:
        return Capabilities(
            fuse_biases=True,
            multiply_in_int8=True,
            widen_int8_inputs=True,
            read_fp16=True,
            slide_state=True,
            work_beside_loops=True,
            take_any_length=False,
            follow_python_numbers=False,
            survive_bad_indices=False,
        )

    def details(self) -> dict[str, Any]:
        return {"processor": self.processor}

    def write(self, graphs: Sequence[Graph], destination: Destination) -> dict[str, GraphFile]:
        files = {}
        for graph in graphs:
            self.progress(f"Compiling {graph.name}")
            extensions = (f"{variant_of(self.details())}.{extension}" for extension in ("o", "weights", "h"))
            names = [destination.name(graph, extension) for extension in extensions]
            self._write_graph(graph, *(destination.folder / name for name in names))
            files[graph.name] = GraphFile("native", names[0], graph.signature, data=tuple(names[1:]))
        return files

    def _write_graph(self, graph: Graph, code_file: Path, weights_file: Path, header_file: Path) -> None:
        programs, buffer_bytes = _programs(graph)
        object_file = ObjectFile(graph.name, graph.signature, programs, self.processor)
        layout = object_file.layout
        _write_weights(weights_file, layout.constants)
        description = Description(
            signature=signature_text(graph.signature),
            weights_sha256=sha256(weights_file),
            weight_bytes=layout.weight_bytes,
            workspace_bytes=layout.start_cache_line() + buffer_bytes,
            fixed_axes=_fixed_axes(graph, programs[0]),
            multiplications=multiplications(programs[0].steps) // programs[0].sizes.get(SAMPLES, 1),
            has_jobs=has_jobs(programs[0].steps),
        )
        code_file.write_bytes(object_file.compiled(json.dumps(asdict(description))))
        header_file.write_text(header(graph, description, self.processor, code_file.name, weights_file.name))


def _programs(graph: Graph) -> tuple[list[Program], int]:
    """For each number of rows, the fewest first, and each size of the other axes; and the most memory for one."""
    ranges = graph.signature.ranges
    others = {axis: range(least, most + 1) for axis, (least, _, most) in ranges.items() if axis not in (BATCH, SAMPLES)}
    longest = {SAMPLES: ranges[SAMPLES].most} if SAMPLES in ranges else {}
    # Rows are taken together only so that they share the reading of a model's weights.
    has_weights = any(isinstance(part, Affine) for part in graph.module.modules())
    tracer = Tracer(graph)
    programs = []
    buffer_bytes = 0
    for rows in ROW_COUNTS if has_weights else ROW_COUNTS[:1]:
        if rows > ranges[BATCH].most or 2 * buffer_bytes > MAX_BUFFER_BYTES:
            break
        for sizes in itertools.product(*others.values()):
            program = tracer.program({BATCH: rows, **longest, **dict(zip(others, sizes, strict=True))})
            simplify(program)
            is_large = not longest and multiplications(program.steps) >= rows * LEAST_TO_SHARE
            if longest or is_large:
                program.steps = shared(program.steps)
            for step in arithmetic_in(program.steps):
                if isinstance(step, MatMul):
                    step.in_blocks = is_large  # a loop over samples reads the same weights again and again
            remove_copies(program)
            add_prefetches(program.steps)
            buffer_bytes = max(buffer_bytes, plan_memory(program))
            programs.append(program)
    return programs, buffer_bytes


def _fixed_axes(graph: Graph, program: Program) -> dict[str, int]:
    """The sizes of the axes that only outputs have."""
    sizes = {}
    for port, view in zip(graph.signature.outputs, program.outputs, strict=True):
        for axis, size in zip(port.shape, view.shape, strict=True):
            if isinstance(axis, str) and axis not in program.sizes:
                sizes[axis] = size
    return sizes


def _write_weights(path: Path, constants: Iterable[Constant]) -> None:
    """Each starts on a cache line."""
    with path.open("wb") as file:
        for constant in constants:
            file.write(constant.values.numpy().data)
            file.write(bytes(-file.tell() % CACHE_LINE))
