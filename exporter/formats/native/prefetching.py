"""Has memory that two cores exchange fetched ahead of its use.

A cache line that the other core holds can take 300 ns to arrive. A matrix multiplication is long enough to hide that.
"""

from collections.abc import Iterator

from genexport.exporter.formats.native.program import (
    Compute,
    MatMul,
    Memory,
    Repeat,
    SideBySide,
    Step,
    View,
    arithmetic_in,
)

MOST_BYTES = 4096  # of one tensor. A longer one is read in order, which the processor notices by itself


def add_prefetches(steps: list[Step]) -> None:
    for step in steps:
        if isinstance(step, Repeat):
            add_prefetches(step.body)
        elif isinstance(step, SideBySide):
            exchanged = _memory_of(step.main) & _memory_of(step.helper)
            for side in (step.main, step.helper):
                _note_on_multiplications(side, exchanged)


def _memory_of(steps: list[Step]) -> set[Memory]:
    return {view.owner for step in arithmetic_in(steps) for view in (step.out, *step.reads)}


def _on_this_core(steps: list[Step]) -> Iterator[Compute | MatMul]:
    for step in steps:
        if isinstance(step, Repeat):
            yield from _on_this_core(step.body)
        elif isinstance(step, SideBySide):
            yield from _on_this_core(step.main)
        else:
            yield step


def _note_on_multiplications(steps: list[Step], exchanged: set[Memory]) -> None:
    def is_worth_it(view: View) -> bool:
        return view.owner in exchanged and view.is_contiguous and view.size <= MOST_BYTES

    last: MatMul | None = None
    seen: set[View] = set()
    for step in _on_this_core(steps):
        if last is not None:
            last.read_next += [view for view in step.reads if is_worth_it(view) and view not in seen]
            if is_worth_it(step.out) and step.out not in seen:
                last.written_next.append(step.out)
        seen |= {step.out, *step.reads}
        if isinstance(step, MatMul):
            last = step
