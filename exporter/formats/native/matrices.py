"""Matrix multiplications: how weights are packed, and how int8 weights meet their inputs.

A matrix is cut into panels of 64 columns, and each panel is stored row after row. So one input row reads the weights
from first byte to last, which is what a processor fetches fastest. The last panel may be narrower.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from genexport.exporter.formats.native.program import Compute, MatMul, Number, rounded_up
from genexport.exporter.formats.native.recorder import Recorder, view_of
from genexport.exporter.graph import Rows
from genexport.exporter.precision import MAX_LEVEL, HalfMatMul, Int8MatMul

PANEL = 64
NARROWEST_PANEL = 16
LANE_BYTES = 4  # of an input row that one instruction takes
MAX_WIDE_LEVEL = 2**15 - 1
ZERO_LEVEL = MAX_LEVEL + 1  # 8-bit inputs are unsigned, as x86 wants them
MAX_SUM = 2**31 - 1
LEAST_PEAK = 1e-30  # for a row of zeros


def _panel_width(columns: int) -> int:
    return min(PANEL, rounded_up(columns, NARROWEST_PANEL))


def _cuts_into_panels(columns: int) -> list[slice]:
    """The columns of the whole panels, and those of the narrower one."""
    whole = columns - columns % PANEL
    cuts = [slice(0, whole), slice(whole, None)]
    return [cut for cut in cuts if range(columns)[cut]]


def _packed(weight: Tensor, together: int) -> Tensor:
    """(inputs, columns) -> (panels, inputs, width), for whole panels or for one narrower one.

    One instruction takes `together` inputs, so their weights are stored side by side.
    """
    inputs, columns = weight.shape
    width = _panel_width(columns)
    panels = F.pad(weight, (0, -columns % width)).reshape(inputs // together, together, -1, width)
    return panels.permute(2, 0, 3, 1).reshape(-1, inputs, width).contiguous()


def multiply(recorder: Recorder, x: Tensor, weight: Tensor) -> Tensor:
    """A stand-in (..., inputs) times a constant (inputs, outputs), in float32."""
    inputs, outputs = weight.shape
    if x.stride(-1) != 1 or (x.dim() != 2 and not x.is_contiguous()):
        x = recorder.copy(x)
    rows = x.reshape(-1, inputs)
    result = recorder.fresh((len(rows), rounded_up(outputs, NARROWEST_PANEL)), torch.float32)
    for cut in _cuts_into_panels(outputs):
        packed = recorder.constants.made_from(weight[:, cut], _packed, LANE_BYTES // x.itemsize)
        step = MatMul(recorder.view(result[:, cut]), recorder.view(rows), view_of(packed, packed.values))
        recorder.steps.append(step)
    return result.reshape(*x.shape[:-1], -1)[..., :outputs]


def multiply_stand_ins(recorder: Recorder, a: Tensor, b: Tensor) -> Tensor:
    """(..., rows, inputs) times (..., inputs, columns), as in attention. `b` is packed at run time, if it has to be."""
    columns = b.size(-1)
    if a.stride(-1) != 1:
        a = recorder.copy(a)
    result = recorder.fresh((*a.shape[:-1], rounded_up(columns, NARROWEST_PANEL)), torch.float32)
    for cut in _cuts_into_panels(columns):
        panels = _packed_stand_in(recorder, b[..., cut])
        recorder.steps.append(MatMul(recorder.view(result[..., cut]), recorder.view(a), recorder.view(panels)))
    return result[..., :columns]


def _packed_stand_in(recorder: Recorder, matrices: Tensor) -> Tensor:
    """As `_packed`, for (..., inputs, columns)."""
    *leading, inputs, columns = matrices.shape
    width = _panel_width(columns)
    if columns == width and matrices.stride()[-2:] == (width, 1):
        return matrices.unsqueeze(-3)
    panels = recorder.fresh((*leading, math.ceil(columns / width), inputs, width), torch.float32)
    for i, part in enumerate(matrices.split(width, -1)):
        filled, spare = panels[..., i, :, :].split([part.size(-1), width - part.size(-1)], -1)
        recorder.store(filled, part)
        if spare.numel():  # its results are dropped, but leftover subnormal numbers would slow the processor down
            recorder.steps.append(Compute(recorder.view(spare), Number(0.0, torch.float32)))
    return panels


def reduce_rows(kind: str, recorder: Recorder, x: Tensor) -> Tensor:
    """(..., n) -> (..., 1)"""
    result = recorder.fresh((*x.shape[:-1], 1), x.dtype)
    recorder.steps.append(Compute(recorder.view(result, x.shape), recorder.view(x), along_rows=kind))
    return result


class WidenedMatMul(nn.Module):
    """fp16 weights are widened as they are read. That halves the reading, and the arithmetic stays in fp32."""

    recorder: Recorder

    def __init__(self, matmul: HalfMatMul) -> None:
        super().__init__()
        self.weight = matmul.weight

    def forward(self, x: Tensor) -> Tensor:
        return multiply(self.recorder, x, self.weight)


class IntegerMatMul(nn.Module):
    """int8 weights times inputs of 8 or 16 bits, each row scaled by its own peak or by a known bound."""

    recorder: Recorder

    def __init__(self, matmul: Int8MatMul) -> None:
        super().__init__()
        self.is_bounded = matmul.rows is Rows.BOUNDED
        self.wide_inputs = matmul.wide_inputs
        self.padding = -matmul.inputs % (LANE_BYTES // 2 if self.wide_inputs else LANE_BYTES)
        (levels,) = matmul.levels
        self.levels = F.pad(levels[: matmul.inputs], (0, 0, 0, self.padding))  # (inputs, outputs)
        # Wide inputs get as many levels as they can without any column's sum overflowing.
        heaviest_column = max(int(self.levels.abs().sum(0).max()), 1)
        self.top_level = float(min(MAX_WIDE_LEVEL, MAX_SUM // heaviest_column) if self.wide_inputs else MAX_LEVEL)
        self.sums_of_zero = (self.levels.sum(0) * ZERO_LEVEL).float()
        self.scales = matmul.scales[0, 0] / self.top_level

    def forward(self, x: Tensor) -> Tensor:
        x = F.pad(x, (0, self.padding))
        if self.is_bounded:
            return self._sums(x * self.top_level) * self.scales
        peaks = reduce_rows("peak", self.recorder, x)
        return self._sums(x * (self.top_level / peaks.clamp(min=LEAST_PEAK))) * self.scales * peaks

    def _sums(self, levels: Tensor) -> Tensor:
        if self.wide_inputs:
            return multiply(self.recorder, levels.round().to(torch.int16), self.levels)
        return multiply(self.recorder, (levels + ZERO_LEVEL).round().to(torch.uint8), self.levels) - self.sums_of_zero
