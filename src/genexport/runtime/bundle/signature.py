"""What a graph takes and returns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from genexport.runtime.bundle.value_checks import of_type, one_of, require, text_table, whole_number

DTYPES = ("float32", "int64", "int32", "bool")
MAX_PORT_VALUES = 2**28  # in one input or output, leaving out its dynamic axes
BATCH = "batch"
SAMPLES = "samples"  # the axis that a graph with a loop steps along


class Range(NamedTuple):
    """The sizes that a dynamic axis takes. Only a format that is compiled for them enforces `most`."""

    least: int
    typical: int
    most: int


@dataclass(frozen=True)
class Port:
    """One input or output. A name in `shape` is a dynamic axis."""

    name: str
    shape: tuple[int | str, ...]
    dtype: str = "float32"

    def sized(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in self.shape)

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.shape))})"

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Port":
        name = of_type(data["name"], "a port's name", str)
        shape = of_type(data["shape"], f"the shape of {name}", list)
        fixed = [whole_number(axis, f"an axis of {name}", least=0) for axis in shape if not isinstance(axis, str)]
        require(len(shape) <= 64 and math.prod(fixed) <= MAX_PORT_VALUES, f"the shape of {name}", shape, "far smaller")
        return cls(name, tuple(shape), one_of(data["dtype"], f"the type of {name}", DTYPES))


@dataclass(frozen=True)
class Signature:
    """A graph's ports, in calling order."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    ranges: dict[str, Range]
    # Input -> the output to feed it with at the next call. It starts as zeros.
    state: dict[str, str] = field(default_factory=dict)
    # The `samples` axis takes multiples of this.
    stride: int = 1
    # The file holds no loop: it takes exactly `stride` samples, and the session repeats it.
    host_loop: bool = False
    # Set if the module takes another path for more rows than this, which the graph does not hold.
    max_rows: int | None = None
    # The state means nothing to the caller and is only fed back, so a session may leave it on the device.
    opaque_state: bool = False

    @property
    def opaque_outputs(self) -> set[str]:
        return set(self.state.values()) if self.opaque_state else set()

    def input(self, name: str) -> Port:
        return next(port for port in self.inputs if port.name == name)

    def sizes(self, arrays: Mapping[str, Any]) -> dict[str, int]:
        """The size of each dynamic axis in these inputs."""
        return {
            axis: int(size)
            for port in self.inputs
            for axis, size in zip(port.shape, arrays[port.name].shape, strict=True)
            if isinstance(axis, str)
        }

    def rows(self, arrays: Mapping[str, Any], first: int, last: int) -> dict[str, Any]:
        """These inputs, cut along the batch axis."""
        pieces = {}
        for port in self.inputs:
            index = tuple(slice(first, last) if axis == BATCH else slice(None) for axis in port.shape)
            pieces[port.name] = arrays[port.name][index]
        return pieces

    def file_range(self, axis: str) -> Range:
        """The sizes that one run of the file itself takes."""
        if self.host_loop and axis == SAMPLES:
            return Range(self.stride, self.stride, self.stride)
        return self.ranges[axis]

    @property
    def fixed_sizes(self) -> dict[str, int]:
        """The axes that have a name, but take only one size in the file."""
        ranges = {axis: self.file_range(axis) for axis in self.ranges}
        return {axis: sizes.least for axis, sizes in ranges.items() if sizes.least == sizes.most}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Signature":
        inputs = tuple(map(Port.from_json, data["inputs"]))
        outputs = tuple(map(Port.from_json, data["outputs"]))
        require(inputs and outputs, "a signature", data, "one with inputs and outputs")
        ranges = {}
        for axis, sizes in data["ranges"].items():
            ranges[axis] = Range(*(whole_number(size, f"a size of {axis}", 0, 2**63) for size in sizes))
        for axis in {axis for port in inputs for axis in port.shape if isinstance(axis, str)}:
            one_of(axis, "an input's axis", ranges)
        state = text_table(data["state"], "state")
        for name, source in state.items():
            one_of(name, "a state input", [port.name for port in inputs])
            one_of(source, f"the source of {name}", [port.name for port in outputs])
        return cls(
            inputs,
            outputs,
            ranges,
            state,
            stride=whole_number(data["stride"], "stride"),
            host_loop=of_type(data["host_loop"], "host_loop", bool),
            max_rows=None if data["max_rows"] is None else whole_number(data["max_rows"], "max_rows"),
            opaque_state=of_type(data["opaque_state"], "opaque_state", bool),
        )


def require_signatures(found: Mapping[str, Signature], expected: Mapping[str, Signature]) -> None:
    """Raises ValueError unless a manifest's signatures are those that its config gives."""
    require(found.keys() == expected.keys(), "the list of graphs", list(found), ", ".join(expected))
    for graph, signature in expected.items():
        for part, wanted in vars(signature).items():
            actual = getattr(found[graph], part)
            if actual != wanted:
                raise ValueError(
                    f"the {graph} graph has the {part} {_shown(actual)}, but the config gives {_shown(wanted)}"
                )


def _shown(part: Any) -> str:
    if isinstance(part, Range):
        return str(list(part))
    if isinstance(part, dict):
        return ", ".join(f"{key} {_shown(value)}" for key, value in part.items())
    if isinstance(part, tuple):
        return ", ".join(map(str, part))
    return str(part)
