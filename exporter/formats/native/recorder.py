"""Keeps the steps and the memory of a program while it is being recorded.

The graph's module runs on stand-ins: real tensors whose memory is never filled. A slice, a reshape or a transpose of a
stand-in is made by PyTorch itself, so it needs no step, and the result's strides say where its elements lie.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from genexport.exporter.formats.native.program import Buffer, Compute, Constant, Memory, Pointer, Step, View

PAGE = 4096  # bytes
CACHE_WAYS = 8


def view_of(memory: Memory, x: Tensor) -> View:
    """Where `x` lies, if `memory` stands for its storage."""
    strides = tuple(step * x.itemsize if size > 1 else 0 for size, step in zip(x.shape, x.stride(), strict=True))
    return View(memory, int(x.storage_offset()) * x.itemsize, tuple(x.shape), strides, x.dtype)


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


class Constants:
    """The weights of one graph. Its programs for all sizes share them."""

    def __init__(self) -> None:
        self._made: dict[Hashable, tuple[Tensor, Constant]] = {}  # the source is kept, so that its address stays taken

    def made_from(self, source: Tensor, how: Callable[..., Tensor], *settings: Hashable) -> Constant:
        key = (source.data_ptr(), source.shape, source.stride(), source.dtype, how, settings)
        if key not in self._made:
            self._made[key] = (source, Constant(how(source, *settings)))
        return self._made[key][1]


def _compact_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


class Recorder:
    def __init__(self, constants: Constants) -> None:
        self.constants = constants
        self.steps: list[Step] = []
        self.joined_from: dict[View, Sequence[Tensor]] = {}  # the parts of each concatenation along the first axis
        self._stand_ins: dict[int, tuple[Tensor, Memory]] = {}  # by the address of their storage

    def is_stand_in(self, x: object) -> bool:
        return isinstance(x, Tensor) and _address(x) in self._stand_ins

    def fresh(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A stand-in for a new part of the workspace."""
        x = torch.empty(tuple(shape), dtype=dtype)
        self._stand_ins[_address(x)] = (x, Buffer(x.nbytes))
        return x

    def pointer_to(self, start: Tensor, step: int = 0) -> tuple[Tensor, Pointer]:
        """A stand-in that is `start` in a loop's first turn."""
        x = torch.empty_strided(start.shape, start.stride(), dtype=start.dtype)
        pointer = Pointer(self.view(start), step)
        self._stand_ins[_address(x)] = (x, pointer)
        return x, pointer

    def callers_array(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A stand-in for an input that is not copied into the workspace. Its pointer steps from row to row."""
        x = torch.empty(tuple(shape), dtype=dtype)
        self._stand_ins[_address(x)] = (x, Pointer(view_of(Buffer(0), x), step=x[0].nbytes))
        return x

    def view(self, x: Tensor, shape: Sequence[int] | None = None) -> View:
        """Of a stand-in or a constant, broadcast to `shape`."""
        memory: Memory
        if self.is_stand_in(x):
            memory = self._stand_ins[_address(x)][1]
        else:
            memory = self.constants.made_from(x, _compact_copy)
            x = memory.values
        view = view_of(memory, x)
        return view if shape is None else view.broadcast_to(shape)

    def store(self, target: Tensor, source: Tensor, may_be_early: bool = True) -> None:
        """Unless `may_be_early` is False, the target must hold nothing else, before or afterwards."""
        if not target.numel():
            return
        pairs = [(target, source)]
        if source.dim() and source.stride(-1) * source.itemsize >= PAGE:
            # A transpose. Elements that lie pages apart compete for the same few places in the cache.
            pairs = list(zip(target.split(CACHE_WAYS, -1), source.split(CACHE_WAYS, -1), strict=True))
        self.steps += [Compute(self.view(to), self.view(x), may_be_early=may_be_early) for to, x in pairs]

    def copy(self, x: Tensor) -> Tensor:
        """A contiguous one, which may be changed later."""
        result = self.fresh(x.shape, x.dtype)
        self.store(result, x, may_be_early=False)
        return result

    @contextmanager
    def loop_body(self) -> Iterator[list[Step]]:
        """Collects the steps that are recorded meanwhile."""
        outer, self.steps = self.steps, []
        yield self.steps
        self.steps = outer
