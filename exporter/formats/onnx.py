"""Writes graphs as ONNX files."""

from pathlib import Path

import onnx

from genexport.errors import InputError
from genexport.exporter.formats.base import Writer
from genexport.exporter.formats.onnx_lowering import lower
from genexport.exporter.graph import Graph, Plan
from genexport.runtime.bundle import GraphFile
from genexport.version import __version__

MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes


def onnx_bytes(graph: Graph) -> bytes:
    size = sum(x.nbytes for x in (*graph.module.parameters(), *graph.module.buffers()))
    if size > MAX_BYTES:
        raise InputError(f"The {graph.name} graph has {size / 1e9:.1f} GB of weights; an ONNX file holds up to 2 GB.")
    model = lower(graph)
    model.producer_name, model.producer_version = "genexport", __version__
    content: bytes = model.SerializeToString()
    onnx.checker.check_model(content)
    return content


class OnnxWriter(Writer):
    libraries = ("torch", "onnx", "onnxscript")

    def plan(self) -> Plan:
        # ONNX Runtime fuses an activation into Gemm alone.
        return Plan(block=16, fuses_activations=self.options.precision == "fp32", max_batch=self.options.max_batch)

    def write(self, graph: Graph, folder: Path, stem: str) -> GraphFile:
        (folder / f"{stem}.onnx").write_bytes(onnx_bytes(graph))
        return GraphFile(f"{stem}.onnx", graph.signature)
