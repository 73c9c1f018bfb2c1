"""WaveNet's three graphs and their ports."""

import copy

from genexport.exporter.graph import Graph, Plan
from genexport.exporter.wavenet.condition import Condition
from genexport.exporter.wavenet.forward import Forward
from genexport.exporter.wavenet.generate import Generate
from genexport.reference.wavenet.model import WaveNet
from genexport.runtime.signature import BATCH, SAMPLES, Port, Range, Signature
from genexport.runtime.wavenet.geometry import MAX_CALL_SAMPLES, Geometry

RESULT_TYPES = {"audio": "float32", "draws": "float32", "choices": "int64", "log_probs": "float32"}


def graphs(model: WaveNet, plan: Plan) -> list[Graph]:
    config = model.config
    exact = copy.deepcopy(model).double().requires_grad_(False)
    generate = Generate(exact, plan)

    batch = Range(1, 1, plan.max_batch)
    window = Geometry(config.family, config.cin_pad, config.upsample_scales).window_frames
    condition = Port("condition", (SAMPLES, BATCH, config.cin_channels + config.gin_channels))
    mel = [Port("mel", (BATCH, config.cin_channels, "frames")), Port("mask", (BATCH, "frames"))]
    speaker = [Port("speaker", (BATCH,), "int64")] if config.n_speakers else []

    def stateful(inputs: list[Port], outputs: list[Port], stride: int, host_loop: bool) -> Signature:
        shape = (BATCH, generate.stack.state_size)
        return Signature(
            (*inputs, Port("state", shape)),
            (*outputs, Port("next_state", shape)),
            {BATCH: batch, SAMPLES: Range(stride, MAX_CALL_SAMPLES, MAX_CALL_SAMPLES)},
            {"state": "next_state"},
            stride,
            host_loop,
        )

    conditioning = Signature(
        (*mel, *speaker), (condition,), {BATCH: batch, "frames": Range(2 * config.cin_pad + 1, window, window)}
    )
    x, logits = Port("x", (SAMPLES, BATCH, config.in_channels)), Port("logits", (SAMPLES, BATCH, config.out_channels))
    noise = Port("noise", (SAMPLES, BATCH, 2))
    drawn = [Port(name, (SAMPLES, BATCH), dtype) for name, dtype in RESULT_TYPES.items()]
    return [
        Graph("condition", Condition(exact), conditioning),
        Graph("forward", Forward(exact, plan), stateful([x, condition], [logits], 1, host_loop=False)),
        Graph("generate", generate, stateful([condition, noise], drawn, generate.stride, plan.host_loop)),
    ]
