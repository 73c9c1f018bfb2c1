"""Records a Loop: its body once, and the pointers that move from turn to turn."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from genexport.exporter.formats.native.program import CACHE_LINE, Buffer, Compute, Pointer, Repeat, rounded_up
from genexport.exporter.formats.native.recorder import Recorder, view_of
from genexport.exporter.formats.unsupported import require_handled
from genexport.exporter.graph import Loop


class RecordedLoop(nn.Module):
    recorder: Recorder

    def __init__(self, loop: Loop) -> None:
        super().__init__()
        self.body = loop.body

    def forward(self, state: list[Tensor], inputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        recorder = self.recorder
        turns = inputs[0].size(0)
        # The loop works on its own copy of the state, and on its inputs where they lie.
        carried = [recorder.pointer_to(recorder.copy(x)) for x in state]
        slices = [recorder.pointer_to(x[0], step=x.stride(0) * x.itemsize) for x in inputs]
        pointers = [pointer for _, pointer in carried + slices]

        stacks = []
        with recorder.loop_body() as body:
            next_state, outputs = self.body([x for x, _ in carried], [x for x, _ in slices])
            for y in outputs:
                stacks.append(recorder.fresh((turns, *y.shape), y.dtype))
                place, pointer = recorder.pointer_to(stacks[-1][0], step=y.nbytes)
                recorder.store(place, y)
                pointers.append(pointer)
            for (old, pointer), new in zip(carried, next_state, strict=True):
                pointers += self._carry(old, pointer, new)
        recorder.steps.append(Repeat(turns, body, [pointer for pointer in pointers if pointer.step]))
        return [x for x, _ in carried], stacks

    def _carry(self, old: Tensor, pointer: Pointer, new: Tensor) -> list[Pointer]:
        """Writes a part of the next state where it overwrites nothing, and has `pointer` move there after the turn.

        Returns any other pointer that this takes.
        """
        recorder = self.recorder
        require_handled((old.shape, old.dtype) == (new.shape, new.dtype), "A loop's state must keep its shape.")
        if recorder.view(new) == recorder.view(old):
            return []
        buffer = pointer.start.owner
        assert isinstance(buffer, Buffer)

        added = self._rows_added(old, new)
        if added is not None:  # they go just past the old state, which then slides over them
            pointer.step, pointer.window = added.nbytes, old.nbytes
            buffer.size = 2 * pointer.window + pointer.step
            past_the_end = replace(view_of(pointer, torch.empty(added.shape, dtype=added.dtype)), offset=old.nbytes)
            recorder.steps.append(Compute(past_the_end, recorder.view(added), may_be_early=True))
            return []

        # Otherwise two places take turns.
        pointer.step, pointer.alternates = rounded_up(old.nbytes, CACHE_LINE), True
        buffer.size = 2 * pointer.step
        other = Pointer(replace(pointer.start, offset=pointer.step), -pointer.step, alternates=True)
        recorder.steps.append(Compute(view_of(other, old), recorder.view(new), may_be_early=True))
        return [other]

    def _rows_added(self, old: Tensor, new: Tensor) -> Tensor | None:
        """If `new` is cat([old[n:], added]), the n added rows."""
        parts = self.recorder.joined_from.get(self.recorder.view(new), ())
        if len(parts) != 2 or not all(part.numel() for part in parts):
            return None
        kept, added = parts
        return added if self.recorder.view(kept) == self.recorder.view(old[added.size(0) :]) else None
