"""The function that computes an expression for some rows. Steps that differ only in their addresses share one.

Its arguments are the number of rows, and then the address and the row stride of each view, the result first.
Vectors have 16 lanes on every processor, so that sums are always added up in the same order.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from genexport.exporter.formats.native.llvm import vector_math
from genexport.exporter.formats.native.llvm.code import BIT, BYTE, FLOAT, INT, LONG, SHORT, Code, Value, suffix, vector
from genexport.exporter.formats.native.llvm.vector_math import Vector
from genexport.exporter.formats.native.program import (
    Apply,
    Buffer,
    Compute,
    Expression,
    Lookup,
    Number,
    View,
    views_in,
    with_views,
)

LANES = 16
STORED_AS = {torch.float32: FLOAT, torch.int64: LONG, torch.int16: SHORT, torch.uint8: BYTE, torch.bool: BYTE}
ANYWHERE = Buffer(0)


def _larger_magnitude(a: Vector, b: Vector) -> Vector:
    """The bits of positive floats sort like integers, with NaN last. That comparison is one instruction."""
    a, b = (abs(x).converted("bitcast", INT) for x in (a, b))
    return vector_math.maximum(a, b).converted("bitcast", FLOAT)


# How two values are combined, and the value that changes nothing.
REDUCTIONS: dict[str, tuple[Callable[[Vector, Vector], Vector], float]] = {
    "sum": (Vector.__add__, 0.0),
    "max": (vector_math.maximum, -math.inf),
    "peak": (_larger_magnitude, 0.0),
}


@dataclass(frozen=True)
class RowKernel:
    """Its views are single rows that lie nowhere."""

    out: View
    expression: Expression
    along_rows: str | None

    @classmethod
    def of(cls, step: Compute) -> "RowKernel":
        def one_row(view: View) -> View:
            return View(ANYWHERE, 0, view.shape[-1:] or (1,), view.strides[-1:] or (0,), view.dtype)

        return cls(one_row(step.out), with_views(step.expression, one_row), step.along_rows)

    @property
    def argument_count(self) -> int:
        return 1 + 2 * (1 + len(views_in(self.expression)))

    def write(self, code: Code, instruction_set: str) -> None:
        rows, *places = code.arguments
        with code.counting(rows) as row:
            pairs = zip(places[::2], places[1::2], strict=True)
            out, *operands = (code.plus(address, row, stride) for address, stride in pairs)
            writer = RowWriter(code, self, out, operands)
            if self.along_rows is None:
                writer.store_each()
            elif self.along_rows == "cumsum":
                writer.store_running_sums()
            else:
                writer.store_reduced(*REDUCTIONS[self.along_rows])


@dataclass(frozen=True)
class Piece:
    """Some neighbouring elements of a row."""

    first: Value | int
    lanes: int


class RowWriter:
    def __init__(self, code: Code, kernel: RowKernel, out: Value, operands: list[Value]) -> None:
        self.code = code
        self.kernel = kernel
        self.out = out
        self.operands = operands  # where the row starts, for each view of the expression

    def store_each(self) -> None:
        for piece in self._pieces(LANES):
            self._store(self._result(piece), piece)

    def store_running_sums(self) -> None:
        total = self.code.variable(vector(FLOAT, 1)([0.0]))
        for piece in self._pieces(1):
            running = Vector(self.code, total.get()) + self._result(piece)
            total.set(running.value)
            self._store(running, piece)

    def store_reduced(self, combine: Callable[[Vector, Vector], Vector], neutral: float) -> None:
        code = self.code
        totals = code.variable(vector(FLOAT, LANES)([neutral] * LANES))
        for piece in self._pieces(LANES):
            x = self._result(piece)
            padded = code.lanes_of(x.value, [min(lane, piece.lanes) for lane in range(LANES)], x.like(neutral))
            totals.set(combine(Vector(code, totals.get()), Vector(code, padded)).value)
        total = totals.get()
        while (count := total.type.count) > 1:
            low, high = (Vector(code, code.lanes_of(total, range(half, half + count // 2))) for half in (0, count // 2))
            total = combine(low, high).value
        code.write(self.out, total)

    def _pieces(self, lanes: int) -> Iterator[Piece]:
        """The first is the body of a loop over the whole vectors, and the second is what remains."""
        whole, remainder = divmod(self.kernel.out.shape[0], lanes)
        if whole:
            with self.code.counting(whole) as index:
                yield Piece(self.code.times(index, lanes), lanes)
        if remainder:
            yield Piece(whole * lanes, remainder)

    def _result(self, piece: Piece) -> Vector:
        return self._evaluate(self.kernel.expression, iter(self.operands), piece)

    def _evaluate(self, expression: Expression, rows: Iterator[Value], piece: Piece) -> Vector:
        """`rows` gives the start of each view's row, in the order in which they appear."""
        if isinstance(expression, View):
            return self._load(expression, next(rows), piece)
        if isinstance(expression, Number):
            number = float(expression.value) if expression.dtype.is_floating_point else int(expression.value)
            return Vector(self.code, vector(STORED_AS[expression.dtype], piece.lanes)([number] * piece.lanes))
        if isinstance(expression, Lookup):
            return self._look_up(expression, next(rows), next(rows), piece)
        assert isinstance(expression, Apply)
        operands = [self._evaluate(operand, rows, piece) for operand in expression.operands]
        if expression.function == "cast":
            return _cast(operands[0], expression.operands[0].dtype, expression.dtype)
        return vector_math.FUNCTIONS[expression.function](*operands)

    def _load(self, view: View, row: Value, piece: Piece) -> Vector:
        code = self.code
        element = STORED_AS[view.dtype]
        (stride,) = view.strides
        start = code.plus(row, piece.first, stride)
        if stride == 0:
            value = code.spread(code.read(start, element), piece.lanes)
        elif stride == view.dtype.itemsize:
            value = code.read(start, vector(element, piece.lanes))
        else:
            value = self._joined([code.read(code.plus(start, lane, stride), element) for lane in range(piece.lanes)])
        loaded = Vector(code, value)
        return loaded.converted("trunc", BIT) if view.dtype == torch.bool else loaded

    def _store(self, x: Vector, piece: Piece) -> None:
        code = self.code
        view = self.kernel.out
        (stride,) = view.strides
        value = x.converted("zext", BYTE).value if view.dtype == torch.bool else x.value
        start = code.plus(self.out, piece.first, stride)
        if stride == view.dtype.itemsize:
            code.write(start, value)
        else:
            for lane in range(piece.lanes):
                code.write(code.plus(start, lane, stride), code.extract_element(value, INT(lane)))

    def _look_up(self, lookup: Lookup, table_row: Value, index_row: Value, piece: Piece) -> Vector:
        code = self.code
        if lookup.index.strides != (0,):  # each lane has an index of its own
            one_index = replace(lookup, index=replace(lookup.index, strides=(0,)))
            found = []
            for lane in range(piece.lanes):
                position = code.plus(piece.first, lane)
                index = code.plus(index_row, position, lookup.index.strides[0])
                value = self._look_up(one_index, table_row, index, Piece(position, 1)).value
                found.append(code.extract_element(value, INT(0)))
            return Vector(code, self._joined(found))

        index = code.read(index_row)
        inside = code.icmp_unsigned("<", index, LONG(lookup.count))
        entry = code.plus(table_row, code.select(inside, index, LONG(0)), lookup.step)
        x = self._load(lookup.first, entry, piece)
        return Vector(code, code.select(inside, x.value, x.like(math.nan)))

    def _joined(self, scalars: list[Value]) -> Value:
        value = vector(scalars[0].type, len(scalars))(None)
        for lane, scalar in enumerate(scalars):
            value = self.code.insert_element(value, scalar, INT(lane))
        return value


def _cast(x: Vector, source: torch.dtype, target: torch.dtype) -> Vector:
    if target == torch.float32:
        return x.converted("uitofp" if source == torch.bool else "sitofp", FLOAT)
    if target != torch.int64:
        return x.converted("fptosi", INT).converted("trunc", STORED_AS[target])
    # It may become an index, so even NaN must give a definite number.
    result = vector(LONG, x.value.type.count)
    return Vector(x.code, x.code.intrinsic(f"llvm.fptosi.sat.{suffix(result)}.{suffix(x.value.type)}", result, x.value))
