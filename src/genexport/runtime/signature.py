"""What a graph takes and returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

BATCH = "batch"
SAMPLES = "samples"


class Range(NamedTuple):
    """The sizes that a dynamic axis takes. Only TensorRT enforces `most`."""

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
        return {
            port.name: arrays[port.name][tuple(slice(first, last) if a == BATCH else slice(None) for a in port.shape)]
            for port in self.inputs
        }

    def file_range(self, axis: str) -> Range:
        """The sizes that one run of the file itself takes."""
        return Range(self.stride, self.stride, self.stride) if self.host_loop and axis == SAMPLES else self.ranges[axis]

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Signature":
        inputs, outputs = (
            tuple(Port(port["name"], tuple(port["shape"]), port["dtype"]) for port in data[side])
            for side in ("inputs", "outputs")
        )
        ranges = {axis: Range(*sizes) for axis, sizes in data["ranges"].items()}
        return cls(inputs, outputs, ranges, dict(data["state"]), data["stride"], data["host_loop"])
