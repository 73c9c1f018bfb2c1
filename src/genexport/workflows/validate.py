"""Joins a bundle, its eager model and the checks."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from genexport.errors import InputError, UnavailableError, first_line, warn
from genexport.reference.checkpoints.live_module import StayingOnTheCpu
from genexport.reference.checkpoints.loader import Loader
from genexport.reference.checkpoints.weight_sets import Weights
from genexport.registry import format_named, identify, model_named, resolve
from genexport.runtime.bundle.folder import Bundle
from genexport.runtime.bundle.manifest import Artifact, GraphFile
from genexport.runtime.files.inputs import RunOptions
from genexport.runtime.load import device_order, open_artifact, open_bundle
from genexport.runtime.sessions.session import has_gpu
from genexport.text import Tell, silent
from genexport.validation.checks import harness
from genexport.validation.checks.config_fit import check_config
from genexport.validation.checks.config_search import Search
from genexport.validation.checks.outcome import Outcome
from genexport.validation.checks.scoring import Samples
from genexport.validation.checks.suite import Suite
from genexport.validation.reports.report import BUNDLE, Check, Report, Status
from genexport.workflows import records
from genexport.workflows.publish import update_record

PathLike = str | os.PathLike[str]


def eager_device(device: object) -> str:
    wanted = device_order(device)
    if wanted[0] == "cuda" and has_gpu() and torch.cuda.is_available():
        return "cuda"
    if wanted == ("cuda",):
        raise UnavailableError("CUDA was asked for, but PyTorch finds no GPU that it can use. Try --device cpu.")
    return "cpu"


class Validation:
    """The checks of one eager model. What the eager model computes is kept for the next artifact."""

    def __init__(
        self,
        model: str,
        config: Mapping[str, Any],
        eager: nn.Module,
        device: object = "auto",
        seed: int = 0,
        samples: Samples = (),
        progress: Tell = silent,
    ) -> None:
        self.model, self.config, self.eager, self.device = model, config, eager, device
        self.seed, self.samples, self.progress = seed, samples, progress

    @cached_property
    def suite(self) -> Suite:
        kind = resolve(model_named(self.model).suite)
        suite: Suite = kind(self.eager, eager_device(self.device), self.seed, self.samples)
        return suite

    def run(self, bundle: Bundle, artifacts: Sequence[Artifact], only: str | None = None) -> Report:
        with harness.exact_arithmetic():
            checks = [check for artifact in artifacts for check in self._artifact(bundle, artifact, only)]
        return Report(str(bundle.folder), self.model, self.suite.device, checks, ["--seed", str(self.seed)])

    def _artifact(self, bundle: Bundle, artifact: Artifact, only: str | None) -> Iterator[Check]:
        label = artifact.label
        if (audit := format_named(artifact.format).audit) and only in (None, "purity"):
            contents = {name: bundle.read(graph.file) for name, graph in artifact.graphs.items()}
            yield harness.attempt(label, "purity", "", "", partial(harness.purity, resolve(audit), contents))
        try:
            driver = open_artifact(bundle, artifact, self.device)
        except UnavailableError as error:
            yield Check(label, "execution", Status.NOT_RUN, Outcome(False, f"built, not run: {error}"))
            if all(graph.source for graph in artifact.graphs.values()):
                sources = {name: GraphFile(str(g.source), g.signature) for name, g in artifact.graphs.items()}
                source = replace(artifact, format="onnx", graphs=sources)
                checks = self._on_cpu._artifact(bundle, source, only)
                yield from (replace(check, artifact=f"{label} source") for check in checks)
        except InputError as error:
            yield Check(label, "execution", Status.FAILED, Outcome(False, first_line(error)))
        else:
            yield from harness.check_driver(self.suite, driver, only, self.progress)

    def compare_twin(self, twin: nn.Module) -> Outcome:
        """Both run on the CPU, where the twin is, so that no difference comes from the device."""
        on_cpu = self if self.suite.device == "cpu" else Validation(self.model, self.config, self.eager, "cpu")
        with harness.exact_arithmetic(), StayingOnTheCpu(), torch.random.fork_rng(devices=[]):
            return harness.outcome_of(partial(on_cpu.suite.compare_twin, twin))

    @cached_property
    def _on_cpu(self) -> "Validation":
        twin = Validation(self.model, self.config, self.eager, "cpu", progress=self.progress)
        twin.suite = self.suite
        return twin


def open_eager(bundle: Bundle, recipe: str | None = None) -> tuple[Loader, Weights, nn.Module]:
    manifest = bundle.manifest
    loader: Loader = resolve(model_named(manifest.model).loader)(recipe and identify(recipe)[1])
    try:
        weights = safetensors.torch.load(bundle.read(manifest.weights))
        return loader, weights, loader.build(manifest.config, weights)
    except InputError:
        raise
    except (TypeError, KeyError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"{bundle.folder}: its config and weights do not make a model: {first_line(error)}") from error


def record_checks(
    bundle: Bundle, artifact: Artifact, checks: Sequence[Check], eager_device: str, complete: bool
) -> None:
    """In `artifact`; and in the manifest if the verdict has changed, so that a sound bundle keeps its checksum."""
    update = partial(records.updated, checks=checks, eager_device=eager_device, complete=complete)
    verdict = artifact.validation.get("status"), artifact.failures
    artifact.validation = update(artifact)
    if verdict != (artifact.validation["status"], artifact.failures):
        try:
            update_record(bundle, artifact.label, update)
        except OSError as error:
            warn(
                f"The manifest in {bundle.folder} cannot be written ({error.strerror or first_line(error)}), "
                f"so it does not record that {artifact.label} has {artifact.validation['status']}."
            )


def validate(
    bundle: PathLike,
    device: object = "auto",
    *,
    format: str | None = None,
    precision: str | None = None,
    inputs: Sequence[PathLike] = (),
    targets: Sequence[PathLike] = (),
    speaker: int | None = None,
    layout: str | None = None,
    any_range: bool = False,
    seed: int = 0,
    only: str | None = None,
    strict: bool = False,
    failures: PathLike | None = None,
    recipe: str | None = None,
    progress: Tell = silent,
) -> Report:
    """Check every artifact of a bundle against its eager model. A failed check is reported, not raised."""
    opened = open_bundle(bundle)
    manifest, artifacts, where = opened.manifest, opened.select(format, precision), eager_device(device)
    inputs, targets = ([paths] if isinstance(paths, str | os.PathLike) else paths for paths in (inputs, targets))
    if targets and len(targets) != len(inputs):
        raise InputError(f"Each input needs one target, but there are {len(inputs)} inputs and {len(targets)} targets.")
    faults = opened.faults()
    detail = "; ".join(f"{name} {fault}" for name, fault in faults.items()) or f"{len(manifest.files)} files match"
    hashes = Check.of(BUNDLE, "hashes", Outcome(not faults, detail))
    checks: list[Check] = []
    intact = [artifact for artifact in artifacts if not faults.keys() & {manifest.weights, *artifact.files}]
    unchecked = Outcome(False, "a file that it needs is missing or changed")
    checks += [Check(a.label, "execution", Status.NOT_RUN, unchecked) for a in artifacts if a not in intact]
    if intact:
        loader, weights, eager = open_eager(opened, recipe)
        read_samples = resolve(f"{model_named(manifest.model).files}:read_samples")
        paths = [list(map(Path, side)) for side in (inputs, targets)]
        reading = RunOptions(speaker=speaker, layout=layout, any_range=any_range or None)
        samples = read_samples(manifest.config, *paths, reading) if inputs else ()
        validation = Validation(manifest.model, manifest.config, eager, device, seed, samples, progress)
        if targets and only in (None, "config"):
            progress("Trying other configs")
            with harness.exact_arithmetic():
                search = Search(validation.suite.scorer(), samples, partial(loader.build, weights=weights))
                outcome = check_config(search, manifest.config)
            checks.append(Check.of(BUNDLE, "config", outcome))
        checks += validation.run(opened, intact, only).checks
    if only and intact and not any(check.name in (only, "execution") for check in (hashes, *checks)):
        raise InputError(f"There is no check {only!r} for this bundle.")

    for artifact in manifest.artifacts:  # a wrong config is wrong for those that were not selected too
        damaged = faults.keys() & {manifest.weights, *artifact.files}
        own_hashes = hashes if damaged else replace(hashes, status=Status.PASSED)
        record_checks(opened, artifact, [own_hashes, *checks], where, complete=only is None and artifact in intact)
    checks.insert(0, hashes)
    if only is None:
        checks += [check for artifact in artifacts for check in records.standing_failures(artifact, checks)]

    options = {"--seed": seed, "--device": device, "--speaker": speaker, "--layout": layout, "--recipe": recipe}
    arguments = [word for key, value in options.items() if value is not None for word in (key, str(value))]
    arguments += [f"--{key}={path}" for key, side in (("inputs", inputs), ("targets", targets)) for path in side]
    arguments += ["--any-range"] if any_range else []
    report = Report(
        str(opened.folder), manifest.model, where if intact else "", checks, arguments, strict, str(device) == "cuda"
    )
    if report.failures:
        saves = any(check.outcome.inputs for check in report.failures)
        folder = Path(failures or tempfile.mkdtemp(prefix="genexport-failed-")) if saves else None
        return report.with_evidence(opened.folder, folder)
    return report
