"""Opens a bundle as a model to call."""

import os
from pathlib import Path
from typing import Any

from genexport.errors import InputError, UnavailableError, ValidationError, warn
from genexport.registry import FORMATS, format_named, model_named, one_of, resolve
from genexport.runtime.bundle.folder import Bundle, reading_manifest
from genexport.runtime.bundle.manifest import MANIFEST, PRECISIONS, Artifact
from genexport.runtime.driver import Driver

DEVICE_ORDER = {None: ("cpu", "cuda"), "auto": ("cuda", "cpu"), "cpu": ("cpu",), "cuda": ("cuda",)}


def device_order(device: object) -> tuple[str, ...]:
    if device is None:
        return DEVICE_ORDER[None]
    return DEVICE_ORDER[one_of(str(device).removesuffix(":0"), ("auto", "cpu", "cuda"), "device")]


def open_bundle(folder: str | os.PathLike[str]) -> Bundle:
    """With its config checked against its graphs, so that nothing is sized by a value that was edited."""
    bundle = Bundle(Path(folder))
    driver = resolve(model_named(bundle.manifest.model).driver)
    with reading_manifest(bundle.folder / MANIFEST):
        for artifact in by_preference(bundle.manifest.artifacts):
            driver.check_manifest(bundle.manifest.config, artifact.signatures)
    return bundle


def without_failed(bundle: Bundle, artifacts: list[Artifact]) -> list[Artifact]:
    """Those with no failed check on record. A warning names the others; if none is left, an error does."""
    reasons = [
        f"{artifact.label} failed its {name} check: {failure['detail']}"
        for artifact in artifacts
        for name, failure in artifact.failures.items()
    ]
    sound = [artifact for artifact in artifacts if not artifact.failures]
    if not sound:
        advice = "Mend the cause and export it again, or run a `genexport validate` that passes that check."
        raise ValidationError("\n".join([f"Nothing in {bundle.folder} can be trusted as asked.", *reasons, advice]))
    for reason in reasons:
        warn(f"In {bundle.folder}, {reason}. It is passed over.")
    return sound


def open_artifact(bundle: Bundle, artifact: Artifact, device: object, threads: int | None = None) -> Driver:
    """On the first of the devices asked for that can run it."""
    session, obstacles = resolve(format_named(artifact.format).session), []
    for candidate in device_order(device):
        try:
            if obstacle := session.obstacle(candidate, artifact.details):
                raise UnavailableError(obstacle)
            driver: Driver = resolve(model_named(bundle.manifest.model).driver)(
                bundle, artifact, session, candidate, threads
            )
            driver.warm_up()
            return driver
        except UnavailableError as error:
            obstacles.append(f"on {candidate}: {error}")
    raise UnavailableError(f"{artifact.label} cannot run " + "; nor ".join(obstacles))


def by_preference(artifacts: list[Artifact]) -> list[Artifact]:
    """The most exact first, then in the order of the formats. Those that this release does not know are left out."""
    preference = [f"{name} {exactness}" for exactness in PRECISIONS for name in FORMATS]
    return sorted((a for a in artifacts if a.label in preference), key=lambda a: preference.index(a.label))


def load(
    bundle: str | os.PathLike[str],
    format: str | None = None,
    precision: str | None = None,
    device: object = None,
    threads: int | None = None,
) -> Any:
    """The most exact artifact, in the first format that works on the device and has no failed check on record.

    Without a device it runs on the CPU if it can; "auto" prefers CUDA.
    """
    if threads is not None and threads < 1:
        raise InputError(f"threads must be 1 or more, not {threads}.")
    opened = open_bundle(bundle)
    artifacts = opened.select(format and one_of(format, FORMATS, "format"), precision)
    opened.require_whole()
    artifacts = without_failed(opened, artifacts)
    known = by_preference(artifacts)
    obstacles = [f"{a.label} needs a newer genexport" for a in artifacts if a not in known]
    for candidate in device_order(device):
        for artifact in known:
            try:
                return open_artifact(opened, artifact, candidate, threads)
            except UnavailableError as error:
                obstacles.append(str(error))
    raise UnavailableError("\n".join([f"Nothing in {opened.folder} can run as asked.", *obstacles]))
