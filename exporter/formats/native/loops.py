"""Records a Loop: its body once, and the pointers that move from turn to turn."""

from dataclasses import replace

from torch import Tensor, nn

from genexport.exporter.formats.native.program import Buffer, Compute, Pointer, Repeat
from genexport.exporter.formats.native.recorder import Recorder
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
            self._update(carried, next_state)
        recorder.steps.append(Repeat(turns, body, [pointer for pointer in pointers if pointer.step]))
        return [x for x, _ in carried], stacks

    def _update(self, carried: list[tuple[Tensor, Pointer]], next_state: list[Tensor]) -> None:
        recorder = self.recorder
        state_buffers = {pointer.start.owner for _, pointer in carried}
        copies = []
        for (old, pointer), new in zip(carried, next_state, strict=True):
            require_handled((old.shape, old.dtype) == (new.shape, new.dtype), "A loop's state must keep its shape.")
            if recorder.view(new) == recorder.view(old) or self._slide(old, pointer, new):
                continue
            # A value that lies in the state is set aside first, since an earlier copy could overwrite it.
            copies.append((old, recorder.copy(new) if recorder.view(new).owner in state_buffers else new))
        for old, new in copies:
            recorder.store(old, new)

    def _slide(self, old: Tensor, pointer: Pointer, new: Tensor) -> bool:
        """If `new` is cat([old[n:], added]), writes `added` just past `old` and has the pointer move on by n rows."""
        recorder = self.recorder
        parts = recorder.joined_from.get(recorder.view(new), ())
        if len(parts) != 2 or not all(part.numel() for part in parts):
            return False
        kept, added = parts
        if recorder.view(kept) != recorder.view(old[added.size(0) :]):
            return False

        layout = recorder.view(recorder.fresh(added.shape, added.dtype))
        recorder.steps.append(Compute(replace(layout, memory=pointer, offset=old.nbytes), recorder.view(added)))
        pointer.step = added.nbytes
        pointer.window = old.nbytes
        buffer = pointer.start.owner
        assert isinstance(buffer, Buffer)
        buffer.size = 2 * pointer.window + pointer.step
        return True
