"""The bodies of the nested loops that generate.py describes, from the innermost to the outermost."""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from genexport.exporter.graph import Constants, Loop, Once
from genexport.exporter.wavenet.history import History, Shape
from genexport.exporter.wavenet.loop_values import Layout, LoopInputs, LoopOutputs, LoopState, Tensors
from genexport.exporter.wavenet.stack import Stack, Taps, gated
from genexport.reference.wavenet import output
from genexport.reference.wavenet.config import WaveNetConfig


class Body(nn.Module):
    """The body of a loop. This class turns the loop's flat lists into named structures for `run`, and back."""

    def __init__(self, layout: Layout, length: int, iterations: Shape) -> None:
        super().__init__()
        self.layout = layout
        self.length = length  # how many samples one call makes
        self.iterations = iterations  # of each loop inside it, the outermost first

    def run(self, state: LoopState, inputs: LoopInputs) -> tuple[LoopState, LoopOutputs]:
        raise NotImplementedError

    def forward(self, state: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
        next_state, outputs = self.run(self.layout.state(state), self.layout.inputs(inputs))
        return next_state.flat(), outputs.flat()


class Step(Body):
    """The innermost body, which makes one draw."""

    def __init__(self, stack: Stack, layout: Layout) -> None:
        super().__init__(layout, length=1, iterations=())
        self.stack = stack

    def run(self, state: LoopState, inputs: LoopInputs) -> tuple[LoopState, LoopOutputs]:
        config = self.stack.config
        x = self._embed(state.last_draw)
        layer_inputs = []
        gate_outputs = []
        recent = {}
        for i, layer in enumerate(self.stack.each_layer()):
            layer_inputs.append(x)
            window = [*state.recent[i], x]
            recent[i] = window[1:]
            taps = [window[-1 - delay] for delay in layer.late.delays]
            if layer.early is None:
                gate_input = layer.late(taps, inputs.condition)
            else:
                gate_input = layer.late(taps, added_to=inputs.early_sums[i])
            gate_outputs.append(gated(gate_input))
            x = layer(gate_outputs[-1], x)

        logits = self.stack.head(gate_outputs)
        choice = output.choose(config, logits, inputs.uniform)
        draw = output.value_of(config, logits, choice, inputs.variate)
        outputs = LoopOutputs(logits, choice, draw, {i: layer_inputs[i] for i in inputs.early_sums})
        return LoopState(draw, blocks={}, recent=recent), outputs

    def _embed(self, draw: Tensor) -> Tensor:
        weight = self.stack.first.weight
        if self.stack.config.scalar_input:
            return draw * weight
        return F.embedding(draw.long().squeeze(1), weight)


class Chunk(Body):
    """Multiplies the early taps of its own layers for `length` samples at once, and then loops over `inner`."""

    def __init__(self, stack: Stack, inner: Body, length: int, history_rules: dict[int, History]) -> None:
        """`history_rules` has one entry for each of its own layers."""
        layout = Layout(
            early_sum_counts={i: count for i, count in inner.layout.early_sum_counts.items() if i not in history_rules},
            block_counts={i: history.block_count for i, history in history_rules.items()} | inner.layout.block_counts,
            recent_counts=inner.layout.recent_counts,
        )
        super().__init__(layout, length, iterations=(length // inner.length, *inner.iterations))
        self.history_rules = history_rules
        self.inner_layout = inner.layout
        self.block_shape = (*self.iterations, -1, stack.config.residual_channels)  # -1 is the batch
        layers = list(stack.each_layer())
        self.early_taps = nn.ModuleDict({str(i): cast(Taps, layers[i].early) for i in history_rules})
        self.loop = Loop(inner) if length > 1 else Once(inner)

    def run(self, state: LoopState, inputs: LoopInputs) -> tuple[LoopState, LoopOutputs]:
        return self._run_with(inputs.early_sums | self._own_early_sums(state, inputs.condition), state, inputs)

    def _own_early_sums(self, state: LoopState, condition: Tensor, ahead: int = 0) -> dict[int, Tensors]:
        """For the chunk that starts `ahead` samples from now, whose condition this is."""
        early_sums = {}
        for i, history in self.history_rules.items():
            early = cast(Taps, self.early_taps[str(i)])
            taps = [history.tap(state.blocks[i], delay - ahead, self.block_shape) for delay in early.delays]
            early_sums[i] = early(taps, condition)
        return early_sums

    def _run_with(
        self, early_sums: dict[int, Tensors], state: LoopState, inputs: LoopInputs
    ) -> tuple[LoopState, LoopOutputs]:
        inner_blocks = {i: state.blocks[i] for i in self.inner_layout.block_counts}
        flat_state, flat_outputs = self.loop(
            LoopState(state.last_draw, inner_blocks, state.recent).flat(), replace(inputs, early_sums=early_sums).flat()
        )
        next_state = self.inner_layout.state(flat_state)
        outputs = self.inner_layout.outputs(flat_outputs)

        own_blocks = {}
        for i, history in self.history_rules.items():
            own_blocks[i] = history.advanced(state.blocks[i], outputs.layer_inputs.pop(i), self.block_shape)
        next_state.blocks = own_blocks | next_state.blocks
        return next_state, outputs


class ChunkAhead(Chunk):
    """Multiplies the early taps for the next chunk, and runs this one on the sums that the chunk before it made.

    Its loop then needs nothing of those multiplications, so a second core can make them meanwhile. It holds every
    layer, and its early delays are at least twice its length.
    """

    def __init__(self, stack: Stack, inner: Body, length: int, history_rules: dict[int, History]) -> None:
        super().__init__(stack, inner, length, history_rules)
        self.layout = replace(self.layout, carried_sum_counts=inner.layout.early_sum_counts)

    def start(self, state: LoopState, inputs: LoopInputs) -> tuple[LoopState, LoopInputs]:
        """Makes the first chunk's sums, and gives each chunk the next one's condition. The last sums are not used."""
        early_sums = self._own_early_sums(state, inputs.condition[0])
        next_conditions = torch.cat([inputs.condition[1:], inputs.condition[:1]])
        return replace(state, early_sums=early_sums), replace(inputs, condition=next_conditions)

    def run(self, state: LoopState, inputs: LoopInputs) -> tuple[LoopState, LoopOutputs]:
        next_sums = self._own_early_sums(state, inputs.condition, ahead=self.length)
        next_state, outputs = self._run_with(state.early_sums, state, inputs)
        return replace(next_state, early_sums=next_sums), outputs


class DecodedChunk(Constants):
    """The outermost body. It runs the longest chunk, and turns that chunk's draws into audio.

    Its state is the last audio sample, followed by the chunk's state.
    """

    deemphasis: Tensor

    def __init__(self, chunk: Body, config: WaveNetConfig) -> None:
        super().__init__()
        self.chunk = chunk
        self.config = config
        # The filter y[n] = x[n] + a * y[n - 1] for a whole chunk, as a matrix to multiply (last y, x[0], x[1], ...) by.
        lags = torch.arange(1, chunk.length + 1)[:, None] - torch.arange(chunk.length + 1)
        self.constant("deemphasis", torch.where(lags >= 0, config.deemphasis ** lags.double(), 0.0))

    def forward(self, state: Tensors, flat_inputs: Tensors) -> tuple[Tensors, Tensors]:
        last_audio, *chunk_state = state
        inputs = self.chunk.layout.inputs(flat_inputs)
        next_state, outputs = self.chunk.run(self.chunk.layout.state(chunk_state), inputs)

        audio = output.expand(self.config, outputs.draw).reshape(self.chunk.length, -1)
        if self.config.deemphasis:
            audio = torch.matmul(self.deemphasis, torch.cat([last_audio.reshape(1, -1), audio]))
        log_probs = output.log_probability(self.config, outputs.logits, outputs.choice, inputs.variate)
        last_audio = audio[-1:].reshape(-1, 1)
        return [last_audio, *next_state.flat()], [audio, outputs.draw, outputs.choice, log_probs]
