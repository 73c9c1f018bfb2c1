"""Gives each buffer its place in the workspace. Buffers that are never needed at once share one, which stays cached."""

from dataclasses import dataclass

from genexport.exporter.formats.native.program import (
    CACHE_LINE,
    Buffer,
    Program,
    Repeat,
    SideBySide,
    Step,
    View,
    rounded_up,
)


@dataclass
class Lifetime:
    """Counted in steps, with the body of a loop counted once."""

    first: int
    last: int
    on_second_core: bool


class Timeline:
    def __init__(self, program: Program) -> None:
        self.now = 0
        self.lifetimes: dict[Buffer, Lifetime] = {}
        self._use(program.inputs, False)
        self._walk(program.steps, False)
        self._use(program.outputs, False)

    def _use(self, views: list[View], on_second_core: bool) -> set[Buffer]:
        buffers = [view.owner for view in views if isinstance(view.owner, Buffer)]
        for buffer in buffers:
            self.lifetimes.setdefault(buffer, Lifetime(self.now, self.now, on_second_core)).last = self.now
        self.now += 1
        return set(buffers)

    def _walk(self, steps: list[Step], on_second_core: bool) -> set[Buffer]:
        """Returns the buffers that the steps use."""
        used: set[Buffer] = set()
        for step in steps:
            start = self.now
            if isinstance(step, Repeat):
                inside = self._use([pointer.start for pointer in step.pointers], on_second_core)
                inside |= self._walk(step.body, on_second_core)
            elif isinstance(step, SideBySide):
                inside = self._walk(step.helper, True) | self._walk(step.main, False)
            else:
                used |= self._use([step.out, *step.reads], on_second_core)
                continue
            # What was there at the start may be needed to the end: by the next turn, or by the slower core.
            for buffer in inside:
                if self.lifetimes[buffer].first <= start:
                    self.lifetimes[buffer].last = self.now
            self.now += 1
            used |= inside
        return used


def plan_memory(program: Program) -> int:
    """Fills in the program's offsets, and returns the size of them all."""
    lifetimes = Timeline(program).lifetimes
    end = 0
    # Each core has a region of its own. Their steps overlap in time, and a cache line is slow to change hands.
    for on_second_core in (False, True):
        region_start = end
        in_use: list[tuple[int, int, int]] = []  # (start, end, the last step that needs it)
        for buffer, lifetime in lifetimes.items():  # in the order of their first use
            if lifetime.on_second_core != on_second_core:
                continue
            size = rounded_up(buffer.size, CACHE_LINE)
            in_use = sorted(place for place in in_use if place[2] >= lifetime.first)
            offset = region_start
            for taken_from, taken_to, _ in in_use:
                if offset + size <= taken_from:
                    break
                offset = taken_to
            in_use.append((offset, offset + size, lifetime.last))
            program.offsets[buffer] = offset
            end = max(end, offset + size)
    return end
