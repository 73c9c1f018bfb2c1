"""The function that callers see. It takes any batch, and hands it in groups of rows to programs of fixed sizes."""

import math
from collections.abc import Hashable
from contextlib import ExitStack

from genexport.exporter.formats.native.llvm.code import BIT, INT, LONG, POINTER, Code, Value
from genexport.exporter.formats.native.llvm.layout import Layout, Setting
from genexport.exporter.formats.native.llvm.mailbox import Slot
from genexport.exporter.formats.native.llvm.schedule import TURNS, Schedule, is_stopped
from genexport.exporter.formats.native.program import Pointer, Program, View
from genexport.runtime.bundle.signature import BATCH, SAMPLES, Port, Signature
from genexport.runtime.sessions.native.interface import Status, size_arguments

# A program may run with rows to spare, if at least this share of them is used. Two smaller ones would be slower.
LEAST_FILL = 0.7


def _size_word(axis: str) -> Hashable:
    return "size", axis


def _port_word(port: Port) -> Hashable:
    return "port", port.name


def write_program(module: Value, layout: Layout, signature: Signature, program: Program) -> Value:
    """A function that copies some of the caller's rows in, runs the steps, and copies the results out."""
    schedule = Schedule(module, layout, program)
    for port, view in zip(signature.inputs, program.inputs, strict=True):
        if isinstance(view.memory, Pointer):
            array, first_row = schedule.word(_port_word(port)), schedule.word(Setting.FIRST_ROW)
            schedule.set_word(view.memory, schedule.code.plus(array, first_row, view.memory.step))
        else:
            _transfer(schedule, signature, port, view, is_input=True)
    schedule.run(program.steps)
    for port, view in zip(signature.outputs, program.outputs, strict=True):
        _transfer(schedule, signature, port, view, is_input=False)
    return schedule.finish()


def _transfer(schedule: Schedule, signature: Signature, port: Port, view: View, is_input: bool) -> None:
    """Loops over the axes up to the last dynamic one, and copies the rest of the tensor in one piece."""
    code = schedule.code
    sizes = [
        schedule.word(_size_word(axis)) if axis in signature.ranges else size
        for axis, size in zip(port.shape, view.shape, strict=True)
    ]
    looped = max((i + 1 for i, axis in enumerate(port.shape) if axis in signature.ranges), default=0)
    piece = math.prod(view.shape[looped:]) * view.dtype.itemsize
    ours = schedule.address(view)
    their_piece: Value = 0  # its number in the caller's array
    with ExitStack() as loops:
        for i, axis in enumerate(port.shape[:looped]):
            if axis == BATCH:
                count = schedule.word(Setting.ROW_COUNT)
                index = loops.enter_context(code.counting(view.shape[i] if is_input else count))
                # Spare rows repeat the last real one, so that they hold ordinary values.
                their_index = code.plus(schedule.word(Setting.FIRST_ROW), code.least(index, code.plus(count, -1)))
            else:
                index = their_index = loops.enter_context(code.counting(sizes[i]))
            ours = code.plus(ours, index, view.strides[i])
            their_piece = code.plus(their_index, their_piece, sizes[i])
        theirs = code.plus(schedule.word(_port_word(port)), their_piece, piece)
        target, source = (ours, theirs) if is_input else (theirs, ours)
        schedule.copy(target, source, piece)


def argument_types(signature: Signature) -> list[Value]:
    """The weights, the workspace, the mailbox, the stop flag, the size of each dynamic axis, and each port."""
    return [POINTER] * 4 + [LONG] * len(signature.ranges) + [POINTER] * len(signature.inputs + signature.outputs)


def argument_words(signature: Signature) -> list[Hashable]:
    """Where each argument is kept. The workspace itself needs no word, but is given one."""
    sizes = map(_size_word, size_arguments(signature))
    ports = map(_port_word, signature.inputs + signature.outputs)
    return [Setting.WEIGHTS, "workspace", Setting.MAILBOX, Setting.STOP, *sizes, *ports]


def write_entry(
    module: Value, name: str, layout: Layout, signature: Signature, programs: list[tuple[Program, Value]], table: Value
) -> None:
    """`programs` has each one's function, and `table` the kernels of one instruction set."""
    code = Code(module, name, argument_types(signature), INT, public=True)
    numbers = [x if x.type == LONG else code.ptrtoint(x, LONG) for x in code.arguments]
    words = dict(zip(argument_words(signature), numbers, strict=True))
    workspace = words["workspace"]
    sizes = {axis: words[_size_word(axis)] for axis in signature.ranges}

    def set_word(key: Hashable, value: Value) -> None:
        code.write(code.plus(workspace, layout.of_word(key)), value)

    def end_with(status: Status) -> None:
        code.ret(INT(int(status)))

    with code.if_then(code.not_(_sizes_fit(code, signature, sizes))):
        end_with(Status.BAD_SIZE)
    words[Setting.KERNELS] = code.ptrtoint(table, LONG)
    words[Setting.BUFFERS] = code.plus(workspace, layout.start_cache_line())
    if SAMPLES in sizes:
        words[TURNS] = code.sdiv(sizes[SAMPLES], LONG(signature.stride))
    for key, value in words.items():
        set_word(key, value)
    for is_urgent in (False, True):
        Slot(code, words[Setting.MAILBOX], is_urgent).open(workspace)

    first_row = code.variable(0)
    with code.while_(lambda: code.holds(first_row.get(), "<", sizes[BATCH])):
        remaining = code.sub(sizes[BATCH], first_row.get())
        function, rows = _chosen(code, programs, sizes, remaining)
        count = code.least(rows, remaining)
        set_word(Setting.FIRST_ROW, first_row.get())
        set_word(Setting.ROW_COUNT, count)
        code.call_address(function, workspace)
        with code.if_then(is_stopped(code, words[Setting.STOP])):
            end_with(Status.STOPPED)
        first_row.set(code.plus(first_row.get(), count))
    end_with(Status.DONE)


def _sizes_fit(code: Code, signature: Signature, sizes: dict[str, Value]) -> Value:
    fit = BIT(1)
    for axis, size in sizes.items():
        least, _, most = signature.ranges[axis]
        fit = code.and_(fit, code.holds(size, ">=", least))
        if axis != BATCH:
            fit = code.and_(fit, code.holds(size, "<=", most))
        if axis == SAMPLES:
            fit = code.and_(fit, code.holds(code.srem(size, LONG(signature.stride)), "==", 0))
    return fit


def _chosen(
    code: Code, programs: list[tuple[Program, Value]], sizes: dict[str, Value], remaining: Value
) -> tuple[Value, Value]:
    """The function with the most rows that suits the call, and those rows. The programs have the fewest first."""
    function = rows = LONG(0)
    for program, candidate in programs:
        fill = 1 if program.reads_in_place else LEAST_FILL  # a spare row would lie past the end of the caller's array
        suits = code.holds(remaining, ">=", math.ceil(fill * program.sizes[BATCH]))
        for axis in sizes.keys() - {BATCH, SAMPLES}:
            suits = code.and_(suits, code.holds(sizes[axis], "==", program.sizes[axis]))
        function = code.select(suits, code.ptrtoint(candidate, LONG), function)
        rows = code.select(suits, LONG(program.sizes[BATCH]), rows)
    return function, rows
