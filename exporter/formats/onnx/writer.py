"""Writes graphs as ONNX files."""

from pathlib import Path
from typing import Any

import onnx
import torch

from genexport.errors import InputError
from genexport.exporter.formats.onnx.lowering import OPSET, lower
from genexport.exporter.formats.writer import Writer, quiet_torch
from genexport.exporter.graph import Capabilities, Graph
from genexport.runtime.bundle.manifest import GraphFile
from genexport.version import __version__

MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes


def _exported_by_torch(graph: Graph) -> onnx.ModelProto:
    names = [[port.name for port in side] for side in (graph.signature.inputs, graph.signature.outputs)]
    with quiet_torch(graph, "ONNX"):
        program = torch.onnx.export(
            graph.program(), input_names=names[0], output_names=names[1], opset_version=OPSET, verbose=False
        )
    assert program is not None
    # These hold stack traces, with the paths of this machine.
    parts: list[Any] = [program.model.graph, *program.model.functions.values()]
    for part in parts:
        part.metadata_props.clear()
        for node in part.all_nodes():
            for owner in (node, *node.inputs, *node.outputs):
                if owner is not None:
                    owner.metadata_props.clear()
    return program.model_proto


def onnx_bytes(graph: Graph) -> bytes:
    size = sum(x.nbytes for x in (*graph.module.parameters(), *graph.module.buffers()))
    if size > MAX_BYTES:
        raise InputError(f"The {graph.name} graph has {size / 1e9:.1f} GB of weights; an ONNX file holds up to 2 GB.")
    model = lower(graph) if graph.lowerable else _exported_by_torch(graph)
    model.producer_name, model.producer_version = "genexport", __version__
    content: bytes = model.SerializeToString()
    onnx.checker.check_model(content)
    return content


class OnnxWriter(Writer):
    libraries = ("torch", "onnx", "onnxscript")

    def capabilities(self) -> Capabilities:
        return Capabilities(fuse_activations=True, fold_constants=True, multiply_in_int8=True)

    def write(self, graph: Graph, folder: Path, stem: str) -> GraphFile:
        (folder / f"{stem}.onnx").write_bytes(onnx_bytes(graph))
        return GraphFile(f"{stem}.onnx", graph.signature)
