"""The state that a caller hands from one call to the next: one row of numbers for each utterance.

A row is [started, last draw, last audio, the past inputs of layer 0, those of layer 1, ...]. Callers start an
utterance with a row of zeros, so everything in it is stored in a way that makes zero the right start.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from genexport.exporter.wavenet.loop_values import in_groups
from genexport.exporter.wavenet.stack import Stack
from genexport.runtime.wavenet.signatures import STATE_SCALARS


@dataclass
class StateRow:
    fresh: Tensor  # (batch, 1): 1 for a row that has not started, and 0 for the others
    last_draw: Tensor  # (batch, 1), less the draw that stands for silence
    last_audio: Tensor  # (batch, 1): the memory of the de-emphasis filter
    histories: list[list[Tensor]]  # for each layer, its past inputs in blocks of (samples, batch, channels)

    @classmethod
    def unpacked(cls, state: Tensor, stack: Stack, block_counts: list[int]) -> "StateRow":
        """From (batch, size). Each layer's history is cut into its count of equal blocks, the oldest first."""
        channels = stack.config.residual_channels
        spans = [layer.span for layer in stack.each_layer()]
        block_sizes = []
        for span, count in zip(spans, block_counts, strict=True):
            block_sizes += [span // count * channels] * count
        started, last_draw, last_audio, *flat_blocks = state.split([1] * STATE_SCALARS + block_sizes, 1)

        fresh = 1.0 - started
        histories = []
        for i, blocks in enumerate(in_groups(flat_blocks, block_counts)):
            # Before time 0 the eager stream is zero, so ours is minus the offset.
            missing_offset = fresh * stack.offsets[i : i + 1]
            samples = spans[i] // len(blocks)
            histories.append([x.reshape(-1, samples, channels).permute(1, 0, 2) - missing_offset for x in blocks])
        return cls(fresh, last_draw, last_audio, histories)

    def packed(self) -> Tensor:
        """(batch, size), with every row marked as started."""
        started = self.fresh * 0.0 + 1.0  # a traced ones_like would fix the device
        flat_blocks = [block.permute(1, 0, 2).flatten(1, 2) for history in self.histories for block in history]
        return torch.cat([started, self.last_draw, self.last_audio, *flat_blocks], 1)
