"""The function that multiplies rows by packed panels of weights.

It works on a tile of the result at a time, which stays in registers while the weights stream past. Each result is
added up input by input, whatever the tile. So a row's result does not depend on the batch, or on the processor.

Several tiles read the same weights. If each ran through a whole panel, the first would wait for memory, and the others
would leave the memory idle. So for weights that are not cached, the tiles take turns on a short block of the panel, and
each fetches its share of the next block meanwhile. With cached weights that would cost up to a tenth.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from genexport.exporter.formats.native.llvm.code import (
    BIT,
    BYTE,
    FLOAT,
    HALF,
    INT,
    SHORT,
    Code,
    Value,
    Variable,
    long,
    vector,
)
from genexport.exporter.formats.native.llvm.prefetch_kernel import prefetch
from genexport.exporter.formats.native.llvm.vector_math import Vector
from genexport.exporter.formats.native.matrices import LANE_BYTES
from genexport.exporter.formats.native.program import CACHE_LINE, MatMul

READ_AHEAD = 2048  # bytes
BLOCK_TURNS = 128
MANY_ROWS = 128  # so many tiles hardly notice the first one's wait, and gain from longer blocks
LONG_BLOCK_TURNS = 512
RESULT_BYTES = 4


class Registers(NamedTuple):
    lanes: int  # of 32 bits
    tiles: dict[int, int]  # rows -> columns, the tallest first. Each fills most of the registers
    # The intrinsics that multiply narrow integers and add neighbours. Without them, the integers are widened first.
    pair_sums: str | None = None  # of 16-bit lanes, into 32 bits
    byte_pair_sums: str | None = None  # of bytes, into 16 bits
    byte_sums: str | None = None  # of four bytes, added to 32 bits


TILES_FOR_FEW_REGISTERS = {6: 16, 4: 16, 2: 32, 1: 64}
REGISTERS = {
    "avx512": Registers(
        16, {6: 64, 4: 64, 2: 64, 1: 64}, "llvm.x86.avx512.pmaddw.d.512", byte_sums="llvm.x86.avx512.vpdpbusd.512"
    ),
    "avx2": Registers(8, TILES_FOR_FEW_REGISTERS, "llvm.x86.avx2.pmadd.wd", byte_pair_sums="llvm.x86.avx2.pmadd.ub.sw"),
    "neon": Registers(4, TILES_FOR_FEW_REGISTERS),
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
    in_blocks: bool

    argument_count = len(Arguments._fields)

    @classmethod
    def of(cls, step: MatMul) -> "MatMulKernel":
        return cls(step.x.dtype, step.weights.dtype, step.weights.shape[-1], step.in_blocks)

    def write(self, code: Code, instruction_set: str) -> None:
        given = Arguments(*code.arguments)
        tiles = TileWriter(code, self, REGISTERS[instruction_set], given)
        with code.counting(given.panels) as panel:
            weights = code.plus(given.weights, panel, tiles.panel_bytes)
            out = code.plus(given.out, panel, self.width * RESULT_BYTES)
            tiles.fill(weights, out)


class Block(NamedTuple):
    """Some of the inputs, and one panel's weights for them."""

    x: Value
    weights: Value
    out: Value
    turns: Value
    is_first: Value
    is_last: Value
    to_fetch: Variable | None  # the address of the next weights to prefetch, unless each tile reads ahead for itself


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
        self.turn_bytes = kernel.width * self.column_bytes
        self.panel_bytes = code.times(self.turns, self.turn_bytes)

    def fill(self, panel: Value, panel_out: Value) -> None:
        """One panel's results for all rows."""
        code = self.code
        if not self.kernel.in_blocks:
            self._cover_with_tiles(Block(self.given.x, panel, panel_out, self.turns, BIT(1), BIT(1), None))
            return

        is_one_tile = code.holds(self.given.rows, "==", 1)
        has_many_rows = code.holds(self.given.rows, ">=", MANY_ROWS)
        shared_turns = code.select(has_many_rows, long(LONG_BLOCK_TURNS), long(BLOCK_TURNS))
        block_turns = code.select(is_one_tile, self.turns, shared_turns)
        lead = code.plus(READ_AHEAD, code.select(is_one_tile, long(0), shared_turns), self.turn_bytes)
        done = code.variable(0)
        with code.while_(lambda: code.holds(done.get(), "<", self.turns)):
            first = done.get()
            done.set(code.least(code.plus(first, block_turns), self.turns))
            weights = code.plus(panel, first, self.turn_bytes)
            block = Block(
                x=code.plus(self.given.x, first, LANE_BYTES),
                weights=weights,
                out=panel_out,
                turns=code.sub(done.get(), first),
                is_first=code.holds(first, "==", 0),
                is_last=code.holds(done.get(), "==", self.turns),
                to_fetch=code.variable(code.plus(weights, lead)),
            )
            self._cover_with_tiles(block)

    def _cover_with_tiles(self, block: Block) -> None:
        """The tallest that fit."""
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
                    self._tile(block, row.get(), height, code.times(tile, columns), columns)
                row.set(code.plus(row.get(), height))

    def _tile(self, block: Block, row: Value, height: int, column: Value, columns: int) -> None:
        """Between blocks, the sums wait in the result's own memory."""
        code, given, lanes = self.code, self.given, self.registers.lanes
        rows = [code.plus(row, i) for i in range(height)]
        x_rows = [code.plus(block.x, each, given.x_stride) for each in rows]
        first_weights = code.plus(block.weights, column, self.column_bytes)
        tile_bytes = columns * self.column_bytes
        share_to_fetch = code.udiv(long(tile_bytes * height), given.rows) if block.to_fetch else 0  # in each turn
        zero = vector(INT if self.in_integers else FLOAT, lanes)(None)
        sums = [[code.variable(zero) for _ in range(columns // lanes)] for _ in rows]

        def places() -> Iterator[tuple[Value, Variable]]:
            for each, row_sums in zip(rows, sums, strict=True):
                out = code.plus(code.plus(block.out, each, given.out_stride), column, RESULT_BYTES)
                for i, total in enumerate(row_sums):
                    yield code.plus(out, i, lanes * RESULT_BYTES), total

        with code.if_then(code.not_(block.is_first)):
            for address, total in places():
                total.set(code.read(address, zero.type))

        with code.counting(block.turns) as turn:
            start = code.plus(first_weights, turn, self.turn_bytes)
            ahead = block.to_fetch.get() if block.to_fetch else code.plus(start, READ_AHEAD)
            for line in range(0, tile_bytes, CACHE_LINE):
                prefetch(code, code.plus(ahead, line))
            if block.to_fetch:
                block.to_fetch.set(code.plus(ahead, share_to_fetch))
            weights = [self._weights(code.plus(start, i, self.column_bytes)) for i in range(0, columns, lanes)]
            for x_row, row_sums in zip(x_rows, sums, strict=True):
                x = code.spread(code.read(code.plus(x_row, turn, LANE_BYTES), zero.type.element), lanes)
                for total, w in zip(row_sums, weights, strict=True):
                    total.set(self._added(total.get(), x, w))

        if self.in_integers:
            with code.if_then(block.is_last):
                for _, total in places():
                    total.set(code.bitcast(code.sitofp(total.get(), vector(FLOAT, lanes)), zero.type))
        for address, total in places():
            code.write(address, total.get())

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
