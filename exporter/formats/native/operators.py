"""The steps for each PyTorch call that our graphs make. Each function returns a stand-in for the call's result.

As in the table of ONNX operators, a call is either recorded as PyTorch computes it, or refused.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from genexport.exporter.formats.native.matrices import multiply, multiply_stand_ins, reduce_rows
from genexport.exporter.formats.native.program import Apply, Compute, Expression, Lookup, Number
from genexport.exporter.formats.native.recorder import Recorder
from genexport.exporter.formats.unsupported import require_handled

FLOAT_FUNCTIONS = ("abs", "exp", "gelu", "log", "neg", "round", "sigmoid", "sign", "sqrt", "tanh")
ARITHMETIC = ("add", "sub", "mul", "div", "minimum", "maximum")
COMPARISONS = ("lt", "ge")
CASTS = {
    (torch.float32, torch.int64),
    (torch.float32, torch.int16),
    (torch.float32, torch.uint8),
    (torch.int64, torch.float32),
    (torch.bool, torch.float32),
}


def _computed(recorder: Recorder, shape: Sequence[int], expression: Expression) -> Tensor:
    result = recorder.fresh(shape, expression.dtype)
    recorder.steps.append(Compute(recorder.view(result), expression))
    return result


def _common_type(operands: Sequence[Any]) -> torch.dtype:
    dtypes = {x.dtype for x in operands if isinstance(x, Tensor)}
    require_handled(dtypes in ({torch.float32}, {torch.int64}), "operands that are not all float32 or all int64")
    (dtype,) = dtypes
    fractions = any(isinstance(x, float) for x in operands)
    require_handled(dtype.is_floating_point or not fractions, "a fraction with a tensor of integers")
    return dtype


def _apply(recorder: Recorder, function: str, operands: Sequence[Any], numbers: torch.dtype, to: torch.dtype) -> Tensor:
    """`numbers` is the type for those operands that are Python numbers, and `to` is the result's."""
    shape = np.broadcast_shapes(*(x.shape for x in operands if isinstance(x, Tensor)))
    parts = tuple(recorder.view(x, shape) if isinstance(x, Tensor) else Number(x, numbers) for x in operands)
    return _computed(recorder, shape, Apply(function, parts, to))


def _of_floats(function: str, recorder: Recorder, x: Tensor) -> Tensor:
    require_handled(x.dtype == torch.float32, f"a tensor of {x.dtype}")
    return _apply(recorder, function, [x], x.dtype, x.dtype)


def _binary(function: str, recorder: Recorder, a: Any, b: Any) -> Tensor:
    dtype = _common_type([a, b])
    require_handled(function != "div" or dtype.is_floating_point, "a division of integers")
    return _apply(recorder, function, [a, b], dtype, torch.bool if function in COMPARISONS else dtype)


def _reflected(function: str, recorder: Recorder, b: Any, a: Any) -> Tensor:
    return _binary(function, recorder, a, b)


def where(recorder: Recorder, condition: Tensor, chosen: Any, other: Any) -> Tensor:
    """Only as torch.where: the method of that name takes its condition second."""
    require_handled(condition.dtype == torch.bool, "the method `where`")
    dtype = _common_type([chosen, other])
    return _apply(recorder, "where", [condition, chosen, other], dtype, dtype)


def clamp(recorder: Recorder, x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    for function, bound in (("at_least", min), ("at_most", max)):
        require_handled(not isinstance(bound, Tensor), "a tensor as a bound")
        if bound is not None:
            x = _binary(function, recorder, x, bound)
    return x


def hardtanh(
    recorder: Recorder, x: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    require_handled(not inplace, "inplace=True")
    return clamp(recorder, x, min_val, max_val)


def relu(recorder: Recorder, x: Tensor, inplace: bool = False) -> Tensor:
    require_handled(not inplace, "inplace=True")
    return clamp(recorder, x, min=0)


def to(recorder: Recorder, x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype == dtype:
        return x
    require_handled((x.dtype, dtype) in CASTS, f"{x.dtype} to {dtype}")
    return _apply(recorder, "cast", [x], x.dtype, dtype)


def _reduce(kind: str, recorder: Recorder, x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    require_handled(isinstance(dim, int), "several axes")
    if x.dtype == torch.bool and kind == "sum":  # a count, which floats hold exactly at these sizes
        return to(recorder, _reduce(kind, recorder, to(recorder, x, torch.float32), dim, keepdim), torch.int64)
    require_handled(x.dtype == torch.float32, f"a tensor of {x.dtype}")
    result = reduce_rows(kind, recorder, x.movedim(dim, -1)).movedim(-1, dim)
    return result if keepdim else result.squeeze(dim)


def cumsum(recorder: Recorder, x: Tensor, dim: int) -> Tensor:
    require_handled(x.dtype == torch.float32, f"a tensor of {x.dtype}")
    result = recorder.fresh(x.shape, x.dtype)
    out, source = (recorder.view(each.movedim(dim, -1)) for each in (result, x))
    recorder.steps.append(Compute(out, source, along_rows="cumsum"))
    return result


def cat(recorder: Recorder, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    sizes = [part.size(dim) for part in parts]
    shape = list(parts[0].shape)
    shape[dim] = sum(sizes)
    result = recorder.fresh(shape, _common_type(parts))
    for target, part in zip(result.split(sizes, dim), parts, strict=True):
        require_handled(target.shape == part.shape, "parts that do not fit together")
        recorder.store(target, part)
    if dim == 0:
        recorder.joined_from[recorder.view(result)] = parts
    return result


def pad(
    recorder: Recorder, x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    require_handled(mode == "constant" and min(pad) >= 0, "anything but adding constants")
    for i in range(len(pad) // 2):  # PyTorch gives (before, after) for the last axes, the last first
        axis = x.dim() - 1 - i
        fills = []
        for amount in pad[2 * i : 2 * i + 2]:
            shape = (*x.shape[:axis], amount, *x.shape[axis + 1 :])
            fills.append(torch.empty(shape, dtype=x.dtype) if amount == 0 else _filled(recorder, shape, value, x.dtype))
        if any(fill.numel() for fill in fills):
            x = cat(recorder, [fills[0], x, fills[1]], axis)
    return x


def _filled(recorder: Recorder, shape: Sequence[int], value: float | None, dtype: torch.dtype) -> Tensor:
    return _computed(recorder, shape, Number(value or 0, dtype))


def _looked_up(recorder: Recorder, table: Tensor, dim: int, index: Tensor, shape: Sequence[int]) -> Tensor:
    """Along `dim` of the table. Its first entry there, and the index, are broadcast to `shape`."""
    require_handled((table.dtype, index.dtype) == (torch.float32, torch.int64), "anything but floats at int64 indices")
    whole = recorder.view(table)
    first = whole.first_along(dim).broadcast_to(shape)
    lookup = Lookup(first, recorder.view(index, shape), step=whole.strides[dim], count=whole.shape[dim])
    return _computed(recorder, shape, lookup)


def gather(recorder: Recorder, x: Tensor, dim: int, index: Tensor) -> Tensor:
    sizes = list(x.shape)
    sizes[dim] = index.size(dim)
    require_handled(sizes == list(index.shape), "an index that leaves out part of another axis")
    return _looked_up(recorder, x, dim, index, index.shape)


def embedding(
    recorder: Recorder, index: Tensor, table: Tensor, max_norm: float | None = None, **for_training: Any
) -> Tensor:
    require_handled(max_norm is None, "max_norm")
    return _looked_up(recorder, table, 0, index.unsqueeze(-1), (*index.shape, table.size(1)))


def matmul(recorder: Recorder, a: Tensor, b: Tensor) -> Tensor:
    require_handled(a.dtype == b.dtype == torch.float32, "anything but float32")
    if not recorder.is_stand_in(b):
        require_handled(b.dim() == 2, "a constant that is not one matrix")
        return multiply(recorder, a, b)
    if not recorder.is_stand_in(a):
        require_handled(a.dim() == b.dim() == 2, "a constant times anything but one matrix")
        return multiply(recorder, b.T, a.T).T
    require_handled(a.dim() == b.dim() >= 2 and a.shape[:-2] == b.shape[:-2], "broadcasting")
    if a.size(-2) == 1 and b.stride(-2) == 1:  # one row does not repay the transposing of b into panels
        return _reduce("sum", recorder, _binary("mul", recorder, a, b.mT), -1).unsqueeze(-2)
    return multiply_stand_ins(recorder, a, b)


# By the name of a PyTorch call, without its underscores.
OPERATORS: dict[str, Callable[..., Tensor]] = {
    **{name: partial(_of_floats, name) for name in FLOAT_FUNCTIONS},
    **{name: partial(_binary, name) for name in (*ARITHMETIC, *COMPARISONS)},
    **{f"r{name}": partial(_reflected, name) for name in ("sub", "div")},
    **{f.__name__: f for f in (where, clamp, hardtanh, relu, to, cumsum, cat, pad, gather, embedding, matmul)},
    "long": partial(to, dtype=torch.int64),
    "sum": partial(_reduce, "sum"),
    "amax": partial(_reduce, "max"),
}


def addmm(addend: Tensor, x: Tensor, weight: Tensor, beta: float = 1.0) -> Tensor:
    return torch.matmul(x, weight) + (addend if beta == 1.0 else addend * beta)


def mean(x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    return x.sum(dim, keepdim) / x.size(dim)


def softmax(x: Tensor, dim: int) -> Tensor:
    weights = (x - x.amax(dim, keepdim=True)).exp()
    return weights * (1.0 / weights.sum(dim, keepdim=True))


def log_softmax(x: Tensor, dim: int) -> Tensor:
    below_peak = x - x.amax(dim, keepdim=True)
    return below_peak - below_peak.exp().sum(dim, keepdim=True).log()


def layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    require_handled(len(shape) == 1, "several axes")
    centred = x - x.mean(-1, keepdim=True)
    result = centred * (1.0 / ((centred * centred).mean(-1, keepdim=True) + eps).sqrt())
    if weight is not None:
        result = result * weight
    return result if bias is None else result + bias


# Calls that are recorded as the simpler calls that they make.
COMPOSITES: dict[str, Callable[..., Tensor]] = {f.__name__: f for f in (addmm, mean, softmax, log_softmax, layer_norm)}
