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
from genexport.exporter.formats.native.matrices import LANE_BYTES
from genexport.exporter.formats.native.program import CACHE_LINE, MatMul

READ_AHEAD = 2048  # bytes
RESULT_BYTES = 4


class Registers(NamedTuple):
    lanes: int  # of 32 bits
    tiles: dict[int, int]  # rows -> columns, the tallest first. Each fills most of the registers
    # The intrinsics that multiply narrow integers and add neighbours. Without them, the integers are widened first.
    pair_sums: str | None = None  # of 16-bit lanes, into 32 bits
    byte_pair_sums: str | None = None  # of bytes, into 16 bits
    byte_sums: str | None = None  # of four bytes, added to 32 bits


NARROW_TILES = {6: 16, 4: 16, 2: 32, 1: 64}
REGISTERS = {
    "avx512": Registers(
        16, {6: 64, 4: 64, 2: 64, 1: 64}, "llvm.x86.avx512.pmaddw.d.512", byte_sums="llvm.x86.avx512.vpdpbusd.512"
    ),
    "avx2": Registers(8, NARROW_TILES, "llvm.x86.avx2.pmadd.wd", byte_pair_sums="llvm.x86.avx2.pmadd.ub.sw"),
    "neon": Registers(4, NARROW_TILES),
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
    input_type: torch.dtype
    weight_type: torch.dtype
    width: int  # of a panel

    argument_count = len(Arguments._fields)

    @classmethod
    def of(cls, step: MatMul) -> "MatMulKernel":
        return cls(step.x.dtype, step.weights.dtype, step.weights.shape[-1])

    def write(self, code: Code, instruction_set: str) -> None:
        given = Arguments(*code.arguments)
        tiles = TileWriter(code, self, REGISTERS[instruction_set], given)
        with code.counting(given.panels) as panel:
            weights = code.plus(given.weights, panel, tiles.panel_bytes)
            out = code.plus(given.out, panel, self.width * RESULT_BYTES)
            tiles.fill(weights, out)


class TileWriter:
    def __init__(self, code: Code, kernel: MatMulKernel, registers: Registers, given: Arguments) -> None:
        self.code = code
        self.kernel = kernel
        self.registers = registers
        self.given = given
        self.in_integers = kernel.weight_type == torch.int8
        # A turn of the inner loop takes 4 bytes of each input row: one float, two 16-bit integers or four bytes.
        self.together = LANE_BYTES // kernel.input_type.itemsize
        self.turns = code.udiv(given.inputs, given.inputs.type(self.together))
        self.column_bytes = self.together * kernel.weight_type.itemsize  # of the weights for one turn
        self.panel_bytes = code.times(self.turns, kernel.width * self.column_bytes)

    def fill(self, panel: Value, panel_out: Value) -> None:
        """One panel's results for all rows, in the tallest tiles that fit."""
        code, width = self.code, self.kernel.width
        row = code.variable(0)

        def fits(height: int) -> Value:
            return code.holds(code.plus(row.get(), height), "<=", self.given.rows)

        tiles = list(self.registers.tiles.items())
        if self.kernel.input_type == torch.uint8 and self.registers.byte_pair_sums:
            del tiles[0]  # this way of multiplying takes a register that the tallest tile would need
        for height, most_columns in tiles:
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
                x = code.spread(code.read(code.plus(x_row, turn, LANE_BYTES), zero.type.element), lanes)
                for total, w in zip(row_sums, weights, strict=True):
                    total.set(self._added(total.get(), x, w))

        for each, row_sums in zip(rows, sums, strict=True):
            out = code.plus(code.plus(panel_out, each, given.out_stride), column, RESULT_BYTES)
            for i, total in enumerate(row_sums):
                result = code.sitofp(total.get(), vector(FLOAT, lanes)) if self.in_integers else total.get()
                code.write(code.plus(out, i, lanes * RESULT_BYTES), result)

    def _weights(self, address: Value) -> Value:
        """For one register of columns, as wide as the inputs."""
        code, count = self.code, self.registers.lanes * self.together
        if self.in_integers:
            levels = code.read(address, vector(BYTE, count))
            return code.sext(levels, vector(SHORT, count)) if self.kernel.input_type == torch.int16 else levels
        if self.kernel.weight_type == torch.float16:
            return code.fpext(code.read(address, vector(HALF, count)), vector(FLOAT, count))
        return code.read(address, vector(FLOAT, count))

    def _added(self, total: Value, x: Value, weights: Value) -> Value:
        code, registers = self.code, self.registers
        if not self.in_integers:
            return Vector(code, x).times_plus(Vector(code, weights), Vector(code, total)).value
        x = code.bitcast(x, weights.type)
        in_bytes = self.kernel.input_type == torch.uint8
        if in_bytes and registers.byte_sums:
            return code.intrinsic(registers.byte_sums, total.type, total, x, weights)
        if in_bytes and registers.byte_pair_sums:  # the weights were scaled so that this cannot saturate
            pairs = vector(SHORT, 2 * registers.lanes)
            x, weights = code.intrinsic(registers.byte_pair_sums, pairs, x, weights), pairs([1] * pairs.count)
        if registers.pair_sums:
            return code.add(total, code.intrinsic(registers.pair_sums, total.type, x, weights))

        wide = vector(INT, weights.type.count)
        products = code.mul(code.zext(x, wide) if in_bytes else code.sext(x, wide), code.sext(weights, wide))
        while (count := products.type.count) > registers.lanes:
            products = code.add(*(code.lanes_of(products, range(first, count, 2)) for first in (0, 1)))
        return code.add(total, products)
