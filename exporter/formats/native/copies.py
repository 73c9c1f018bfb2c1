"""Removes copies, by having a value computed where it would have been copied to."""

from dataclasses import replace

from genexport.exporter.formats.native.program import (
    Buffer,
    Compute,
    MatMul,
    Memory,
    Pointer,
    Program,
    Repeat,
    SideBySide,
    Step,
    View,
    arithmetic_in,
    with_views,
)


def remove_copies(program: Program) -> None:
    new_places: dict[Buffer, Pointer] = {}
    program.steps = _without_copies(program.steps, new_places)

    def moved(view: View) -> View:
        if isinstance(view.memory, Pointer):
            view.memory.start = moved(view.memory.start)
        elif isinstance(view.memory, Buffer) and view.memory in new_places:
            return moved(replace(view, memory=new_places[view.memory]))
        return view

    for step in arithmetic_in(program.steps):
        step.out = moved(step.out)
        if isinstance(step, MatMul):
            step.x = moved(step.x)
            step.weights = moved(step.weights)
        else:
            step.expression = with_views(step.expression, moved)
    program.outputs = [moved(view) for view in program.outputs]


def _without_copies(steps: list[Step], new_places: dict[Buffer, Pointer]) -> list[Step]:
    """Adds to `new_places` the buffers whose copies it leaves out."""
    removed: set[Step] = set()
    written_here: set[Memory] = set()  # a value from outside a loop cannot move to a place inside it
    for step in steps:
        written = {part.out.owner for part in arithmetic_in([step])}
        if isinstance(step, Repeat):
            step.body = _without_copies(step.body, new_places)
        elif isinstance(step, SideBySide):
            step.main = _without_copies(step.main, new_places)
            step.helper = _without_copies(step.helper, new_places)
        elif isinstance(step, Compute):
            source = _whole_buffer_copied_by(step)
            if source is not None and source in written_here and source not in new_places:
                new_places[source] = Pointer(step.out)
                removed.add(step)
        written_here |= written
    return [step for step in steps if step not in removed]


def _whole_buffer_copied_by(step: Compute) -> Buffer | None:
    source = step.expression
    if not (step.may_be_early and isinstance(source, View) and isinstance(source.memory, Buffer)):
        return None
    same_layout = source.is_contiguous and step.out.is_contiguous
    return source.memory if same_layout and source.size == source.memory.size else None
