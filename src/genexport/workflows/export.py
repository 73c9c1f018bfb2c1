"""Checkpoint in, validated bundle out."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from genexport.atomic import real_path, scratch_folder
from genexport.errors import InputError, UnavailableError, ValidationError, warn
from genexport.exporter.formats.writer import Writer, WriterOptions
from genexport.exporter.graph import Graph
from genexport.exporter.precision import Reduction, reduced
from genexport.exporter.reductions import reductions
from genexport.reference.checkpoints.loader import Loaded, Source
from genexport.registry import DEFAULT_MAX_BATCH, MAX_BATCH, format_named, identify, model_named, one_of, resolve
from genexport.runtime.bundle.folder import Bundle, sha256
from genexport.runtime.bundle.manifest import MANIFEST, PRECISIONS, Artifact, Manifest
from genexport.runtime.load import open_artifact, open_bundle
from genexport.text import Tell, listed, silent
from genexport.validation.reports.report import Report
from genexport.validation.timing import slowdown
from genexport.workflows import records
from genexport.workflows.publish import check_destination, difference, publish
from genexport.workflows.validate import Validation

WEIGHTS = "weights.safetensors"


@dataclass(frozen=True)
class Target:
    """One artifact to make."""

    format: str = "onnx"
    precision: str = "fp32"
    library: str | None = None
    max_batch: int = DEFAULT_MAX_BATCH
    device: str | None = None  # for aoti

    def writer(self, progress: Tell = silent) -> Writer:
        kind = resolve(format_named(self.format).writer)
        if one_of(self.precision, PRECISIONS, "precision") not in kind.precisions:
            raise InputError(f"{self.format} takes {' or '.join(kind.precisions)}, not {self.precision}.")
        if not 1 <= self.max_batch <= MAX_BATCH:
            raise InputError(f"max_batch runs from 1 to {MAX_BATCH:,}, not {self.max_batch:,}.")
        writer: Writer = kind(WriterOptions(self.precision, self.max_batch, self.library, self.device, progress))
        return writer


class Export:
    """One loaded model, to be written in any number of formats and precisions."""

    def __init__(self, model: str, source: Source, tell: Tell = silent, progress: Tell = silent) -> None:
        model, recipe = identify(model)
        self.model, self.kind, self.tell, self.progress = model, model_named(model), tell, progress
        progress("Reading the checkpoint")
        self.loaded: Loaded = resolve(self.kind.loader)(recipe).load(source)
        self.checkpoint = None if isinstance(source.checkpoint, nn.Module) else real_path(Path(source.checkpoint))
        tell(f"Config: {self.loaded.origin}")
        for choice in self.loaded.choices:
            tell(str(choice))
        self.validation = Validation(model, self.loaded.config, self.loaded.module, progress=progress)
        self.twin, self.loaded = self.loaded.twin, replace(self.loaded, twin=None)

    def add(
        self, target: Target, folder: Path, force: bool, forget_failures: bool, details: Mapping[str, Any] | None = None
    ) -> Report:
        """Write, validate and publish one artifact. `force` lets it replace a bundle of another model."""
        writer = target.writer(self.progress)
        if announcement := writer.announcement():
            self.tell(announcement)
        with scratch_folder() as scratch, torch.no_grad():
            staging = scratch / "bundle"
            staging.mkdir()
            (staging / WEIGHTS).write_bytes(safetensors.torch.save(self.loaded.weights))
            bare = Manifest(self.model, self.loaded.config, WEIGHTS, {WEIGHTS: sha256(staging / WEIGHTS)}, [])
            old = check_destination(folder, bare, force)
            if (
                old
                and self.checkpoint == real_path(folder / old.weights)
                and old.files[old.weights] != bare.files[WEIGHTS]
            ):
                raise InputError(f"{folder / old.weights} is the input, and would be overwritten.\nChoose another -o.")
            graphs = resolve(self.kind.graphs)(self.loaded.module, writer.plan())
            self._require_reproduced()
            staged, report = self._write_until_valid(target, writer, graphs, bare, staging)
            if old and not forget_failures and not difference(old, bare):
                for check in records.inherited_failures(old, staged.manifest):
                    raise ValidationError(
                        f"The new artifact is no different in this, so nothing was published. {check.explained()}\n"
                        f"If that check was mistaken, --force forgets it."
                    )
            if target.precision != "fp32":
                self._say_if_slower(target, staged, bare, scratch / "fp32")
            staged.manifest.artifacts[0].details |= details or {}
            publish(staged, folder, force)
        return replace(report, bundle=str(folder))

    def _require_reproduced(self) -> None:
        if self.twin:
            self.progress("Comparing with the given model")
            outcome = self.validation.compare_twin(self.twin.module)
            if not outcome.passed:
                raise ValidationError(f"{self.twin.if_different}\nThe comparison found: {outcome.detail}.")
            self.twin = None  # once is enough, and it is as large as the model

    def _write_until_valid(
        self, target: Target, writer: Writer, graphs: list[Graph], bare: Manifest, staging: Path
    ) -> tuple[Bundle, Report]:
        for reduction in reductions(graphs, target.precision):
            staged = self._write(target, writer, graphs, reduction, bare, staging)
            (artifact,) = staged.manifest.artifacts
            report = self.validation.run(staged, [artifact])
            artifact.validation = records.updated(artifact, report.checks, report.eager_device, complete=True)
            narrow = [check for check in report.checks if check.outcome.narrow]
            if not report.failures and not narrow:
                break
        culprits = []
        if reduction.kept:
            layers = listed(reduction.kept)
            culprits.append(f"This model does not bear {target.precision}. Its most sensitive layers: {layers}.")
        if report.failures:
            raise _failed(staged, report, [*(suspect for graph in graphs for suspect in graph.suspects), *culprits])
        if narrow and self.validation.suite.needs_headroom:
            reason = "real inputs are likely to fail the gate that the built-in ones only just pass"
            raise ValidationError(
                "\n".join([f"Nothing was published, since {reason}. {narrow[0].explained()}", *culprits])
            )
        if reduction.centred:
            self.tell(f"Plain {target.precision} was too coarse, so each product is centred on a pause.")
        if reduction.kept:
            self.tell(f"Kept {len(reduction.kept)} sensitive products in fp32: {listed(reduction.kept)}")
        return staged, report

    def _write(
        self, target: Target, writer: Writer, graphs: list[Graph], reduction: Reduction, bare: Manifest, folder: Path
    ) -> Bundle:
        files = {}
        for graph in graphs:
            self.progress(f"Writing {graph.name}")
            stem = f"{graph.name}.{target.precision}"
            files[graph.name] = writer.write(reduced(graph, reduction), folder, stem)
        details = writer.details()
        if reduction.centred:
            details["centred"] = True
        if reduction.kept:
            details["kept_in_fp32"] = list(reduction.kept)
        artifact = Artifact(target.format, target.precision, files, writer.versions(), details)
        hashes = bare.files | {name: sha256(folder / name) for name in artifact.files}
        (folder / MANIFEST).write_text(replace(bare, files=hashes, artifacts=[artifact]).to_json())
        return open_bundle(folder)

    def _say_if_slower(self, target: Target, staged: Bundle, bare: Manifest, folder: Path) -> None:
        try:
            low = open_artifact(staged, staged.manifest.artifacts[0], "auto")
        except UnavailableError:
            return
        exact = replace(target, precision="fp32")
        writer = exact.writer(self.progress)
        folder.mkdir()
        graphs = resolve(self.kind.graphs)(self.loaded.module, writer.plan())
        baseline = self._write(exact, writer, graphs, Reduction("fp32"), bare, folder)
        self.progress("Timing it beside fp32")
        full = open_artifact(baseline, baseline.manifest.artifacts[0], low.device)
        for batch, ratio in slowdown(self.validation.suite, low, full).items():
            verdict = f"{ratio:.1f}× slower than" if ratio > 1 else f"{1 / ratio:.1f}× as fast as"
            self.tell(f"On this machine ({low.device}, batch {batch}), {target.precision} is {verdict} fp32.")


def _failed(staged: Bundle, report: Report, causes: list[str]) -> ValidationError:
    """Moves the unpublished bundle to where the user can look into it."""
    (staged.folder / MANIFEST).write_text(staged.manifest.to_json())
    evidence = Path(shutil.move(staged.folder, tempfile.mkdtemp(prefix="genexport-failed-")))
    failure = report.with_evidence(evidence, evidence.parent).failures[0]
    megabytes = sum(path.stat().st_size for path in evidence.parent.rglob("*")) / 1e6
    lines = [
        f"Validation failed, so nothing was published. {failure.explained()}",
        *causes,
        f"The failed bundle is kept in {evidence.parent} ({megabytes:,.1f} MB). Delete it when you are done.",
    ]
    return ValidationError("\n".join(lines))


def default_folder(model: str, checkpoint: object) -> Path:
    path = Path(checkpoint) if isinstance(checkpoint, str | os.PathLike) else Path("module")
    # A timm name such as resnet18.a1_in1k is no file, and keeps its tag.
    stem = path.stem if path.is_file() else real_path(path).name
    return Path("artifacts", f"{model.rpartition(':')[2]}-{stem}")


def export_one(
    model: str,
    source: Source,
    target: Target,
    out: str | os.PathLike[str] | None,
    force: bool,
    tell: Tell = silent,
    progress: Tell = silent,
) -> Report:
    target.writer()  # refuses a bad target before the checkpoint is read
    folder = Path(out or default_folder(model, source.checkpoint))
    job = Export(model, source, tell, progress)
    for choice in job.loaded.choices:
        if choice.by_default and tell is silent:  # a Python caller has not been told
            warn(str(choice).replace(choice.option, f"the argument `{choice.option.lstrip('-')}`"))
    return job.add(target, folder, force, forget_failures=force)


def export(
    model: str,
    checkpoint: str | os.PathLike[str] | nn.Module,
    format: str = "onnx",
    out: str | os.PathLike[str] | None = None,
    *,
    precision: str = "fp32",
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    preset: str | None = None,
    set: Mapping[str, Any] | None = None,
    head: str | None = None,
    key: str | None = None,
    force: bool = False,
    library: str | None = None,
    max_batch: int = DEFAULT_MAX_BATCH,
    device: str | None = None,
) -> Path:
    """Export a checkpoint or a live module, validate it, and add it to the bundle `out`, which is returned."""
    source = Source(checkpoint, config, preset, set or {}, head, key=key)
    target = Target(format, precision, library, max_batch, device)
    return Path(export_one(model, source, target, out, force).bundle)
