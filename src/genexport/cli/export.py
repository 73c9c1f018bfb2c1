"""The commands that read checkpoints."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option

from genexport.cli.output import activity, say, show_report
from genexport.errors import InputError
from genexport.registry import DEFAULT_MAX_BATCH

if TYPE_CHECKING:
    from genexport.reference.checkpoints.loader import Source

Config = Annotated[Path | None, Option(help="A JSON, JSON5 or YAML config. [default: in or beside the checkpoint]")]
Preset = Annotated[str | None, Option(help="The config of a published model.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override one key of the config.")]
Head = Annotated[str | None, Option(help="Which head of a FractalGen checkpoint: part of its name, such as guiding.")]
Key = Annotated[str | None, Option(help="Which weights of the file, such as ema or model.generator.")]


def _source(
    checkpoint: str,
    config: Path | None,
    preset: str | None,
    settings: list[str] | None,
    head: str | None,
    key: str | None,
) -> "Source":
    from genexport.reference.checkpoints.loader import Source

    if malformed := [setting for setting in settings or () if "=" not in setting]:
        raise InputError(f"--set takes KEY=VALUE, not {malformed[0]!r}.")
    pairs = (setting.partition("=") for setting in settings or ())
    return Source(checkpoint, config, preset, {name.strip(): value.strip() for name, _, value in pairs}, head, key=key)


def export(
    context: Context,
    model: Annotated[str, Argument(help="wavenet, pixelloss, timm, or package.module:recipe.")],
    checkpoint: Annotated[str, Argument(help="A file, a folder that holds one, or a timm model's name.")],
    out: Annotated[Path | None, Option("-o", "--out", help="The bundle. [default: artifacts/MODEL-STEM]")] = None,
    config: Config = None,
    preset: Preset = None,
    settings: Settings = None,
    head: Head = None,
    key: Key = None,
    precision: Annotated[str, Option(help="fp32, fp16 or int8.")] = "fp32",
    force: Annotated[
        bool, Option("--force", help="Replace a bundle of another model, or one that has failed.")
    ] = False,
    library: Annotated[
        str | None, Option(help="For tensorrt: tensorrt or rtx. [default: the first that works]")
    ] = None,
    max_batch: Annotated[
        int, Option(help="For tensorrt: the most that one run takes. More is split.")
    ] = DEFAULT_MAX_BATCH,
    device: Annotated[str | None, Option(help="For aoti: cpu or cuda, to compile for. [default: cpu]")] = None,
) -> None:
    from genexport.workflows.export import Target, export_one

    target = Target(str(context.info_name), precision, library, max_batch, device)
    for option, value, format in (("--library", library, "tensorrt"), ("--device", device, "aoti")):
        if value and target.format != format:
            raise InputError(f"{option} applies to {format} only.")
    source = _source(checkpoint, config, preset, settings, head, key)
    with activity() as progress:
        report = export_one(model, source, target, out, force, say, progress)
    show_report(report)


def inspect(
    path: Annotated[Path, Argument(metavar="CHECKPOINT|BUNDLE")],
    config: Config = None,
    preset: Preset = None,
    settings: Settings = None,
    head: Head = None,
    key: Key = None,
) -> None:
    """Show what a checkpoint or a bundle holds."""
    from genexport.workflows import inspect as inspection

    if inspection.is_bundle(path):
        lines, whole = inspection.of_bundle(path)
        say("\n".join(lines))
        raise Exit(0 if whole else InputError.exit_status)
    say("\n".join(inspection.of_checkpoint(_source(str(path), config, preset, settings, head, key))))
