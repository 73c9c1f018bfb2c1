"""Times a bundle's artifacts beside its eager model."""

import json
import os
import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from rich.table import Table

from genexport.errors import UnavailableError
from genexport.runtime.driver import usable_cores
from genexport.runtime.load import open_artifact, open_bundle
from genexport.text import Tell
from genexport.validation.checks.harness import exact_arithmetic
from genexport.validation.timing import EAGER, Timing, time_batch
from genexport.workflows.footprint import Footprint, of_artifact, of_eager
from genexport.workflows.validate import Validation, open_eager, record_checks


@dataclass(frozen=True)
class Variant:
    name: str
    device: str
    validation: str
    footprint: Footprint | None


@dataclass(frozen=True)
class Benchmark:
    bundle: str
    machine: str
    unit: str
    variants: list[Variant]
    timings: list[Timing]
    fastest: dict[int, str]  # by batch size, among the variants that passed validation just now

    def tables(self) -> list[Table]:
        def number(value: float | None) -> str:
            return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

        heads = ("median ms", "p99 ms", f"{self.unit}/s", "× eager", "real-time factor", "first audio ms")
        speed = Table("batch", "variant", *heads, box=None, pad_edge=False)
        for t in self.timings:
            figures = (t.median_ms, t.p99_ms, t.items_per_second, t.over_eager, t.real_time_factor, t.first_audio_ms)
            speed.add_row(str(t.batch), t.variant, *map(number, figures))
        cost = Table("variant", "device", "load s", "peak MB", "validation", box=None, pad_edge=False)
        for variant in self.variants:
            load, peak = variant.footprint or (None, None)
            cost.add_row(variant.name, variant.device, number(load), number(peak), variant.validation)
        return [speed, cost]

    def conclusion(self) -> str:
        winners = "; ".join(f"{name} at batch {batch}" for batch, name in self.fastest.items())
        return f"Fastest that passed validation: {winners or 'none'}. Machine: {self.machine}."


def bench(
    folder: Path,
    device: str,
    batches: Sequence[int],
    rounds: int,
    recipe: str | None,
    progress: Tell,
) -> Benchmark:
    bundle = open_bundle(folder)
    bundle.require_whole()
    manifest = bundle.manifest
    validation = Validation(manifest.model, manifest.config, open_eager(bundle, recipe)[2], device, progress=progress)
    suite, drivers, passed = validation.suite, {}, set()
    batches = batches or suite.batches
    small = suite.workload(min(batches))
    progress("Loading the eager model in a fresh process")
    variants = [Variant(EAGER, suite.device, "", of_eager(folder, recipe, suite.device, min(batches)))]
    for artifact in manifest.artifacts:
        try:
            drivers[artifact.label] = driver = open_artifact(bundle, artifact, device)
        except UnavailableError as error:
            variants.append(Variant(artifact.label, "", f"not run: {error}", None))
            continue
        report = validation.run(bundle, [artifact])
        record_checks(bundle, artifact, report.checks, suite.device, complete=True)
        valid = report.passed and not artifact.failures
        passed |= {artifact.label} if valid else set()
        progress(f"Loading {artifact.label} in a fresh process")
        options = (os.fspath(folder), artifact.format, artifact.precision, driver.device)
        footprint = of_artifact(options, small.method, small.arguments) if valid else None
        variants.append(Variant(artifact.label, driver.device, "passed" if valid else "failed", footprint))
    if not drivers:
        raise UnavailableError(
            "\n".join([f"Nothing in {folder} can run as asked.", *(v.validation for v in variants[1:])])
        )

    timings, fastest = [], {}
    for batch in batches:
        progress(f"Timing batch {batch}")
        with exact_arithmetic():
            rows = time_batch(suite, {name: drivers[name] for name in drivers if name in passed}, batch, rounds)
        timings += rows
        if candidates := [row for row in rows if row.variant in passed]:
            fastest[batch] = min(candidates, key=lambda row: row.median_ms).variant
    return Benchmark(str(folder), _machine(suite.device), suite.unit, variants, timings, fastest)


def _machine(device: str) -> str:
    import torch

    gpu = f", {torch.cuda.get_device_name()}" if device == "cuda" else ""
    return f"{platform.machine()}, {usable_cores()} cores{gpu}"


def as_json(results: Sequence[Benchmark]) -> str:
    content = [asdict(result) for result in results]
    for variant in (variant for entry in content for variant in entry["variants"]):
        variant.update((variant.pop("footprint") or Footprint(None, None))._asdict())
    return json.dumps({"bundles": content}, indent=1) + "\n"
