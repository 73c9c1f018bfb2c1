"""The commands that generate."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from genexport.cli.output import activity, progress_bar, say, show_report

if TYPE_CHECKING:
    from genexport.runtime.files.inputs import RunOptions

Format = Annotated[str | None, Option(help="onnx, tensorrt, torchscript or aoti.")]
Precision = Annotated[str | None, Option(help="fp32, fp16 or int8.")]
Speaker = Annotated[int | None, Option(help="WaveNet: the speaker's number.")]
Layout = Annotated[str | None, Option(help="WaveNet: frames-first or bands-first. Needed for a square mel.")]
AnyRange = Annotated[bool, Option("--any-range", help="WaveNet: take a mel outside its usual range.")]
Force = Annotated[bool, Option("--force", help="In the output folder, replace files that genexport did not write.")]


def _run_files(model: Any, inputs: list[Path], output: Path | None, options: "RunOptions") -> None:
    from genexport.registry import model_named, resolve

    with progress_bar() as progress:
        for line in resolve(f"{model_named(model.model).files}:run")(model, inputs, output, options, progress):
            say(line)


def run(
    bundle: Path,
    inputs: Annotated[list[Path], Argument(help="Array files (.npy, .npz, .pt), images, or folders of them.")],
    output: Annotated[Path | None, Option("-o", "--out", help="A file, or a folder for several inputs.")] = None,
    seed: Annotated[int | None, Option(min=0, help="[default: fresh noise]")] = None,
    format: Format = None,
    precision: Precision = None,
    device: Annotated[str | None, Option(help="cpu, cuda, or auto to prefer CUDA. [default: cpu if it can]")] = None,
    speaker: Speaker = None,
    sample_rate: Annotated[int | None, Option(min=1, max=2**24, help="WaveNet: the rate to mark the WAV with.")] = None,
    layout: Layout = None,
    any_range: AnyRange = False,
    parallel: Annotated[bool, Option("--parallel", help="WaveNet: generate segments side by side.")] = False,
    temperature: Annotated[float | None, Option(help="PixelLoss: multiplies the logits. [default: 1]")] = None,
    cfg: Annotated[float | None, Option(help="PixelLoss: the guidance weight. [default: 1]")] = None,
    filter_threshold: Annotated[float | None, Option(help="PixelLoss: guidance spares less likely levels.")] = None,
    top: Annotated[int | None, Option(min=1, help="timm: how many classes to print. [default: 5]")] = None,
    steps: Annotated[int | None, Option(min=1, help="Recipes with noise or state: how many steps to take.")] = None,
    force: Force = False,
) -> None:
    """Turn mels into WAV files, conditions into pixels, or images into classes."""
    from genexport.runtime.files.inputs import RunOptions
    from genexport.runtime.load import load

    options = RunOptions(
        seed,
        speaker,
        sample_rate,
        layout,
        any_range or None,
        parallel or None,
        temperature,
        cfg,
        filter_threshold,
        top,
        steps,
        force,
    )
    _run_files(load(bundle, format, precision, device), inputs, output, options)


def demo(
    out: Annotated[Path, Option("-o", "--out", help="The folder to write to.")] = Path("artifacts/demo"),
    force: Force = False,
) -> None:
    """Export, validate and run the built-in voice."""
    from genexport.reference.checkpoints.loader import Source
    from genexport.runtime.files.inputs import RunOptions
    from genexport.runtime.files.kinds import WAV
    from genexport.runtime.files.outputs import Output, prepare_outputs
    from genexport.runtime.load import load
    from genexport.workflows.export import Export, Target

    prepare_outputs([Output(out / "demo.wav", WAV, derived=True)], force=force)
    voice = Path(__file__).parents[1] / "reference" / "wavenet" / "voice"
    with activity() as progress:
        job = Export("wavenet", Source(voice / "checkpoint.pth"), progress=progress)
        report = job.add(Target(), out / "voice", force=False, forget_failures=False)
    show_report(report)
    _run_files(load(out / "voice"), [voice / "hello-feats.npy"], out / "demo.wav", RunOptions(seed=0))
