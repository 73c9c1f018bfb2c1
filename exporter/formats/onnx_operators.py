"""The ONNX nodes for each PyTorch call that our graphs make. Each function returns the names of its results."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from onnx import TensorProto, helper

if TYPE_CHECKING:
    from genexport.exporter.formats.onnx_lowering import Scope, Value

END = np.iinfo(np.int64).max
ELEMENT_TYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.float16: TensorProto.FLOAT16,
    torch.int64: TensorProto.INT64,
    torch.bool: TensorProto.BOOL,
}
# Calls that are one node with the same operands.
DIRECT = {
    "abs": "Abs", "add": "Add", "exp": "Exp", "ge": "GreaterOrEqual", "gelu": "Gelu",
    "log": "Log", "lt": "Less", "minimum": "Min", "mod": "Mod", "mul": "Mul", "neg": "Neg", "relu": "Relu",
    "round": "Round", "sigmoid": "Sigmoid", "sign": "Sign", "sub": "Sub", "tanh": "Tanh", "truediv": "Div",
    "where": "Where",
}  # fmt: skip


def _number(value: float, dtype: torch.dtype) -> np.ndarray:
    return np.array(value, helper.tensor_dtype_to_np_dtype(ELEMENT_TYPES[dtype]))


def _direct(kind: str, scope: "Scope", *operands: Any) -> str:
    dtype = next(x.dtype for x in reversed(operands) if not isinstance(x, int | float))
    return scope.node(kind, *(_number(x, dtype) if isinstance(x, int | float) else x for x in operands))


def _along(kind: str, scope: "Scope", x: "Value", dim: int) -> str:
    return scope.node(kind, x, axis=dim)


def _with_axes(kind: str, scope: "Scope", x: "Value", dim: int) -> str:
    return scope.node(kind, x, scope.integers([dim]))


def _reduce(kind: str, scope: "Scope", x: "Value", dim: int, keepdim: bool = False) -> str:
    axes = scope.integers([dim])
    if x.dtype != torch.bool:
        return scope.node(kind, x, axes, keepdims=int(keepdim))
    # A count. ONNX Runtime sums floats faster than integers, and exactly at these sizes.
    count = scope.node(kind, scope.node("Cast", x, to=TensorProto.FLOAT), axes, keepdims=int(keepdim))
    return scope.node("Cast", count, to=TensorProto.INT64)


def to(scope: "Scope", x: "Value", dtype: torch.dtype) -> str:
    return x.name if x.dtype == dtype else scope.node("Cast", x, to=ELEMENT_TYPES[dtype])


def type_as(scope: "Scope", constant: torch.Tensor, like: "Value") -> str:
    """Makes a constant a value of the graph, so that what is computed from it is recorded too."""
    return scope.name(constant)


def addmm(scope: "Scope", addend: Any, x: "Value", weight: torch.Tensor, beta: float = 1.0) -> str:
    return scope.node("Gemm", x, weight, addend, beta=float(beta))


def matmul(scope: "Scope", a: Any, b: Any) -> str:
    """ONNX Runtime starts a Gemm faster than a MatMul, and fuses an activation into it."""
    flat = a.dtype == torch.float32 and all(getattr(x, "example", x).dim() == 2 for x in (a, b))
    return scope.node("Gemm" if flat else "MatMul", a, b)


def cat(scope: "Scope", parts: Sequence["Value"], dim: int = 0) -> str:
    return scope.node("Concat", *parts, axis=dim) if len(parts) > 1 else parts[0].name


def chunk(scope: "Scope", x: "Value", chunks: int, dim: int = 0) -> list[str]:
    return scope.nodes("Split", [x], chunks, axis=dim, num_outputs=chunks) if chunks > 1 else [x.name]


def split(scope: "Scope", x: "Value", sizes: list[int], dim: int) -> list[str]:
    return scope.nodes("Split", [x, scope.integers(sizes)], len(sizes), axis=dim)


def getitem(scope: "Scope", x: "Value", index: Any) -> str:
    if isinstance(index, int):
        return scope.node("Gather", x, _number(index, torch.int64))
    cuts = index if isinstance(index, tuple) else (index,)
    if cuts[0] is Ellipsis:
        cuts = (slice(None),) * (x.example.dim() + 1 - len(cuts)) + cuts[1:]
    axes = {axis: cut for axis, cut in enumerate(cuts) if cut != slice(None)}
    if not axes:
        return x.name
    starts = scope.integers([0 if cut.start is None else cut.start for cut in axes.values()])
    ends = scope.integers([END if cut.stop is None else cut.stop for cut in axes.values()])
    return scope.node("Slice", x, starts, ends, scope.integers(list(axes)))


def size(scope: "Scope", x: "Value", dim: int) -> str:
    axis = dim % x.example.dim()
    return scope.node("Shape", x, start=axis, end=axis + 1)


def reshape(scope: "Scope", x: "Value", *shape: Any) -> str:
    return scope.node("Reshape", x, scope.integers(shape))


def flatten(scope: "Scope", x: "Value", first: int, last: int) -> str:
    """Merges the trailing axes, or all but the last."""
    if last == x.example.dim() - 1:
        return reshape(scope, x, *[0] * first, -1)
    return scope.node("Flatten", x, axis=last + 1)


def permute(scope: "Scope", x: "Value", *order: int) -> str:
    return scope.node("Transpose", x, perm=order)


def pad(scope: "Scope", x: "Value", amounts: Sequence[int], mode: str = "constant", value: float | None = None) -> str:
    before, after = ([0] * (x.example.dim() - len(amounts) // 2) + list(amounts[side::2])[::-1] for side in (0, 1))
    return scope.node("Pad", x, scope.integers(before + after), _number(value or 0.0, x.dtype))


def clamp(scope: "Scope", x: "Value", min: float | None = None, max: float | None = None) -> str:
    return scope.node("Clip", x, *("" if bound is None else _number(bound, x.dtype) for bound in (min, max)))


def hardtanh(scope: "Scope", x: "Value", min_val: float, max_val: float, **unused: Any) -> str:
    """Unlike a Clip, a HardSigmoid is fused into the Gemm before it."""
    unit = (min_val, max_val) == (0.0, 1.0)
    return scope.node("HardSigmoid", x, alpha=1.0, beta=0.0) if unit else clamp(scope, x, min_val, max_val)


def cumsum(scope: "Scope", x: "Value", dim: int) -> str:
    return scope.node("CumSum", x, _number(dim % x.example.dim(), torch.int64))


def gather(scope: "Scope", x: "Value", dim: int, index: "Value") -> str:
    return scope.node("GatherElements", x, index, axis=dim)


def embedding(scope: "Scope", index: "Value", table: torch.Tensor, **unused: Any) -> str:
    return scope.node("Gather", table, index, axis=0)


def layer_norm(scope: "Scope", x: "Value", shape: Sequence[int], weight: Any, bias: Any, eps: float) -> str:
    return scope.node("LayerNormalization", x, weight, bias, epsilon=eps)


OPERATORS: dict[str, Callable[..., str | list[str]]] = {
    **{name: partial(_direct, kind) for name, kind in DIRECT.items()},
    **{f.__name__: f for f in (to, addmm, cat, chunk, split, getitem, size, reshape, flatten, permute, pad, clamp)},
    **{f.__name__: f for f in (type_as, matmul, hardtanh, cumsum, gather, embedding, layer_norm)},
    "addmm_": addmm,
    "long": partial(to, dtype=torch.int64),
    "softmax": partial(_along, "Softmax"),
    "log_softmax": partial(_along, "LogSoftmax"),
    "squeeze": partial(_with_axes, "Squeeze"),
    "unsqueeze": partial(_with_axes, "Unsqueeze"),
    "sum": partial(_reduce, "ReduceSum"),
    "mean": partial(_reduce, "ReduceMean"),
    "amax": partial(_reduce, "ReduceMax"),
}
