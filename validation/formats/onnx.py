"""Reads an ONNX file for random operators, and for weights from a file that is not its own."""

from collections.abc import Collection, Iterator
from typing import Any

import onnx

RANDOM_ONNX = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


def onnx_nodes(graph: Any) -> Iterator[Any]:
    """Those of loop bodies and branches too."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from onnx_nodes(attribute.g)


def audit_onnx(content: bytes, data_files: Collection[str]) -> set[str]:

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
