"""Writes a model repository for NVIDIA Triton Inference Server."""

import re
from collections.abc import Sequence
from pathlib import Path

from genexport.atomic import scratch_folder
from genexport.errors import InputError
from genexport.registry import model_named, one_of, resolve
from genexport.runtime.load import by_preference, open_bundle, without_failed
from genexport.text import listed
from genexport.triton.model_config import Serving, config_text
from genexport.triton.model_folder import foreign_entries, write_model


def _require_replaceable(folder: Path, force: bool) -> None:
    if not folder.exists():
        return
    if foreign := foreign_entries(folder) if folder.is_dir() else [folder.name]:
        raise InputError(
            f"{folder} exists, and genexport did not write {listed(foreign)}, so it is never replaced.\n"
            f"Move what is yours, or choose another repository with -o."
        )
    if not force:
        raise InputError(f"{folder} exists. Replace it with --force.")


def write_repository(
    bundles: Sequence[Path], repository: Path, format: str | None, precision: str | None, serving: Serving, force: bool
) -> list[str]:
    """Returns the models' names. Models of other names stay as they are."""
    one_of(serving.device, ("cpu", "cuda"), "device")
    models = {}
    for folder in bundles:
        bundle = open_bundle(folder)
        bundle.require_whole()
        artifacts = by_preference(without_failed(bundle, bundle.select(format, precision)))
        usable = [a for a in artifacts if a.details.get("device", serving.device) == serving.device]
        if not usable:
            raise InputError(f"{folder} holds nothing that runs on {serving.device}.\nChoose another --device.")
        service, artifact = resolve(model_named(bundle.manifest.model).service), usable[0]
        interface = service.interface(bundle.manifest.config, artifact.signatures)
        if odd := [port.name for side in interface for port in side if not port.name.isidentifier()]:
            raise InputError(f"{folder} has a port named {odd[0]!r}, which Triton cannot take.")
        stem = re.sub(r"[^A-Za-z0-9_.-]", "_", folder.resolve().name).lstrip(".") or "model"
        for name, decoupled in [(stem, False), *([(f"{stem}_stream", True)] if service.streams else [])]:
            if name in models:
                raise InputError(f"Two bundles would both be served as {name}.\nRename one of their folders.")
            _require_replaceable(repository / name, force)
            models[name] = bundle, artifact, config_text(interface, artifact, serving, decoupled)

    repository.mkdir(parents=True, exist_ok=True)
    with scratch_folder(repository) as scratch:
        for name, parts in models.items():
            write_model(Path(scratch, "new", name), *parts)
        for name in models:
            if (repository / name).exists():
                (repository / name).rename(Path(scratch, f"old-{name}"))
            Path(scratch, "new", name).rename(repository / name)
    return list(models)
