"""What the nested loops of generation hand to each other, by name.

Formats can pass only flat lists of tensors through a loop. Each structure here has `flat`, and a loop body's `Layout`
turns such a list back into the structure. Dictionaries are keyed by the layer's number, and keep one order throughout.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate, chain, pairwise

from torch import Tensor

Tensors = list[Tensor]


@dataclass
class LoopState:
    """What a body carries from one iteration to the next."""

    last_draw: Tensor  # (batch, 1)
    blocks: dict[int, Tensors]  # the past inputs that early taps read, as history.py describes
    recent: dict[int, Tensors]  # the past inputs that late taps read, each (batch, channels), the oldest first
    early_sums: dict[int, Tensors] = field(default_factory=dict)  # for the coming chunk, if they were made ahead of it

    def flat(self) -> Tensors:
        return [self.last_draw, *chain(*self.blocks.values(), *self.recent.values(), *self.early_sums.values())]


@dataclass
class LoopInputs:
    """Each is (*iterations, batch, channels), with one axis for each loop inside the body, which slices it off."""

    condition: Tensor
    uniform: Tensor  # the noise that picks a class or a mixture component
    variate: Tensor  # the noise that picks a value of that component
    early_sums: dict[int, Tensors]  # the part of each gate's input that a loop further out has computed

    def flat(self) -> Tensors:
        return [self.condition, self.uniform, self.variate, *chain(*self.early_sums.values())]


@dataclass
class LoopOutputs:
    """Shaped like the inputs, since each loop inside the body stacks them."""

    logits: Tensor
    choice: Tensor  # the class or the mixture component
    draw: Tensor  # what is fed back: the class, or the value
    layer_inputs: dict[int, Tensor]  # for the loops further out, which add them to their histories

    def flat(self) -> Tensors:
        return [self.logits, self.choice, self.draw, *self.layer_inputs.values()]


def in_groups(tensors: Tensors, counts: Iterable[int]) -> list[Tensors]:
    """Consecutive groups of these sizes."""
    return [tensors[start:end] for start, end in pairwise(accumulate(counts, initial=0))]


def _by_layer(tensors: Tensors, counts: dict[int, int]) -> dict[int, Tensors]:
    return dict(zip(counts, in_groups(tensors, counts.values()), strict=True))


@dataclass(frozen=True)
class Layout:
    """How many tensors each layer has in the flat lists of one body."""

    early_sum_counts: dict[int, int]  # for the layers whose early taps are multiplied outside this body
    block_counts: dict[int, int]  # for those whose early taps are multiplied in it, or further in
    recent_counts: dict[int, int]  # for every layer
    carried_sum_counts: dict[int, int] = field(default_factory=dict)  # for those whose early sums are in the state

    def state(self, flat: Tensors) -> LoopState:
        last_draw, *others = flat
        counts = (self.block_counts, self.recent_counts, self.carried_sum_counts)
        groups = in_groups(others, [sum(each.values()) for each in counts])
        blocks, recent, early_sums = map(_by_layer, groups, counts)
        return LoopState(last_draw, blocks, recent, early_sums)

    def inputs(self, flat: Tensors) -> LoopInputs:
        condition, uniform, variate, *early_sums = flat
        return LoopInputs(condition, uniform, variate, _by_layer(early_sums, self.early_sum_counts))

    def outputs(self, flat: Tensors) -> LoopOutputs:
        logits, choice, draw, *layer_inputs = flat
        return LoopOutputs(logits, choice, draw, dict(zip(self.early_sum_counts, layer_inputs, strict=True)))
