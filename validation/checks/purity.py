"""Reads artifact files for what a pure graph must not hold."""

import io
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from genexport.registry import format_named, resolve
from genexport.runtime.bundle.folder import Bundle
from genexport.runtime.bundle.manifest import Artifact, GraphFile
from genexport.validation.checks.outcome import Outcome

RANDOM_ONNX = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
RANDOM_TORCH = ("rand", "bernoulli", "multinomial", "normal", "uniform", "exponential", "poisson", "geometric")


def auditable_graphs(artifact: Artifact) -> dict[str, GraphFile]:
    return {name: graph for name, graph in artifact.graphs.items() if format_named(graph.format).audit}


def check_purity(bundle: Bundle, graphs: Mapping[str, GraphFile]) -> Outcome:
    for name, graph in graphs.items():
        audit = resolve(str(format_named(graph.format).audit))
        if findings := audit(bundle.hold(graph.file).read(), graph.data):
            return Outcome(False, f"it holds {', '.join(sorted(findings))}", where={"graph": name})
    return Outcome(True, "no random operator, no fixed device")


def onnx_nodes(graph: Any) -> Iterator[Any]:
    """Those of loop bodies and branches too."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from onnx_nodes(attribute.g)


def audit_onnx(content: bytes, data_files: Collection[str]) -> set[str]:
    import onnx

    model = onnx.load_from_string(content)
    nodes = [node for graph in (model.graph, *model.functions) for node in onnx_nodes(graph)]
    findings = set()
    for node in nodes:
        may_train = node.op_type == "Dropout" and len(node.input) > 2
        if node.op_type in RANDOM_ONNX or may_train:
            findings.add(f"the random operator {node.op_type}")

    tensors = list(model.graph.initializer)
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        tensors += [attribute.t, *attribute.g.initializer]
    for entry in (entry for tensor in tensors for entry in tensor.external_data if entry.key == "location"):
        if entry.value not in data_files:
            findings.add(f"weights from {entry.value}, a file that the manifest does not give it")
        entry.value = f"#{entry.value}"  # ONNX's mark for data that its checker is not to look for on disk
    onnx.checker.check_model(model)
    return findings


def _torch_nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _torch_nodes(inner)


def audit_torchscript(content: bytes, data_files: Collection[str]) -> set[str]:
    import torch

    with warnings.catch_warnings(action="ignore"):  # deprecated in torch 2.14, and working
        graph = torch.jit.load(io.BytesIO(content)).inlined_graph
    findings = set()
    for node in _torch_nodes(graph):
        kind = node.kind()
        if kind.removeprefix("aten::").startswith(RANDOM_TORCH):
            findings.add(f"the random operator {kind}")
        elif kind == "prim::Constant" and node.output().type().kind() == "DeviceObjType":
            findings.add(f"the fixed device {node.output().toIValue()}")
        elif kind in ("aten::cuda", "aten::cpu"):
            findings.add(f"a move to a fixed device ({kind})")
    return findings
