"""Reads artifact files for what a pure graph must not hold."""

import io
import warnings
from collections.abc import Iterator
from typing import Any

RANDOM_ONNX = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
RANDOM_TORCH = ("rand", "bernoulli", "multinomial", "normal", "uniform", "exponential", "poisson", "geometric")


def onnx_nodes(graph: Any) -> Iterator[Any]:
    """Those of loop bodies and branches too."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from onnx_nodes(attribute.g)


def audit_onnx(content: bytes) -> set[str]:
    import onnx

    onnx.checker.check_model(content)
    model = onnx.load_from_string(content)
    nodes = [node for graph in (model.graph, *model.functions) for node in onnx_nodes(graph)]
    training = {"Dropout" for node in nodes if node.op_type == "Dropout" and len(node.input) > 2}
    return {f"the random operator {kind}" for kind in {node.op_type for node in nodes} & RANDOM_ONNX | training}


def _torch_nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _torch_nodes(inner)


def audit_torchscript(content: bytes) -> set[str]:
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
