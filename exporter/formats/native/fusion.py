"""Drops the steps whose results are never read, and merges elementwise steps, so that a value stays in a register."""

from collections import Counter
from dataclasses import replace

from genexport.exporter.formats.native.program import (
    Apply,
    Buffer,
    Compute,
    Expression,
    MatMul,
    Memory,
    Program,
    Repeat,
    Step,
    View,
    arithmetic_in,
)


def simplify(program: Program) -> None:
    steps = _without_unread(program.steps, _needed_memory(program))
    reads = Counter(view.owner for step in arithmetic_in(steps) for view in step.reads)
    reads.update(view.owner for view in program.outputs)
    writes = Counter(step.out.owner for step in arithmetic_in(steps))
    passed_on_once: set[Memory] = {memory for memory in writes if reads[memory] == 1 and writes[memory] == 1}
    program.steps = _fused(steps, passed_on_once)


def _needed_memory(program: Program) -> set[Memory]:
    """All that the outputs depend on."""
    sources: dict[Memory, list[Memory]] = {}
    for step in arithmetic_in(program.steps):
        sources.setdefault(step.out.owner, []).extend(view.owner for view in step.reads)
    needed: set[Memory] = set()
    waiting: list[Memory] = [view.owner for view in program.outputs]
    while waiting:
        memory = waiting.pop()
        if memory not in needed:
            needed.add(memory)
            waiting += sources.get(memory, [])
    return needed


def _without_unread(steps: list[Step], needed: set[Memory]) -> list[Step]:
    kept: list[Step] = []
    for step in steps:
        if isinstance(step, Repeat):
            pointers = [pointer for pointer in step.pointers if pointer.start.owner in needed]
            kept.append(replace(step, body=_without_unread(step.body, needed), pointers=pointers))
        elif isinstance(step, Compute | MatMul) and step.out.owner in needed:
            kept.append(step)
    return kept


def _fused(steps: list[Step], passed_on_once: set[Memory]) -> list[Step]:
    """A step moves into its only reader, if that reads the result just as it was written."""
    producers: dict[View, Compute] = {}
    merged: set[Step] = set()

    def inlined(expression: Expression) -> Expression:
        if isinstance(expression, Apply):
            return replace(expression, operands=tuple(map(inlined, expression.operands)))
        if isinstance(expression, View) and expression in producers:
            merged.add(producers[expression])
            return producers[expression].expression
        return expression

    for step in steps:
        if isinstance(step, Repeat):
            step.body = _fused(step.body, passed_on_once)
        # Copies through a pointer end a turn. Work that moved there could no longer run beside an inner loop.
        elif isinstance(step, Compute) and isinstance(step.out.memory, Buffer):
            step.expression = inlined(step.expression)
            if step.along_rows is None and step.out.memory in passed_on_once:
                producers[step.out] = step
    return [step for step in steps if step not in merged]
