"""Opens a bundle, chooses one of its artifacts, and gives it back as a model to call."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from genexport.errors import InputError, UnavailableError, ValidationError, warn
from genexport.options import require_choice
from genexport.registry import DEVICES, FORMATS, PRECISIONS, model_named, resolve
from genexport.runtime.bundle.folder import Bundle, reading_manifest
from genexport.runtime.bundle.manifest import MANIFEST, Artifact
from genexport.runtime.driver import Driver, session_types

DEVICE_ORDERS = {"auto": ("cuda", "cpu"), "cpu": ("cpu",), "cuda": ("cuda",)}


def device_name(device: object) -> str:
    """Of a name or a torch.device."""
    return require_choice(str(device).removesuffix(":0"), DEVICE_ORDERS, "device")


def device_order(device: object) -> tuple[str, ...]:
    """The devices to try, for what a caller asked for."""
    return DEVICES if device is None else DEVICE_ORDERS[device_name(device)]


def open_bundle(folder: str | os.PathLike[str]) -> Bundle:
    """With its config checked against its graphs, so that nothing is sized by a value that was edited."""
    bundle = Bundle(Path(folder))
    driver = resolve(model_named(bundle.manifest.model).driver)
    with reading_manifest(bundle.folder / MANIFEST):
        for artifact in by_preference(bundle.manifest.artifacts):
            driver.check_manifest(bundle.manifest.config, artifact.signatures)
    return bundle


def by_preference(artifacts: list[Artifact]) -> list[Artifact]:
    """The most exact first, then in the order of the formats. Those that this release does not know are left out.

    Among variants, those that have been run come first. They then keep the manifest's order, which is the newest first.
    """

    def is_known(artifact: Artifact) -> bool:
        formats = {artifact.format, *(graph.format for graph in artifact.graphs.values())}
        return artifact.precision in PRECISIONS and formats <= FORMATS.keys()

    def rank(artifact: Artifact) -> tuple[int, int, bool]:
        never_run = not artifact.validation.validated_on
        return PRECISIONS.index(artifact.precision), list(FORMATS).index(artifact.format), never_run

    return sorted(filter(is_known, artifacts), key=rank)


def without_failed(bundle: Bundle, artifacts: list[Artifact], devices: Sequence[str]) -> list[Artifact]:
    """Those that can be trusted on one of the devices. A warning names each failure; if none is left, an error does."""
    trusted = []
    reasons = []
    for artifact in artifacts:
        failures_by_device = [artifact.validation.failures_against(device) for device in devices]
        if not all(failures_by_device):
            trusted.append(artifact)
        for failure in failures_by_device[0]:  # those on a device that is only a fallback may never matter
            label = bundle.manifest.label(artifact)
            reasons.append(f"{label} failed its {failure.check} check{failure.place}: {failure.detail}")
    if not trusted:
        advice = "Mend the cause and export it again, or run a `genexport validate` that passes that check."
        raise ValidationError("\n".join([f"Nothing in {bundle.folder} can be trusted as asked.", *reasons, advice]))
    for reason in reasons:
        warn(f"In {bundle.folder}, {reason}. It is not used on {devices[0]}.")
    return trusted


def open_artifact(bundle: Bundle, artifact: Artifact, device: object, threads: int | None = None) -> Driver:
    """On the first of the devices asked for that can run it."""
    driver_type = resolve(model_named(bundle.manifest.model).driver)
    obstacles = []
    for candidate in device_order(device):
        try:
            if obstacle := session_types(artifact)[driver_type.main_graph].obstacle(candidate, artifact.details):
                raise UnavailableError(obstacle)
            driver: Driver = driver_type(bundle, artifact, candidate, threads)
            driver.warm_up()
            return driver
        except UnavailableError as error:
            obstacles.append(f"on {candidate}: {error}")
    raise UnavailableError(f"{bundle.manifest.label(artifact)} cannot run " + "; nor ".join(obstacles))


def load(
    bundle: str | os.PathLike[str],
    format: str | None = None,
    precision: str | None = None,
    device: object = None,
    threads: int | None = None,
) -> Any:
    """The most exact artifact, in the first format that works on the device and has no failed check on record.

    Without a device it runs on the CPU if it can; "auto" prefers CUDA. Only that artifact's files are read.
    """
    if threads is not None and threads < 1:
        raise InputError(f"threads must be 1 or more, not {threads}.")
    if format is not None:
        require_choice(format, FORMATS, "format")
    opened = open_bundle(bundle)
    devices = device_order(device)
    trusted = without_failed(opened, opened.select(format, precision), devices)
    known = by_preference(trusted)
    obstacles = [f"{opened.manifest.label(a)} needs a newer genexport" for a in trusted if a not in known]
    for candidate in devices:
        passed_over: list[tuple[Artifact, str]] = []
        for artifact in known:
            if artifact.validation.failures_against(candidate):
                obstacles.append(f"{opened.manifest.label(artifact)} cannot be trusted on {candidate}")
                continue
            try:
                driver = open_artifact(opened, artifact, candidate, threads)
            except UnavailableError as error:
                obstacles.append(str(error))
                passed_over.append((artifact, str(error)))
                continue
            if candidate == "cpu":  # on CUDA it is usual that only some formats are installed
                _warn_of_second_choice(opened, artifact, passed_over)
            return driver
    raise UnavailableError("\n".join([f"Nothing in {opened.folder} can run as asked.", *obstacles]))


def _warn_of_second_choice(bundle: Bundle, chosen: Artifact, passed_over: list[tuple[Artifact, str]]) -> None:
    """It may be many times slower than the artifact that the user expects to run."""
    for artifact, reason in passed_over:
        if "cpu" in FORMATS[artifact.format].devices and artifact.key.kind != chosen.key.kind:
            warn(f"In {bundle.folder}, {reason}. {bundle.manifest.label(chosen)} is used instead.")
