"""Turns a graph into ONNX by running it on stand-ins that record a node for each call.

torch.onnx.export takes far longer and adds nodes of its own; at batch 1 every node counts.
"""

import inspect
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, partialmethod
from typing import Any, NoReturn

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from genexport.exporter.formats.onnx.int8 import CONTRIB, BlockProduct, IntegerProduct
from genexport.exporter.formats.onnx.operators import ELEMENT_TYPES, OPERATORS, UnsupportedCallError
from genexport.exporter.graph import Graph, Loop, Rows, replaced
from genexport.exporter.precision import Int8Product
from genexport.runtime.bundle.signature import Port

OPSET = 20
IR_VERSION = 10


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor or a size in the ONNX graph. `example` gives its type and rank, never its sizes."""

    scope: "Scope"
    name: str
    example: Any

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self.scope.call, method, getattr(Tensor, method), self)

    def _refuse(self, *others: Any) -> NoReturn:
        raise UnsupportedCallError("A graph cannot branch or loop on a run-time value, or compare it with == or !=.")

    # Python's defaults for these would answer from the object or its example, and freeze that answer.
    __bool__ = __iter__ = __eq__ = __ne__ = _refuse
    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        scope = next(leaf.scope for leaf in tree_leaves(args) if isinstance(leaf, Value))
        name = function.__name__
        return scope.call(name.strip("_") if name.startswith("__") else name, function, *args, **(kwargs or {}))

    @property
    def dtype(self) -> torch.dtype:
        return self.example.dtype if isinstance(self.example, Tensor) else torch.int64

    def dim(self) -> int:
        return int(self.example.dim())

    def then(self, name: str, example: Tensor) -> "Value":
        """A result that was written to this value's scope by hand."""
        return Value(self.scope, name, example)

    def _operator(self, name: str, reflected: bool, *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        return self.scope.call(name, getattr(operator, name), *operands)


for _name in ("add", "sub", "mul", "truediv", "mod", "neg", "lt", "ge", "getitem"):
    setattr(Value, f"__{_name}__", partialmethod(Value._operator, _name, False))
    setattr(Value, f"__r{_name}__", partialmethod(Value._operator, _name, True))


def _example(x: Any) -> Any:
    if isinstance(x, slice):
        return slice(_example(x.start), _example(x.stop), _example(x.step))
    return x.example if isinstance(x, Value) else x


class Scope:
    """One ONNX graph or loop body being written.

    It holds its own constants: ONNX Runtime hands those of an outer graph down again at every turn of a loop.
    """

    def __init__(self, parent: "Scope | None" = None) -> None:
        self.written: list[onnx.NodeProto] = []
        self.numbers: Iterator[int] = parent.numbers if parent else itertools.count()
        self.constants: dict[Any, onnx.TensorProto] = {}
        self.sources: list[Tensor] = []  # keeps each address in `constants` taken

    def call(self, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Record one PyTorch call, and compute its example."""
        examples, keywords = tree_map(_example, (args, kwargs))
        example = function(*examples, **keywords)
        if name not in OPERATORS:
            raise UnsupportedCallError(f"`{name}` is not in the table of ONNX operators.")
        try:
            inspect.signature(OPERATORS[name]).bind(self, *args, **kwargs)
        except TypeError as error:
            raise UnsupportedCallError(f"`{name}` is not written to ONNX with these arguments: {error}.") from error
        try:
            names = OPERATORS[name](self, *args, **kwargs)
        except UnsupportedCallError as error:
            raise UnsupportedCallError(f"`{name}` is not written to ONNX with {error}.") from None
        if isinstance(names, list):
            return [Value(self, *pair) for pair in zip(names, example, strict=True)]
        return Value(self, names, example)

    def nodes(self, kind: str, inputs: Sequence[Any], count: int, **attributes: Any) -> list[str]:
        outputs = [f"v{next(self.numbers)}" for _ in range(count)]
        self.written.append(helper.make_node(kind, [self.name(x) for x in inputs], outputs, **attributes))
        return outputs

    def node(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        return self.nodes(kind, inputs, 1, **attributes)[0]

    def name(self, x: Value | Tensor | np.ndarray | str) -> str:
        if isinstance(x, Value | str):
            return x if isinstance(x, str) else x.name
        key = ((x.data_ptr(), x.stride()) if isinstance(x, Tensor) else x.tobytes(), x.shape, x.dtype)
        if key not in self.constants:
            if isinstance(x, Tensor):
                self.sources.append(x)
            self.constants[key] = numpy_helper.from_array(np.asarray(x), f"c{next(self.numbers)}")
        return self.constants[key].name

    def integers(self, values: Sequence[Any]) -> str:
        """A vector of known numbers and run-time sizes."""
        if all(isinstance(value, int) for value in values):
            return self.name(np.array(values, np.int64))
        parts = [self.integers([v]) if isinstance(v, int) else v.name for v in values]
        return self.node("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]

    def graph(
        self, name: str, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]
    ) -> onnx.GraphProto:
        return helper.make_graph(self.written, name, inputs, outputs, list(self.constants.values()))

    def fresh(self, example: Tensor) -> Value:
        return Value(self, f"v{next(self.numbers)}", example)


def _untyped(name: str, value: Value) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, ELEMENT_TYPES[value.dtype], [None] * value.example.dim())


class OnnxLoop(nn.Module):
    """A Loop as an ONNX Scan, which slices inputs without a copy, or an ONNX Loop, which hands on state without one."""

    def __init__(self, loop: Loop) -> None:
        super().__init__()
        self.body, self.scans = loop.body, not loop.long_state

    def forward(self, state: list[Value], inputs: list[Value]) -> tuple[list[Value], list[Value]]:
        outer = inputs[0].scope
        inner = Scope(outer)
        carried = [inner.fresh(x.example) for x in state]
        if self.scans:
            slices = [inner.fresh(x.example[0]) for x in inputs]
            given, flags = carried + slices, []
        else:
            index, going = inner.fresh(torch.tensor(0)), inner.fresh(torch.tensor(True))
            slices = [Value(inner, inner.node("Gather", x, index), x.example[0]) for x in inputs]
            given, flags = [index, going, *carried], [going]
        next_state, outputs = self.body(list(carried), list(slices))
        # Each output of a body must be made by a node of its own.
        taken, results = {x.name for x in given}, []
        for y in flags + next_state + outputs:
            results.append(_untyped(inner.node("Identity", y) if y.name in taken else y.name, y))
            taken.add(y.name)
        body = inner.graph("body", [_untyped(x.name, x) for x in given], results)
        count = len(next_state) + len(outputs)
        if self.scans:
            names = outer.nodes("Scan", state + inputs, count, body=body, num_scan_inputs=len(inputs))
        else:
            trips = outer.node("Squeeze", inputs[0].size(0))
            names = outer.nodes("Loop", [trips, np.array(True), *state], count, body=body)
        steps = len(inputs[0].example)
        examples = [x.example for x in next_state] + [torch.stack([y.example] * steps) for y in outputs]
        values = [Value(outer, *pair) for pair in zip(names, examples, strict=True)]
        return values[: len(state)], values[len(state) :]


def _native(part: nn.Module) -> nn.Module:
    if isinstance(part, Int8Product):
        return BlockProduct(part) if part.rows is Rows.FEW else IntegerProduct(part)
    return OnnxLoop(part) if type(part) is Loop else part


def lower(graph: Graph) -> onnx.ModelProto:
    signature, scope = graph.signature, Scope()
    module = replaced(graph.module, _native)
    inputs = [Value(scope, port.name, x) for port, x in zip(signature.inputs, graph.example(), strict=True)]
    for port, value in zip(signature.outputs, module(*inputs), strict=True):
        scope.written.append(helper.make_node("Identity", [value.name], [port.name]))
    fixed = {
        axis: sizes.least for axis in signature.ranges if (sizes := signature.file_range(axis)).least == sizes.most
    }

    def described(port: Port) -> onnx.ValueInfoProto:
        shape = [fixed.get(axis, axis) if isinstance(axis, str) else axis for axis in port.shape]
        return helper.make_tensor_value_info(port.name, ELEMENT_TYPES[getattr(torch, port.dtype)], shape)

    ports = [[described(port) for port in side] for side in (signature.inputs, signature.outputs)]
    proto = scope.graph(graph.name, *ports)
    quantised = any(isinstance(part, BlockProduct) for part in module.modules())
    opsets = [helper.make_opsetid("", OPSET), *([helper.make_opsetid(CONTRIB, 1)] if quantised else [])]
    return helper.make_model(proto, opset_imports=opsets, ir_version=IR_VERSION)
