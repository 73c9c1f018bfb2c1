"""Reads a TorchScript file for random operators and fixed devices."""

import io
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import torch

RANDOM_TORCH = ("rand", "bernoulli", "multinomial", "normal", "uniform", "exponential", "poisson", "geometric")


def _torch_nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _torch_nodes(inner)


def audit_torchscript(content: bytes, data_files: Collection[str]) -> set[str]:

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
