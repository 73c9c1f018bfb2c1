"""The C header that declares a compiled graph."""

from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from genexport.exporter.graph import Graph
from genexport.runtime.bundle.signature import BATCH, SAMPLES
from genexport.runtime.sessions.native.interface import (
    ALIGNMENT,
    INSTRUCTION_SETS,
    MAILBOX_BYTES,
    Description,
    Mailbox,
    Status,
    size_arguments,
    symbol,
)

C_TYPES = {"float32": "float", "int64": "int64_t"}


def header(graph: Graph, description: Description, processor: str, code_file: str, weights_file: str) -> str:
    signature = graph.signature
    inputs = {port.name: f"const {C_TYPES[port.dtype]} *" for port in signature.inputs}
    outputs = {port.name: f"{C_TYPES[port.dtype]} *" for port in signature.outputs}
    own = {"weights": "const void *", "workspace": "void *", "mailbox": "void *", "stop": "const volatile char *"}
    parameters = own | dict.fromkeys(size_arguments(signature), "int64_t ") | inputs | outputs

    numbers = {"weight_bytes": description.weight_bytes, "workspace_bytes": description.workspace_bytes}
    for axis, (least, _, most) in signature.ranges.items():
        if axis != BATCH:
            numbers |= {f"least_{axis}": least, f"most_{axis}": most}
    if SAMPLES in signature.ranges:
        numbers["stride"] = signature.stride
    for port in signature.inputs + signature.outputs:
        fixed = [size for size in port.shape if isinstance(size, int)]
        if len(fixed) == 1:
            numbers[f"{port.name}_size"] = fixed[0]

    environment = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    template = environment.from_string(files(__package__).joinpath("header.h.jinja").read_text())
    return template.render(
        name=f"genexport_{graph.name}",
        symbol=lambda part: symbol(graph.name, part),
        signature=signature,
        parameters=parameters,
        numbers=numbers | description.fixed_axes | dict(graph.facts),
        instruction_sets=INSTRUCTION_SETS[processor],
        processor=processor,
        code_file=code_file,
        weights_file=weights_file,
        statuses=Status,
        alignment=ALIGNMENT,
        closed=Mailbox.CLOSED.value,
        mailbox_bytes=MAILBOX_BYTES,
    )
