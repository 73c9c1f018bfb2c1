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

Where a second core can work beside a loop, a small model has only one chunk, of two samples, whose early taps are
multiplied one chunk ahead.
"""

import torch
from torch import Tensor, nn

from genexport.exporter.graph import Loop, Once, Plan
from genexport.exporter.wavenet.history import History, Shape
from genexport.exporter.wavenet.loop_bodies import Body, Chunk, ChunkAhead, DecodedChunk, Step
from genexport.exporter.wavenet.loop_values import Layout, LoopInputs, LoopState, Tensors
from genexport.exporter.wavenet.stack import Stack
from genexport.exporter.wavenet.state_row import StateRow
from genexport.reference.wavenet.config import WaveNetConfig
from genexport.reference.wavenet.model import WaveNet

# Up to this many bytes of weights for one tap, starting another loop costs more than reading some weights again.
SMALL_TAP = 256 * 1024
CHUNKS_IF_SMALL = (64, 16, 4)
CHUNKS_IF_LARGE = (64, 16, 8, 4, 2)
CHUNK_AHEAD = 2  # a longer one would leave more taps to the first core


def _tap_bytes(config: WaveNetConfig, plan: Plan) -> int:
    """How much is read to multiply one tap."""
    bytes_per_weight = 4  # unless the format takes them as they are, weights are widened to fp32 first
    if plan.precision == "int8" and plan.can.multiply_in_int8:
        bytes_per_weight = 1
    if plan.precision == "fp16" and plan.can.read_fp16:
        bytes_per_weight = 2
    return config.residual_channels * config.gate_channels * bytes_per_weight


def _works_ahead(config: WaveNetConfig, plan: Plan) -> bool:
    """A large model does better to read its weights less often, and to share each multiplication between the cores."""
    return plan.can.work_beside_loops and _tap_bytes(config, plan) <= SMALL_TAP


def _chunk_lengths(config: WaveNetConfig, plan: Plan) -> list[int]:
    """Longest first."""
    if not plan.can.loop:
        return [1]
    if _works_ahead(config, plan):
        return [CHUNK_AHEAD]
    *longer, shortest = CHUNKS_IF_SMALL if _tap_bytes(config, plan) <= SMALL_TAP else CHUNKS_IF_LARGE
    useful = [length for length in longer if length <= max(config.dilations)]
    return [*useful, shortest]


class Generate(nn.Module):
    """(condition, noise, state) -> (audio, draws, choices, log_probs, next state). Takes multiples of `stride`."""

    def __init__(self, eager: WaveNet, plan: Plan) -> None:
        super().__init__()
        chunk_lengths = _chunk_lengths(eager.config, plan)
        ahead = _works_ahead(eager.config, plan)
        self.stack = Stack(eager, plan, early_from=chunk_lengths[-1] * (2 if ahead else 1), works_ahead=ahead)
        layers = list(self.stack.each_layer())
        self.history_rules = [History.of(layer, chunk_lengths, plan.can.slide_state) for layer in layers]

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
            body = (ChunkAhead if ahead else Chunk)(self.stack, body, length, own_rules)
            self.block_shapes[length] = body.block_shape

        self.stride = body.length
        self.iterations = body.iterations
        self.layout = body.layout
        outermost = DecodedChunk(body, eager.config)
        self.loop = Loop(outermost, long_state=True) if plan.can.loop else Once(outermost)
        self.chunk_ahead = body if isinstance(body, ChunkAhead) else None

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
        if self.chunk_ahead is not None:
            start, inputs = self.chunk_ahead.start(start, inputs)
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
