"""The ONNX nodes for each PyTorch call that our graphs make. Each function returns the names of its results.

A function names every argument that it handles, and calls `require_handled` on their values. So a call is
either written exactly as PyTorch computes it, or refused.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper

from genexport.exporter.formats.onnx.scope import Operators, Scope, Value
from genexport.exporter.formats.unsupported import require_handled

END = np.iinfo(np.int64).max
ELEMENT_TYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.float16: TensorProto.FLOAT16,
    torch.int64: TensorProto.INT64,
    torch.bool: TensorProto.BOOL,
}
# Calls that are one node with the same operands.
UNARY = {
    "abs": "Abs", "exp": "Exp", "gelu": "Gelu", "log": "Log", "neg": "Neg", "relu": "Relu", "round": "Round",
    "sigmoid": "Sigmoid", "sign": "Sign", "sqrt": "Sqrt", "tanh": "Tanh",
}  # fmt: skip
BINARY = {
    "add": "Add", "ge": "GreaterOrEqual", "lt": "Less", "minimum": "Min", "mod": "Mod", "mul": "Mul", "sub": "Sub",
    "truediv": "Div",
}  # fmt: skip
PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _is_number(x: Any) -> bool:
    return isinstance(x, int | float)


def _number(value: float, dtype: torch.dtype) -> np.ndarray:
    require_handled(_is_number(value), "a tensor in place of a number")
    require_handled(dtype.is_floating_point or isinstance(value, int), "a fraction with a tensor of integers")
    return np.array(value, helper.tensor_dtype_to_np_dtype(ELEMENT_TYPES[dtype]))


def _unpacked(arguments: tuple[Any, ...]) -> Sequence[Any]:
    """PyTorch takes both f(1, 2) and f((1, 2))."""
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], list | tuple) else arguments


def _of_one_type(operands: Sequence[Any]) -> list[Any]:
    """With numbers as constants of the tensors' type. ONNX promotes no types."""
    dtypes = {x.dtype for x in operands if not _is_number(x)}
    require_handled(len(dtypes) == 1, "operands that are not of one type")
    (dtype,) = dtypes
    return [_number(x, dtype) if _is_number(x) else x for x in operands]


def _unary(kind: str, scope: Scope, x: Value, inplace: bool = False) -> str:
    require_handled(not inplace, "inplace=True")
    require_handled(x.dtype.is_floating_point or kind in ("Abs", "Neg", "Sign"), "a tensor of integers")
    return scope.node(kind, x)


def _binary(kind: str, scope: Scope, a: Any, b: Any) -> str:
    dtype = (b if _is_number(a) else a).dtype
    require_handled(dtype != torch.bool, "arithmetic on booleans")
    # ONNX's Div rounds integers, and its Mod takes PyTorch's sign only for them.
    require_handled(kind != "Div" or dtype.is_floating_point, "a division of integers")
    require_handled(kind != "Mod" or not dtype.is_floating_point, "a remainder of floats")
    return scope.node(kind, *_of_one_type([a, b]))


def where(scope: Scope, condition: Value, chosen: Any, other: Any) -> str:
    """Only as torch.where: the method of that name takes its condition second."""
    require_handled(
        condition.dtype == torch.bool and getattr(chosen, "dtype", None) != torch.bool, "the method `where`"
    )
    return scope.node("Where", condition, *_of_one_type([chosen, other]))


def _along(kind: str, scope: Scope, x: Value, dim: int) -> str:
    return scope.node(kind, x, axis=dim)


def squeeze(scope: Scope, x: Value, dim: int) -> str:
    require_handled(isinstance(dim, int) and x.example.size(dim) == 1, "anything but one axis of size 1")
    return scope.node("Squeeze", x, scope.integers([dim]))


def unsqueeze(scope: Scope, x: Value, dim: int) -> str:
    return scope.node("Unsqueeze", x, scope.integers([dim]))


def _reduce(kind: str, scope: Scope, x: Value, dim: int, keepdim: bool = False) -> str:
    require_handled(isinstance(dim, int), "several axes")
    axes = scope.integers([dim])
    if x.dtype != torch.bool:
        return scope.node(kind, x, axes, keepdims=int(keepdim))
    require_handled(kind == "ReduceSum", "a tensor of booleans")
    # A count. ONNX Runtime sums floats faster than integers, and exactly at these sizes.
    count = scope.node(kind, scope.node("Cast", x, to=TensorProto.FLOAT), axes, keepdims=int(keepdim))
    return scope.node("Cast", count, to=TensorProto.INT64)


def to(scope: Scope, x: Value, dtype: torch.dtype) -> str:
    require_handled(isinstance(dtype, torch.dtype) and dtype in ELEMENT_TYPES, f"the target {dtype}")
    return x.name if x.dtype == dtype else scope.node("Cast", x, to=ELEMENT_TYPES[dtype])


def type_as(scope: Scope, constant: torch.Tensor, like: Value) -> str:
    """Makes a constant a value of the graph, so that what is computed from it is recorded too."""
    require_handled(constant.dtype == like.dtype, "a change of type")
    return scope.name(constant)


def addmm(scope: Scope, addend: Any, x: Value, weight: torch.Tensor, beta: float = 1.0) -> str:
    return scope.node("Gemm", x, weight, addend, beta=float(beta))


def matmul(scope: Scope, a: Any, b: Any) -> str:
    """ONNX Runtime starts a Gemm faster than a MatMul, and fuses an activation into it."""
    flat = a.dtype == torch.float32 and all(getattr(x, "example", x).dim() == 2 for x in (a, b))
    return scope.node("Gemm" if flat else "MatMul", a, b)


def cat(scope: Scope, parts: Sequence[Value], dim: int = 0) -> str:
    return scope.node("Concat", *_of_one_type(parts), axis=dim) if len(parts) > 1 else parts[0].name


def chunk(scope: Scope, x: Value, chunks: int, dim: int = 0) -> list[str]:
    return scope.nodes("Split", [x], chunks, axis=dim, num_outputs=chunks) if chunks > 1 else [x.name]


def split(scope: Scope, x: Value, sizes: list[int], dim: int = 0) -> list[str]:
    require_handled(isinstance(sizes, list | tuple), "one size for all the pieces")
    return scope.nodes("Split", [x, scope.integers(sizes)], len(sizes), axis=dim)


def getitem(scope: Scope, x: Value, index: Any) -> str:
    """One whole number, or slices around at most one ellipsis."""
    if type(index) is int:
        return scope.node("Gather", x, _number(index, torch.int64))
    items = index if isinstance(index, tuple) else (index,)
    cuts = list[slice]()
    for item in items:
        require_handled(item is Ellipsis or isinstance(item, slice), "an index that is not a slice")
        cuts += [slice(None)] * (x.example.dim() + 1 - len(items)) if item is Ellipsis else [item]
    axes = {
        axis: cut for axis, cut in enumerate(cuts) if any(part is not None for part in (cut.start, cut.stop, cut.step))
    }
    if not axes:
        return x.name
    starts = scope.integers([0 if cut.start is None else cut.start for cut in axes.values()])
    ends = scope.integers([END if cut.stop is None else cut.stop for cut in axes.values()])
    operands = [starts, ends, scope.integers(list(axes))]
    if any(cut.step is not None for cut in axes.values()):
        operands.append(scope.integers([1 if cut.step is None else cut.step for cut in axes.values()]))
    return scope.node("Slice", x, *operands)


def size(scope: Scope, x: Value, dim: int) -> str:
    axis = dim % x.example.dim()
    return scope.node("Shape", x, start=axis, end=axis + 1)


def reshape(scope: Scope, x: Value, *shape: Any) -> str:
    sizes = _unpacked(shape)
    require_handled(not any(_is_number(size) and size == 0 for size in sizes), "a size of 0")  # to ONNX it means "keep"
    return scope.node("Reshape", x, scope.integers(sizes))


def flatten(scope: Scope, x: Value, start_dim: int = 0, end_dim: int = -1) -> str:
    rank = x.example.dim()
    first = start_dim % rank
    last = end_dim % rank
    if (first, last) == (0, rank - 2):
        return scope.node("Flatten", x, axis=rank - 1)
    shape = scope.integers([0] * first + [-1])  # a 0 keeps that axis
    if last < rank - 1:
        shape = scope.node("Concat", shape, scope.node("Shape", x, start=last + 1), axis=0)
    return scope.node("Reshape", x, shape)


def permute(scope: Scope, x: Value, *order: Any) -> str:
    return scope.node("Transpose", x, perm=[axis % x.example.dim() for axis in _unpacked(order)])


def pad(scope: Scope, x: Value, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> str:
    # PyTorch gives (before, after) for the last axes, the last first. ONNX wants every before, then every after.
    unpadded = [0] * (x.example.dim() - len(pad) // 2)
    before = unpadded + list(pad[0::2])[::-1]
    after = unpadded + list(pad[1::2])[::-1]
    amounts = scope.integers(before + after)
    if mode == "constant":
        return scope.node("Pad", x, amounts, _number(value or 0, x.dtype))
    require_handled(all(_is_number(amount) and amount >= 0 for amount in pad), f"cutting in the mode {mode}")
    return scope.node("Pad", x, amounts, mode=PAD_MODES[mode])


def clamp(scope: Scope, x: Value, min: float | None = None, max: float | None = None) -> str:
    return scope.node("Clip", x, *("" if bound is None else _number(bound, x.dtype) for bound in (min, max)))


def hardtanh(scope: Scope, x: Value, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> str:
    """Unlike a Clip, a HardSigmoid is fused into the Gemm before it."""
    require_handled(not inplace, "inplace=True")
    unit = (min_val, max_val) == (0.0, 1.0)
    return scope.node("HardSigmoid", x, alpha=1.0, beta=0.0) if unit else clamp(scope, x, min_val, max_val)


def cumsum(scope: Scope, x: Value, dim: int) -> str:
    require_handled(x.dtype != torch.bool, "a tensor of booleans")
    return scope.node("CumSum", x, _number(dim % x.example.dim(), torch.int64))


def gather(scope: Scope, x: Value, dim: int, index: Value) -> str:
    return scope.node("GatherElements", x, index, axis=dim)


def embedding(
    scope: Scope, index: Value, table: torch.Tensor, max_norm: float | None = None, **for_training: Any
) -> str:
    require_handled(max_norm is None, "max_norm")
    require_handled(
        for_training.keys() <= {"padding_idx", "norm_type", "scale_grad_by_freq", "sparse"}, "a new argument"
    )
    return scope.node("Gather", table, index, axis=0)


def layer_norm(scope: Scope, x: Value, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> str:
    require_handled(len(shape) == 1 and weight is not None and bias is not None, "several axes, or no weight or bias")
    return scope.node("LayerNormalization", x, weight, bias, epsilon=eps)


OPERATORS: Operators = {
    **{name: partial(_unary, kind) for name, kind in UNARY.items()},
    **{name: partial(_binary, kind) for name, kind in BINARY.items()},
    **{f.__name__: f for f in (to, addmm, cat, chunk, split, getitem, size, reshape, flatten, permute, pad, clamp)},
    **{f.__name__: f for f in (type_as, matmul, hardtanh, cumsum, gather, embedding, layer_norm, where)},
    **{f.__name__: f for f in (squeeze, unsqueeze)},
    "addmm_": addmm,  # for an addend that is not read again
    "long": partial(to, dtype=torch.int64),
    "softmax": partial(_along, "Softmax"),
    "log_softmax": partial(_along, "LogSoftmax"),
    "sum": partial(_reduce, "ReduceSum"),
    "mean": partial(_reduce, "ReduceMean"),
    "amax": partial(_reduce, "ReduceMax"),
}
