"""The commands that check and time bundles."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from genexport.atomic import write_text
from genexport.cli.output import activity, say, show, show_report
from genexport.cli.run import AnyRange, Format, Layout, Precision, Speaker
from genexport.errors import InputError
from genexport.text import printable

if TYPE_CHECKING:
    from genexport.validation.reports.report import Report

Device = Annotated[
    str, Option(help="auto, cpu or cuda: where eager and the artifacts run. auto: CUDA for each that can.")
]
Recipe = Annotated[str | None, Option(help="package.module:recipe, for a recipe's bundle. [default: genexport.toml's]")]
Json = Annotated[Path | None, Option("--json", help="Write the result as JSON.")]


def append_step_summary(reports: Sequence["Report"]) -> None:
    from genexport.validation.reports.render import markdown

    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with Path(summary).open("a", encoding="utf-8") as file:
            file.write(markdown(reports))


def worst_status(statuses: Sequence[int]) -> int:
    return min(filter(None, statuses), default=0)


def _bundles(paths: list[Path] | None) -> list[Path]:
    """The bundles at or under these paths. A path with none stays, to be reported when it is opened."""
    from genexport.runtime.bundle.folder import find_bundles

    folders = [folder for path in paths or () for folder in find_bundles(path) or [path]]
    if not (folders := folders or find_bundles(Path("artifacts"))):
        raise InputError(
            "There is no bundle under artifacts/.\nName one, or make one with: genexport onnx MODEL CHECKPOINT"
        )
    return folders


def validate(
    bundles: Annotated[list[Path] | None, Argument(help="[default: every bundle under artifacts/]")] = None,
    device: Device = "auto",
    format: Format = None,
    precision: Precision = None,
    inputs: Annotated[list[Path] | None, Option(help="A mel or conditions of your own. Repeat for more.")] = None,
    targets: Annotated[list[Path] | None, Option(help="Each input's recording or pixels, to test the config.")] = None,
    speaker: Speaker = None,
    layout: Layout = None,
    any_range: AnyRange = False,
    seed: Annotated[int, Option(min=0, help="For the checks' inputs.")] = 0,
    only: Annotated[str | None, Option(help="Run one check, by name.")] = None,
    strict: Annotated[bool, Option("--strict", help="Fail on any check that was not run.")] = False,
    failures: Annotated[Path | None, Option(help="The folder for failing inputs. [default: a temporary one]")] = None,
    recipe: Recipe = None,
    json: Json = None,
    junit: Annotated[Path | None, Option(help="Write JUnit XML.")] = None,
    html: Annotated[Path | None, Option(help="Write a page with charts, spectrograms and audio.")] = None,
    markdown: Annotated[Path | None, Option(help="Write Markdown. $GITHUB_STEP_SUMMARY gets it anyway.")] = None,
) -> None:
    """Check every artifact against the eager model."""
    folders = _bundles(bundles)

    from genexport.runtime.files import kinds as file_kinds
    from genexport.runtime.files.outputs import Output, prepare_outputs

    kinds = (file_kinds.JSON_REPORT, file_kinds.JUNIT_REPORT, file_kinds.HTML_REPORT, file_kinds.MARKDOWN_REPORT)
    paths = (json, junit, html, markdown)
    outputs = [Output(path, kind) for path, kind in zip(paths, kinds, strict=True) if path]
    prepare_outputs(outputs, [*(inputs or ()), *(targets or ())])

    from genexport.validation.reports import page, render
    from genexport.validation.reports.report import Report
    from genexport.workflows import validate as validating
    from genexport.workflows.project_file import recipe_for

    reports, statuses = [], []
    for folder in folders:
        try:
            with activity() as progress:
                report = validating.validate(
                    folder,
                    device,
                    format=format,
                    precision=precision,
                    inputs=inputs or (),
                    targets=targets or (),
                    speaker=speaker,
                    layout=layout,
                    any_range=any_range,
                    seed=seed,
                    only=only,
                    strict=strict,
                    failures=failures,
                    recipe=recipe or recipe_for(folder),
                    progress=progress,
                )
        except InputError as error:  # the other bundles are still checked
            print(f"error: {printable(str(error))}", file=sys.stderr)
            reports.append(Report.of_error(str(folder), "open", error))
            statuses.append(error.exit_status)
        else:
            show_report(report)
            reports.append(report)
            statuses.append(report.exit_status)
    for path, renderer in zip(paths, (render.as_json, render.junit, page.html, render.markdown), strict=True):
        if path:
            write_text(path, renderer(reports))
    append_step_summary(reports)
    raise Exit(worst_status(statuses))


def bench(
    bundles: Annotated[list[Path] | None, Argument(help="[default: every bundle under artifacts/]")] = None,
    device: Device = "auto",
    batch: Annotated[list[int] | None, Option(min=1, max=2**20, help="A batch size. Repeat for more.")] = None,
    rounds: Annotated[int, Option(min=1, help="How many turns each variant takes.")] = 5,
    recipe: Recipe = None,
    json: Json = None,
) -> None:
    """Time each format and precision beside the eager model."""
    folders = _bundles(bundles)

    from genexport.runtime.files.kinds import JSON_BENCHMARK
    from genexport.runtime.files.outputs import Output, prepare_outputs

    if json:
        prepare_outputs([Output(json, JSON_BENCHMARK)])

    from genexport.workflows import bench as benchmarking
    from genexport.workflows.project_file import recipe_for

    results = []
    for folder in folders:
        with activity() as progress:
            results.append(
                benchmarking.bench(folder, device, batch or (), rounds, recipe or recipe_for(folder), progress)
            )
        for table in results[-1].tables():
            show(table)
        say(results[-1].conclusion())
    if json:
        write_text(json, benchmarking.as_json(results))
