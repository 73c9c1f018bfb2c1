"""The result of `bench`, as tables and as JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from rich.table import Table
from rich.text import Text

from genexport.text import printable
from genexport.validation.timing import Timing


@dataclass(frozen=True)
class Variant:
    """The eager model, or one artifact."""

    name: str
    device: str
    validation: str
    load_seconds: float | None = None
    peak_megabytes: float | None = None


@dataclass
class Benchmark:
    bundle: str
    machine: str
    unit: str
    variants: list[Variant]
    timings: list[Timing] = field(default_factory=list)
    # By batch size: the valid artifacts that no other is clearly faster than.
    leaders: dict[int, list[str]] = field(default_factory=dict)

    @property
    def heading(self) -> str:
        return f"{self.bundle}, on {self.machine}"

    def tables(self) -> list[Table]:
        heads = ("median ms", "p99 ms", f"{self.unit}/s", "× eager", "real-time factor", "first audio ms")
        speed = Table("batch", "variant", *heads, box=None, pad_edge=False)
        for t in self.timings:
            figures = (t.median_ms, t.p99_ms, t.items_per_second, t.over_eager, t.real_time_factor, t.first_audio_ms)
            speed.add_row(str(t.batch), t.variant, *map(_figure, figures))
        cost = Table("variant", "device", "load s", "peak MB", "validation", box=None, pad_edge=False)
        for v in self.variants:
            validation = Text(printable(v.validation))
            cost.add_row(v.name, v.device, _figure(v.load_seconds), _figure(v.peak_megabytes), validation)
        return [speed, cost]

    def conclusion(self) -> str:
        verdicts = []
        for batch, names in self.leaders.items():
            if len(names) == 1:
                verdicts.append(f"{names[0]} at batch {batch}")
            elif names:
                verdicts.append(f"no winner at batch {batch}, where {' and '.join(names)} are within the noise")
        return f"Fastest that passed validation: {'; '.join(verdicts) or 'none'}."

    def to_json(self) -> dict[str, Any]:
        winners = {batch: names[0] for batch, names in self.leaders.items() if len(names) == 1}
        return asdict(self) | {"fastest": {batch: winners.get(batch) for batch in self.leaders}}


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def benchmarks_as_json(results: Sequence[Benchmark]) -> str:
    return json.dumps({"bundles": [result.to_json() for result in results]}, indent=1) + "\n"
