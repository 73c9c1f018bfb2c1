"""The function that multiplies rows by packed panels of weights.

It works on a tile of the result at a time, which stays in registers while the weights stream past. Each result is
added up input by input, whatever the tile. So a row's result does not depend on the batch, or on the processor.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from genexport.exporter.formats.native.llvm.code import BYTE, FLOAT, HALF, INT, SHORT, Code, Value, vector
from genexport.exporter.formats.native.llvm.prefetch_kernel import prefetch
from genexport.exporter.formats.native.llvm.vector_math import Vector
from genexport.exporter.formats.native.program import CACHE_LINE, MatMul

READ_AHEAD = 2048  # bytes


class Registers(NamedTuple):
    lanes: int  # of 32 bits
    tiles: dict[int, int]  # rows -> columns, the tallest first. Each fills most of the registers
    pair_sums: str | None  # the intrinsic that multiplies 16-bit lanes and adds neighbours


NARROW_TILES = {6: 16, 4: 16, 2: 32, 1: 64}
REGISTERS = {
    "avx512": Registers(16, {6: 64, 4: 64, 2: 64, 1: 64}, "llvm.x86.avx512.pmaddw.d.512"),
    "avx2": Registers(8, NARROW_TILES, "llvm.x86.avx2.pmadd.wd"),
    "neon": Registers(4, NARROW_TILES, None),
}


class Arguments(NamedTuple):
    rows: Value
    inputs: Value
    panels: Value
    x: Value
    x_stride: Value
    weights: Value
    out: Value
    out_stride: Value


@dataclass(frozen=True)
class MatMulKernel:
    dtype: torch.dtype  # of the weights
    width: int  # of a panel

    argument_count = len(Arguments._fields)

    @classmethod
    def of(cls, step: MatMul) -> "MatMulKernel":
        return cls(step.weights.dtype, step.weights.shape[2])

    def write(self, code: Code, instruction_set: str) -> None:
        given = Arguments(*code.arguments)
        tiles = TileWriter(code, self, REGISTERS[instruction_set], given)
        with code.counting(given.panels) as panel:
            weights = code.plus(given.weights, panel, tiles.panel_bytes)
            out = code.plus(given.out, panel, self.width * 4)
            tiles.fill(weights, out)


class TileWriter:
    def __init__(self, code: Code, kernel: MatMulKernel, registers: Registers, given: Arguments) -> None:
        self.code = code
        self.kernel = kernel
        self.registers = registers
        self.given = given
        self.in_integers = kernel.dtype == torch.int8
        # A turn of the inner loop takes 4 bytes of each input row: one float, or two 16-bit integers.
        self.turns = code.lshr(given.inputs, given.inputs.type(1)) if self.in_integers else given.inputs
        self.column_bytes = 2 if self.in_integers else kernel.dtype.itemsize  # of the weights for one turn
        self.panel_bytes = code.times(self.turns, kernel.width * self.column_bytes)

    def fill(self, panel: Value, panel_out: Value) -> None:
        """One panel's results for all rows, in the tallest tiles that fit."""
        code, width = self.code, self.kernel.width
        row = code.variable(0)

        def fits(height: int) -> Value:
            return code.holds(code.plus(row.get(), height), "<=", self.given.rows)

        for height, most_columns in self.registers.tiles.items():
            columns = width if width <= most_columns else math.gcd(width, most_columns)
            with code.while_(partial(fits, height)):
                with code.counting(width // columns) as tile:
                    self._tile(panel, panel_out, row.get(), height, code.times(tile, columns), columns)
                row.set(code.plus(row.get(), height))

    def _tile(self, panel: Value, panel_out: Value, row: Value, height: int, column: Value, columns: int) -> None:
        code, given, lanes = self.code, self.given, self.registers.lanes
        rows = [code.plus(row, i) for i in range(height)]
        x_rows = [code.plus(given.x, each, given.x_stride) for each in rows]
        first_weights = code.plus(panel, column, self.column_bytes)
        zero = vector(INT if self.in_integers else FLOAT, lanes)(None)
        sums = [[code.variable(zero) for _ in range(columns // lanes)] for _ in rows]

        with code.counting(self.turns) as turn:
            start = code.plus(first_weights, turn, self.kernel.width * self.column_bytes)
            for line in range(0, columns * self.column_bytes, CACHE_LINE):
                prefetch(code, code.plus(start, READ_AHEAD + line))
            weights = [self._weights(code.plus(start, i, self.column_bytes)) for i in range(0, columns, lanes)]
            for x_row, row_sums in zip(x_rows, sums, strict=True):
                x = code.spread(code.read(code.plus(x_row, turn, 4), zero.type.element), lanes)
                for total, w in zip(row_sums, weights, strict=True):
                    total.set(self._added(total.get(), x, w))

        for each, row_sums in zip(rows, sums, strict=True):
            out = code.plus(code.plus(panel_out, each, given.out_stride), column, 4)
            for i, total in enumerate(row_sums):
                result = code.sitofp(total.get(), vector(FLOAT, lanes)) if self.in_integers else total.get()
                code.write(code.plus(out, i, lanes * 4), result)

    def _weights(self, address: Value) -> Value:
        code, lanes = self.code, self.registers.lanes
        if self.in_integers:
            return code.sext(code.read(address, vector(BYTE, 2 * lanes)), vector(SHORT, 2 * lanes))
        if self.kernel.dtype == torch.float16:
            return code.fpext(code.read(address, vector(HALF, lanes)), vector(FLOAT, lanes))
        return code.read(address, vector(FLOAT, lanes))

    def _added(self, total: Value, x: Value, weights: Value) -> Value:
        code, lanes = self.code, self.registers.lanes
        if not self.in_integers:
            return Vector(code, x).times_plus(Vector(code, weights), Vector(code, total)).value
        pairs = code.bitcast(x, weights.type)
        if self.registers.pair_sums:
            return code.add(total, code.intrinsic(self.registers.pair_sums, total.type, pairs, weights))
        products = code.mul(*(code.sext(each, vector(INT, 2 * lanes)) for each in (pairs, weights)))
        even, odd = (code.lanes_of(products, range(first, 2 * lanes, 2)) for first in (0, 1))
        return code.add(total, code.add(even, odd))
