"""WaveNet's three graphs."""

import copy

from genexport.exporter.graph import Graph, Plan
from genexport.exporter.wavenet.condition import Condition
from genexport.exporter.wavenet.forward import Forward
from genexport.exporter.wavenet.generate import Generate
from genexport.exporter.wavenet.rest import note_rest, resting_condition
from genexport.reference.wavenet.model import WaveNet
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
    ports = signatures(vars(model.config), plan.max_batch, generate.stride, host_loop=not plan.can.loop)
    return [Graph(name, module, ports[name]) for name, module in modules.items()]
