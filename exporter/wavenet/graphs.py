"""WaveNet's three graphs."""

import copy

from genexport.exporter.graph import Graph, Plan
from genexport.exporter.wavenet.condition import Condition
from genexport.exporter.wavenet.forward import Forward
from genexport.exporter.wavenet.generate import Generate
from genexport.exporter.wavenet.rest import note_rest, resting_condition
from genexport.reference.wavenet.config import WaveNetConfig
from genexport.reference.wavenet.model import WaveNet
from genexport.runtime.wavenet.geometry import Geometry
from genexport.runtime.wavenet.signatures import signatures


def graphs(model: WaveNet, plan: Plan) -> list[Graph]:
    exact = copy.deepcopy(model).double().requires_grad_(False)
    forward = Forward(exact, plan)
    generate = Generate(exact, plan)
    if plan.precision != "fp32":
        condition = resting_condition(exact)
        note_rest(forward.stack, condition)
        note_rest(generate.stack, condition)
    modules = {"condition": Condition(exact), "forward": forward, "generate": generate}
    ports = signatures(
        vars(model.config),
        plan.max_batch,
        generate.stride,
        not plan.can.loop,
        whole_windows=not plan.can.take_any_length,
    )
    facts = _facts(model.config)
    return [Graph(name, module, ports[name], facts=facts.get(name, {})) for name, module in modules.items()]


def _facts(config: WaveNetConfig) -> dict[str, dict[str, int]]:
    """By graph."""
    geometry = Geometry(config.family, config.cin_pad, config.upsample_scales)
    return {
        "condition": {
            "hop": geometry.hop,
            "pad": geometry.pad,
            "context_frames": geometry.context_frames,
            "kept_frames": geometry.kept_frames,
            "speakers": config.n_speakers,
        },
        "generate": {
            "sample_rate": config.sample_rate or 0,
            "normal_noise": int(config.output_distribution == "Normal"),
        },
    }
