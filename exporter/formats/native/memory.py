"""Gives each buffer its place in the workspace. Buffers that are never needed at once share one, which stays cached."""

from dataclasses import dataclass
from enum import Enum, auto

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


class Worker(Enum):
    """Who first uses a buffer."""

    MAIN = auto()
    JOB = auto()
    URGENT_JOB = auto()


@dataclass
class Lifetime:
    """Counted in steps, with the body of a loop counted once."""

    first: int
    last: int
    worker: Worker


class Timeline:
    def __init__(self, program: Program) -> None:
        self.now = 0
        self.lifetimes: dict[Buffer, Lifetime] = {}
        self._use(program.inputs, Worker.MAIN)
        self._walk(program.steps, Worker.MAIN)
        self._use(program.outputs, Worker.MAIN)

    def _use(self, views: list[View], worker: Worker) -> set[Buffer]:
        buffers = [view.owner for view in views if isinstance(view.owner, Buffer)]
        for buffer in buffers:
            self.lifetimes.setdefault(buffer, Lifetime(self.now, self.now, worker)).last = self.now
        self.now += 1
        return set(buffers)

    def _walk(self, steps: list[Step], worker: Worker) -> set[Buffer]:
        """Returns the buffers that the steps use."""
        used: set[Buffer] = set()
        for step in steps:
            start = self.now
            if isinstance(step, Repeat):
                inside = self._use([pointer.start for pointer in step.pointers], worker)
                inside |= self._walk(step.body, worker)
            elif isinstance(step, SideBySide):
                inside = self._walk(step.helper, Worker.URGENT_JOB if step.is_urgent else Worker.JOB)
                inside |= self._walk(step.main, worker)
            else:
                used |= self._use([step.out, *step.reads], worker)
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
    # Each worker has a region of its own. Their steps overlap in time, and a cache line is slow to change hands.
    for worker in Worker:
        region_start = end
        in_use: list[tuple[int, int, int]] = []  # (start, end, the last step that needs it)
        for buffer, lifetime in lifetimes.items():  # in the order of their first use
            if lifetime.worker != worker:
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
