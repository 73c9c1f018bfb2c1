"""Describes checkpoints and bundles."""

import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from genexport.errors import InputError
from genexport.registry import MODELS, resolve
from genexport.runtime.bundle.manifest import MANIFEST
from genexport.runtime.bundle.signature import Port
from genexport.runtime.load import open_bundle
from genexport.text import listed

if TYPE_CHECKING:
    from genexport.reference.checkpoints.loader import Source


def is_bundle(path: Path) -> bool:
    return (path / MANIFEST).exists()


def _listing(values: Mapping[str, Any]) -> list[str]:
    return [f"  {key}: {textwrap.shorten(str(value), 160, placeholder=' …')}" for key, value in values.items()]


def _ports(ports: tuple[Port, ...]) -> str:
    return ", ".join(map(str, ports))


def of_bundle(folder: Path) -> tuple[list[str], bool]:
    """Its description, and whether its files are whole."""
    bundle = open_bundle(folder)
    manifest, faults = bundle.manifest, bundle.faults()
    lines = [f"{folder}: a {manifest.model} bundle", "Config:", *_listing(manifest.config)]
    for artifact in manifest.artifacts:
        record = artifact.validation
        device = f" on {record['device']}" if record.get("device") else ""
        lines.append(f"{artifact.label}: {record.get('status', 'not validated')}{device}")
        lines += [f"  failed {name}: {failure['detail']}" for name, failure in artifact.failures.items()]
        lines.append("  written by " + ", ".join(f"{name} {version}" for name, version in artifact.versions.items()))
        lines += _listing({key: value for key, value in artifact.details.items() if isinstance(value, str)})
        for graph in artifact.graphs.values():
            size = "" if graph.file in faults else f" ({bundle.path(graph.file).stat().st_size / 1e6:.1f} MB)"
            lines.append(f"  {graph.file}{size}: {_ports(graph.signature.inputs)} -> {_ports(graph.signature.outputs)}")
    return lines + [f"{name} {fault}" for name, fault in faults.items()], not faults


def of_checkpoint(source: "Source") -> list[str]:
    from genexport.reference.checkpoints.configured_loader import UndecidedError
    from genexport.reference.checkpoints.loader import LANDMARKS, open_checkpoint

    checkpoint = open_checkpoint(source)
    count = sum(tensor.numel() for tensor in checkpoint.tensors.values())
    lines = [
        f"{checkpoint.name}: {len(checkpoint.tensors):,} tensors, {count:,} numbers",
        *map(str, checkpoint.choices),
    ]
    for landmark, model in LANDMARKS.items():
        if model in MODELS and any(landmark in key for key in checkpoint.tensors):
            try:
                loaded = resolve(MODELS[model].loader)().load(source)
            except UndecidedError as error:
                return [*lines, f"Model: {model}", "From the weights:", *_listing(error.sizes), str(error)]
            return [*lines, f"Model: {model}", f"Config, from {loaded.origin}:", *_listing(loaded.config)]
        if any(landmark in key for key in checkpoint.tensors):
            raise InputError(f"{checkpoint.name} holds {model}.")
    return [*lines, f"No built-in model matches it; a recipe can export it. Its tensors: {listed(checkpoint.tensors)}"]
