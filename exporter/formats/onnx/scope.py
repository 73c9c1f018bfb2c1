"""Records ONNX nodes while a module runs on stand-ins for its tensors."""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, partialmethod
from typing import Any, NoReturn

import numpy as np
import onnx
import torch
from onnx import helper
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from genexport.exporter.formats.unsupported import UnsupportedCallError, call_from

# By the name of a PyTorch call: a function that records its nodes, and returns the names of their results.
Operators = Mapping[str, Callable[..., str | list[str]]]
# Turns an array and a name into an initializer.
Store = Callable[[np.ndarray, str], onnx.TensorProto]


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

    def __init__(self, operators: Operators, store: Store, numbers: Iterator[int] | None = None) -> None:
        self.operators = operators
        self.store = store
        self.written: list[onnx.NodeProto] = []
        self.numbers = numbers or itertools.count()  # for names, which are unique across all scopes
        self.constants: dict[Any, onnx.TensorProto] = {}
        self.sources: list[Tensor] = []  # keeps each address in `constants` taken

    def inner(self) -> "Scope":
        """For the body of a loop."""
        return Scope(self.operators, self.store, self.numbers)

    def call(self, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Record one PyTorch call, and compute its example."""
        examples, keywords = tree_map(_example, (args, kwargs))
        example = function(*examples, **keywords)
        names = call_from(self.operators, "ONNX", name, self, *args, **kwargs)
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
        """The name that a node refers to `x` by. A constant is stored when it is first used."""
        if isinstance(x, str):
            return x
        if isinstance(x, Value):
            return x.name
        identity = (x.data_ptr(), x.stride()) if isinstance(x, Tensor) else x.tobytes()
        key = (identity, x.shape, x.dtype)
        if key not in self.constants:
            if isinstance(x, Tensor):
                self.sources.append(x)
            self.constants[key] = self.store(np.asarray(x), f"c{next(self.numbers)}")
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
