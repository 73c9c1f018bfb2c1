"""How a layer's past inputs are kept during generation, for its early taps to read.

A layer may need its inputs from a thousand samples ago. Shifting that buffer for every chunk would cost more than the
arithmetic. So it is kept as a list of blocks, each one chunk long. A chunk drops the oldest block and appends a new
one, which only renames tensors, and a tap is simply one of the blocks. A format that can slide a buffer without
copying it needs none of this.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from genexport.exporter.wavenet.stack import Layer

MAX_BLOCKS = 32  # each block adds operations to the graph, and so time to open it

Shape = tuple[int, ...]


@dataclass(frozen=True)
class History:
    """The rules for one layer. The tensors themselves are in the loop's state."""

    span: int  # how many past inputs are kept
    chunk_length: int  # of the chunk that keeps them, in samples
    unsplit: bool  # it is one tensor (span, batch, channels), which is shifted after all

    @classmethod
    def of(cls, layer: Layer, chunk_lengths: list[int], format_slides: bool) -> "History":
        """It belongs to the longest chunk at whose start all the inputs of the early taps are known."""
        if layer.early is None:
            return cls(layer.span, chunk_length=1, unsplit=False)
        delays = layer.early.delays
        length = max(length for length in chunk_lengths if all(length <= delay for delay in delays))
        taps_straddle_blocks = any(delay % length for delay in delays)
        too_many_blocks = layer.span > MAX_BLOCKS * length
        # Where a call makes only one sample, the blocks would be joined again right after they were cut.
        needless = format_slides or length == 1
        return cls(layer.span, length, unsplit=taps_straddle_blocks or too_many_blocks or needless)

    @property
    def block_count(self) -> int:
        return 1 if self.unsplit else self.span // self.chunk_length

    def tap(self, blocks: list[Tensor], delay: int, block_shape: Shape) -> Tensor:
        """The layer's inputs from `delay` samples before each sample of the coming chunk."""
        if not self.unsplit:
            return blocks[-delay // self.chunk_length]
        end = None if delay == self.chunk_length else self.chunk_length - delay
        return blocks[0][-delay:end].reshape(*block_shape)

    def advanced(self, blocks: list[Tensor], newest: Tensor, block_shape: Shape) -> list[Tensor]:
        """The blocks after a chunk in which the layer had the inputs `newest`."""
        if not self.unsplit:
            return [*blocks[1:], newest]
        newest = newest.reshape(self.chunk_length, *block_shape[-2:])
        if self.span < self.chunk_length:
            return [newest[-self.span :]]
        return [torch.cat([blocks[0][self.chunk_length :], newest])]
