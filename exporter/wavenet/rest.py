"""What a centred reduction needs to know of a WaveNet: each Affine's input in a pause, and which are delicate."""

import numpy as np
import torch
from torch import Tensor

from genexport.exporter.graph import Affine, noting_rest
from genexport.exporter.wavenet.stack import Stack, gated
from genexport.reference.wavenet import output
from genexport.reference.wavenet.model import WaveNet
from genexport.reference.wavenet.speech import speech_mel

# The first layers carry the last few samples as a faint ripple on far larger values, and later layers amplify it.
DELICATE_LAYERS = 3
FRAMES = 8


def resting_condition(eager: WaveNet) -> Tensor:
    """(1, channels): the mean over a pause and silence, and over the speakers."""
    mels = np.stack([speech_mel(eager.config, stretch, FRAMES) for stretch in ("a pause", "silence")])
    parts = [eager.upsample(eager.pad_mel(torch.tensor(mels, dtype=torch.float64))).mean((0, 2))]
    if eager.embed_speakers is not None:
        parts.append(eager.embed_speakers.weight.mean(0))
    return torch.cat(parts).float()[None]


def note_rest(stack: Stack, condition: Tensor) -> None:
    """With a constant condition and silent input, all of a layer's taps see the same vector, so one pass finds it."""
    silence = output.as_input(stack.config, torch.tensor([float(stack.config.first_draw)]))
    with noting_rest(stack):
        x = stack.first(silence)
        condition = stack.prepare_condition(condition)
        gate_outputs = []
        for layer in stack.each_layer():
            late_taps = [x] * len(layer.late.delays)
            if layer.early is None:
                gate_input = layer.late(late_taps, condition)
            else:
                early_sum = layer.early([x] * len(layer.early.delays), condition)
                gate_input = layer.late(late_taps, added_to=early_sum)
            gate_outputs.append(gated(gate_input))
            x = layer(gate_outputs[-1], x)
        stack.head(gate_outputs)
    for part in [stack.hidden, *stack.layers[:DELICATE_LAYERS].modules()]:
        if isinstance(part, Affine):
            part.delicate = True
