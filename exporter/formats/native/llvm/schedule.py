"""Writes a program's steps as calls of kernels. These functions serve every instruction set of a processor family."""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

from genexport.exporter.formats.native.llvm.code import BYTE, LONG, Code, Value
from genexport.exporter.formats.native.llvm.layout import Kernel, Layout, Setting
from genexport.exporter.formats.native.llvm.mailbox import Slot
from genexport.exporter.formats.native.llvm.matmul_kernel import Arguments, MatMulKernel
from genexport.exporter.formats.native.llvm.prefetch_kernel import PrefetchKernel
from genexport.exporter.formats.native.llvm.row_kernel import RowKernel
from genexport.exporter.formats.native.program import (
    CACHE_LINE,
    Buffer,
    Compute,
    Constant,
    MatMul,
    Pointer,
    Program,
    Repeat,
    SideBySide,
    Step,
    View,
)

TURNS = "turns"  # the word that holds how many turns the loop over the samples makes


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each view


class Schedule:
    """One function, whose argument is the workspace."""

    def __init__(self, module: Value, layout: Layout, program: Program) -> None:
        self.layout = layout
        self.program = program
        self.code = code = Code(module, module.get_unique_name("steps"), [LONG])
        # It is long and only makes calls, so optimising it would cost seconds and gain nothing.
        code.function.attributes.update(["noinline", "optnone"])
        (self.workspace,) = code.arguments
        self.weights, self.kernels, self.buffers = map(self.word, (Setting.WEIGHTS, Setting.KERNELS, Setting.BUFFERS))

    def finish(self) -> Value:
        self.code.ret_void()
        return self.code.function

    def word(self, key: Hashable) -> Value:
        return self.code.read(self.code.plus(self.workspace, self.layout.of_word(key)))

    def set_word(self, key: Hashable, value: Value) -> None:
        self.code.write(self.code.plus(self.workspace, self.layout.of_word(key)), value)

    def address(self, view: View, offset: int = 0) -> Value:
        memory = view.memory
        offset += view.offset
        if isinstance(memory, Buffer):
            return self.code.plus(self.buffers, self.program.offsets[memory] + offset)
        if isinstance(memory, Constant):
            return self.code.plus(self.weights, self.layout.of_constant(memory) + offset)
        return self.code.plus(self.word(memory), offset) if memory.step else self.address(memory.start, offset)

    def copy(self, target: Value, source: Value, size: int) -> None:
        """`size` is in bytes."""
        dtype = torch.float32 if size % 4 == 0 else torch.uint8
        row = View(Buffer(size), 0, (size // dtype.itemsize,), (dtype.itemsize,), dtype)
        self._call(RowKernel.of(Compute(row, row)), 1, target, 0, source, 0)

    def run(self, steps: list[Step]) -> None:
        for step in steps:
            if isinstance(step, Compute):
                self._compute(step)
            elif isinstance(step, MatMul):
                self._multiply(step)
            elif isinstance(step, Repeat):
                self._repeat(step)
            else:
                self._side_by_side(step)

    def _call(self, kernel: Kernel, *arguments: Value | int) -> None:
        self.code.call_address(self.code.read(self.code.plus(self.kernels, self.layout.of_kernel(kernel))), *arguments)

    def _compute(self, step: Compute) -> None:
        """The kernel takes the last two axes, and loops here take any others."""
        views = [step.out, *step.reads]
        *outer_axes, rows = _leading_axes(views, len(step.out.shape) - 1)
        with self._looping(views, outer_axes) as addresses:
            places = [part for pair in zip(addresses, rows.strides, strict=True) for part in pair]
            self._call(RowKernel.of(step), rows.size, *places)

    def _multiply(self, step: MatMul) -> None:
        self._prefetch(step)
        panels, inputs, _ = step.weights.shape[-3:]
        views = [step.out, step.x, step.weights]
        with self._looping(views, _leading_axes(views, len(step.out.shape) - 2)) as (out, x, weights):
            arguments = Arguments(
                rows=step.x.shape[-2],
                inputs=inputs,
                panels=panels,
                x=x,
                x_stride=step.x.strides[-2],
                weights=weights,
                out=out,
                out_stride=step.out.strides[-2],
            )
            self._call(MatMulKernel.of(step), *arguments)

    @contextmanager
    def _looping(self, views: Sequence[View], axes: Sequence[Axis]) -> Iterator[list[Value]]:
        """Opens a loop for each axis, and gives the address of each view within them."""
        code = self.code
        addresses = [self.address(view) for view in views]
        with ExitStack() as loops:
            for axis in axes:
                index = loops.enter_context(code.counting(axis.size))
                addresses = [code.plus(at, index, stride) for at, stride in zip(addresses, axis.strides, strict=True)]
            yield addresses

    def _prefetch(self, step: MatMul) -> None:
        if step.read_next or step.written_next:
            with self.code.if_then(self.code.holds(self.word(Setting.MAILBOX), "!=", 0)):
                for for_writing, views in ((False, step.read_next), (True, step.written_next)):
                    for view in views:
                        self._call(PrefetchKernel(for_writing), self.address(view), math.ceil(view.size / CACHE_LINE))

    def _repeat(self, loop: Repeat) -> None:
        self.layout.start_cache_line()
        for pointer in loop.pointers:
            self.set_word(pointer, self.address(pointer.start))
        with self.code.counting(self.word(TURNS) if loop.follows_samples else loop.turns):
            if loop.follows_samples:
                with self.code.if_then(is_stopped(self.code, self.word(Setting.STOP))):
                    self.code.ret_void()
            self.run(loop.body)
            for pointer in loop.pointers:
                self._advance(pointer)

    def _advance(self, pointer: Pointer) -> None:
        code = self.code
        moved = code.plus(self.word(pointer), pointer.step)
        if pointer.alternates:
            start = self.address(pointer.start)
            moved = code.select(code.holds(self.word(pointer), "==", start), moved, start)
        self.set_word(pointer, moved)
        if pointer.window:
            start = self.address(pointer.start)
            with code.if_then(code.holds(moved, ">=", code.plus(start, pointer.window))):
                self.copy(start, moved, pointer.window)
                self.set_word(pointer, start)

    def _side_by_side(self, step: SideBySide) -> None:
        helper = Schedule(self.code.module, self.layout, self.program)
        for each in step.helper:
            helper.run([each])
            if isinstance(each, MatMul) and not step.is_urgent:
                Slot(helper.code, helper.word(Setting.MAILBOX), is_urgent=True).serve()
        job = self.code.ptrtoint(helper.finish(), LONG)
        slot = Slot(self.code, self.word(Setting.MAILBOX), step.is_urgent)
        slot.post(job)
        self.run(step.main)
        slot.collect(job, self.workspace)


def is_stopped(code: Code, flag: Value) -> Value:
    """`flag` is the address of a byte that another thread may set, or 0."""
    seen = code.variable(BYTE(0))
    with code.if_then(code.holds(flag, "!=", 0)):
        seen.set(code.load_atomic(code.pointer(flag), "monotonic", 1, typ=BYTE))
    return code.icmp_unsigned("!=", seen.get(), BYTE(0))


def _leading_axes(views: Sequence[View], count: int) -> list[Axis]:
    """The first `count`, and at least one. Neighbours become one axis where every view allows it."""
    axes: list[Axis] = []
    for i, size in enumerate(views[0].shape[:count]):
        if size == 1:
            continue
        strides = tuple(view.strides[i] for view in views)
        if axes and axes[-1].strides == tuple(size * stride for stride in strides):
            size *= axes.pop().size
        axes.append(Axis(size, strides))
    return axes or [Axis(1, (0,) * len(views))]
