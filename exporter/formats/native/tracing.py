"""Runs a graph's module on stand-ins, and turns each PyTorch call that it makes into steps."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from genexport.exporter.formats.native.loops import RecordedLoop
from genexport.exporter.formats.native.matrices import IntegerMatMul, WidenedMatMul
from genexport.exporter.formats.native.operators import COMPOSITES, OPERATORS
from genexport.exporter.formats.native.program import Program, Repeat
from genexport.exporter.formats.native.recorder import Constants, Recorder
from genexport.exporter.formats.unsupported import call_from, require_handled
from genexport.exporter.graph import Graph, Loop, replaced
from genexport.exporter.precision import HalfMatMul, Int8MatMul
from genexport.runtime.bundle.signature import BATCH, SAMPLES, Port

FORMAT = "native code"
# Calls that read no element: they give a view, or a fact such as a size. "get" is any attribute.
READING_NOTHING = {
    "get", "dim", "size", "stride", "numel", "len", "is_contiguous", "storage_offset", "untyped_storage",
    "chunk", "split", "squeeze", "unsqueeze", "permute", "movedim",
}  # fmt: skip
RESHAPES = {"reshape", "flatten"}  # a view where the strides allow it, and otherwise a copy
LEAST_READ_IN_PLACE = 2**14  # bytes in one row of an input
RECORDED_FORMS = {Loop: RecordedLoop, HalfMatMul: WidenedMatMul, Int8MatMul: IntegerMatMul}


class Recording(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder = self.recorder
        kwargs = kwargs or {}
        name = function.__name__.strip("_")
        if name in READING_NOTHING:
            return function(*args, **kwargs)
        operands = _flattened([*args, *kwargs.values()])
        if not any(map(recorder.is_stand_in, operands)):  # it is computed from constants alone, so it is done now
            return function(*args, **kwargs)

        if name == "getitem":
            indices = operands[1:]
            require_handled(not any(isinstance(x, Tensor) for x in indices), "A tensor cannot be an index.")
            result = function(*args)
            require_handled(recorder.is_stand_in(result), "An index must be made of numbers and slices.")
            return result
        if name in RESHAPES:
            result = function(*args, **kwargs)
            return result if recorder.is_stand_in(result) else function(recorder.copy(args[0]), *args[1:], **kwargs)
        # The addend of addmm_ is never read again, so it need not change.
        in_place = function.__name__ == f"{name}_" and name != "addmm"
        require_handled(not in_place, f"`{name}_` changes a tensor in place.")
        if name in COMPOSITES:
            with self:
                return call_from(COMPOSITES, FORMAT, name, *args, **kwargs)
        return call_from(OPERATORS, FORMAT, name, recorder, *args, **kwargs)


def _flattened(arguments: list[Any]) -> list[Any]:
    flat: list[Any] = []
    for argument in arguments:
        flat += argument if isinstance(argument, list | tuple) else [argument]
    return flat


def _recorded_form(part: nn.Module) -> nn.Module:
    form = RECORDED_FORMS.get(type(part))
    return part if form is None else form(part)


def _input(recorder: Recorder, port: Port, sizes: Mapping[str, int]) -> Tensor:
    """Copying a large input, such as a cache of keys, could take longer than all the arithmetic."""
    shape = port.sized(sizes)
    dtype = getattr(torch, port.dtype)
    is_made_of_rows = port.shape == (BATCH, *shape[1:])
    if is_made_of_rows and SAMPLES not in sizes and math.prod(shape[1:]) * dtype.itemsize >= LEAST_READ_IN_PLACE:
        return recorder.callers_array(shape, dtype)
    return recorder.fresh(shape, dtype)


class Tracer:
    """Makes the programs of one graph, one for each size. They share their constants."""

    def __init__(self, graph: Graph) -> None:
        self.signature = graph.signature
        self.module = replaced(graph.module, _recorded_form)
        self.constants = Constants()

    def program(self, sizes: Mapping[str, int]) -> Program:
        recorder = Recorder(self.constants)
        for part in self.module.modules():
            if isinstance(part, RecordedLoop | WidenedMatMul | IntegerMatMul):
                part.recorder = recorder
        inputs = [_input(recorder, port, sizes) for port in self.signature.inputs]
        with torch.no_grad(), Recording(recorder):
            outputs = self.module(*inputs)
        # A caller may take an output in the array of an input, so no output may still lie in one.
        given = {recorder.view(x).memory for x in inputs}
        outputs = [
            y if y.is_contiguous() and recorder.view(y).memory not in given else recorder.copy(y) for y in outputs
        ]

        if SAMPLES in sizes:
            # The program is made for the most samples. A shorter call leaves the rest unset, and stops its loop early.
            loops = [step for step in recorder.steps if isinstance(step, Repeat)]
            one_turn_a_stride = [loop.turns * self.signature.stride for loop in loops] == [sizes[SAMPLES]]
            require_handled(one_turn_a_stride, "A graph that takes samples must step along them in one Loop.")
            loops[0].follows_samples = True
        return Program(dict(sizes), list(map(recorder.view, inputs)), list(map(recorder.view, outputs)), recorder.steps)
