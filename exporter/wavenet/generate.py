"""Generation, with the loops and the sampler inside the graph.

Making one sample at a time is slow because every weight is read from memory for a single row. But a tap with a delay
of 64 is known 64 samples before it is needed, so one matrix multiplication can serve all 64, and its weights are read
that much less often. Hence loops over ever shorter chunks nest around a single step:

    for each chunk of 64 samples:          multiply the taps of the layers whose early delays are all 64 or more
        for each chunk of 16 in it:        the same for delays of 16 or more
            for each chunk of 4 in that:   the same for delays of 4 or more
                for each sample:           add the remaining taps, run the gates, and draw

The taps that are multiplied ahead of time are called early, and the remaining ones late.
No loop is unrolled, since a short body stays in the processor's cache.
"""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from genexport.exporter.graph import Constants, Loop, Once, Plan
from genexport.exporter.wavenet.history import History, Shape
from genexport.exporter.wavenet.loop_values import Layout, LoopInputs, LoopOutputs, LoopState, Tensors
from genexport.exporter.wavenet.stack import Stack, Taps, gated
from genexport.exporter.wavenet.state_row import StateRow
from genexport.reference.wavenet import output
from genexport.reference.wavenet.config import WaveNetConfig
from genexport.reference.wavenet.model import WaveNet

# Up to this many bytes of weights for one tap, starting another loop costs more than reading some weights again.
SMALL_TAP = 256 * 1024
CHUNKS_IF_SMALL = (64, 16, 4)
CHUNKS_IF_LARGE = (64, 16, 8, 4, 2)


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
        early_sums = dict(inputs.early_sums)
        for i, history in self.history_rules.items():
            early = cast(Taps, self.early_taps[str(i)])
            taps = [history.tap(state.blocks[i], delay, self.block_shape) for delay in early.delays]
            early_sums[i] = early(taps, inputs.condition)

        inner_blocks = {i: state.blocks[i] for i in self.inner_layout.block_counts}
        flat_state, flat_outputs = self.loop(
            replace(state, blocks=inner_blocks).flat(), replace(inputs, early_sums=early_sums).flat()
        )
        next_state = self.inner_layout.state(flat_state)
        outputs = self.inner_layout.outputs(flat_outputs)

        own_blocks = {}
        for i, history in self.history_rules.items():
            own_blocks[i] = history.advanced(state.blocks[i], outputs.layer_inputs.pop(i), self.block_shape)
        next_state.blocks = own_blocks | next_state.blocks
        return next_state, outputs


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


def _chunk_lengths(config: WaveNetConfig, plan: Plan) -> list[int]:
    """Longest first."""
    if not plan.can.loop:
        return [1]
    # Any other weights are widened to fp32 before they are multiplied.
    bytes_per_weight = 1 if plan.precision == "int8" and plan.can.multiply_in_int8 else 4
    tap_bytes = config.residual_channels * config.gate_channels * bytes_per_weight
    *longer, shortest = CHUNKS_IF_SMALL if tap_bytes <= SMALL_TAP else CHUNKS_IF_LARGE
    useful = [length for length in longer if length <= max(config.dilations)]
    return [*useful, shortest]


class Generate(nn.Module):
    """(condition, noise, state) -> (audio, draws, choices, log_probs, next state). Takes multiples of `stride`."""

    def __init__(self, eager: WaveNet, plan: Plan) -> None:
        super().__init__()
        chunk_lengths = _chunk_lengths(eager.config, plan)
        self.stack = Stack(eager, plan, early_from=chunk_lengths[-1])
        layers = list(self.stack.each_layer())
        self.history_rules = [History.of(layer, chunk_lengths) for layer in layers]

        # A Layout must list the layers in the order of the flat lists, which is those of the outermost chunk first.
        early_layers = [i for i, layer in enumerate(layers) if layer.early is not None]
        early_layers.sort(key=lambda i: -self.history_rules[i].chunk_length)
        step_layout = Layout(
            early_sum_counts=dict.fromkeys(early_layers, self.stack.gate_parts),
            block_counts={},
            recent_counts={i: layer.late_reach for i, layer in enumerate(layers)},
        )
        body: Body = Step(self.stack, step_layout)
        self.block_shapes: dict[int, Shape] = {}  # by chunk length
        for length in reversed(chunk_lengths):
            own_rules = {i: self.history_rules[i] for i in early_layers if self.history_rules[i].chunk_length == length}
            body = Chunk(self.stack, body, length, own_rules)
            self.block_shapes[length] = body.block_shape

        self.stride = body.length
        self.iterations = body.iterations
        self.layout = body.layout
        outermost = DecodedChunk(body, eager.config)
        self.loop = Loop(outermost, long_state=True) if plan.can.loop else Once(outermost)

    def forward(self, condition: Tensor, noise: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        config = self.stack.config
        batch = noise.size(1)
        silence = float(config.first_draw)
        row = StateRow.unpacked(state, self.stack, [history.block_count for history in self.history_rules])
        blocks = self._blocks_of(row)
        recent = self._recent_inputs_of(row)

        # (samples, batch, channels) -> (chunks, *iterations, batch, channels)
        per_sample = (self.stack.prepare_condition(condition), *noise.chunk(2, 2))
        condition, uniform, variate = (x.reshape(-1, *self.iterations, batch, x.size(2)) for x in per_sample)
        inputs = LoopInputs(condition, uniform, variate, early_sums={})
        start = LoopState(row.last_draw + silence, blocks, recent)
        (last_audio, *flat_end), outputs = self.loop([row.last_audio, *start.flat()], inputs.flat())
        end = self.layout.state(flat_end)

        histories = self._histories_of(end, batch)
        audio, draws, choices, log_probs = (y.reshape(-1, batch) for y in outputs)
        next_state = StateRow(row.fresh, end.last_draw - silence, last_audio, histories).packed()
        return (audio / config.gain).clamp(-1.0, 1.0), draws, choices, log_probs, next_state

    def _blocks_of(self, row: StateRow) -> dict[int, Tensors]:
        """The histories that early taps read, each block shaped like the inputs of its chunk."""
        blocks = {}
        for i in self.layout.block_counts:
            history = self.history_rules[i]
            if history.unsplit:
                blocks[i] = row.histories[i]
            else:
                shape = self.block_shapes[history.chunk_length]
                blocks[i] = [block.reshape(*shape) for block in row.histories[i]]
        return blocks

    def _recent_inputs_of(self, row: StateRow) -> dict[int, Tensors]:
        """The last few samples of each history, which late taps read."""
        recent: dict[int, Tensors] = {}
        for i, count in self.layout.recent_counts.items():
            recent[i] = []
            if count:
                last_samples = torch.cat(row.histories[i])[-count:]
                recent[i] = [sample.squeeze(0) for sample in last_samples.chunk(count)]
        return recent

    def _histories_of(self, state: LoopState, batch: int) -> list[Tensors]:
        """Each layer's past inputs, as a StateRow holds them."""
        channels = self.stack.config.residual_channels
        histories = {i: [block.reshape(-1, batch, channels) for block in blocks] for i, blocks in state.blocks.items()}
        for i, samples in state.recent.items():
            if i not in histories:  # the layer has no early taps, so its recent inputs are its whole history
                histories[i] = [sample.unsqueeze(0) for sample in samples]
        return [histories[i] for i in sorted(histories)]
