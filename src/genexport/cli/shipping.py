"""The commands for CI and servers."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from genexport.atomic import write_text
from genexport.cli.output import activity, say
from genexport.cli.run import Format, Precision
from genexport.cli.validate import append_step_summary, worst_status
from genexport.text import printable


def _say_about(name: str, text: str) -> None:
    say(f"{name}: {text}")


def build(
    project: Annotated[Path, Argument(help="The list of bundles.")] = Path("genexport.toml"),
    junit: Annotated[Path | None, Option(help="[default: artifacts/junit.xml]")] = None,
    force: Annotated[bool, Option("--force", help="Build everything again, even what is up to date.")] = False,
) -> None:
    """Export and validate every bundle in genexport.toml that is not up to date."""
    from genexport.runtime.files.kinds import CHECKSUMS, JUNIT_REPORT
    from genexport.runtime.files.outputs import Output, prepare_outputs
    from genexport.validation.reports import render
    from genexport.workflows import build as building
    from genexport.workflows.project_file import read_project

    entries, reports, statuses, whole = read_project(project), [], [], []
    folder = entries[0].folder.parent
    checks = Output(junit or folder / "junit.xml", JUNIT_REPORT, derived=junit is None)
    sums = Output(folder / "SHA256SUMS", CHECKSUMS, derived=True)
    prepare_outputs([checks, sums], [project], force)
    for entry in entries:
        own = []
        with activity() as progress:
            for report, status in building.build_entry(entry, force, partial(_say_about, entry.name), progress):
                first = report.checks[0]
                title = f"{entry.name}, {first.artifact}"
                if status:
                    print(printable(f"{title}: failed: {first.detail}"), file=sys.stderr)
                else:
                    say(f"{title}: up to date" if first.name == "up to date" else f"{title}: built; {report.summary}")
                reports.append(report)
                own.append(status)
        statuses += own
        whole += [] if any(own) else [entry]
    if not any(statuses):  # a bundle that was only renamed stays until its successor is built
        for removed in building.remove_unlisted(entries):
            say(f"Removed {removed}, which {project} no longer lists")
    write_text(checks.path, render.junit(reports))
    write_text(sums.path, building.checksums(whole))
    append_step_summary(reports)
    say(f"{statuses.count(0)} of {len(statuses)} artifacts are ready in {folder}")
    raise Exit(worst_status(statuses))


def triton(
    bundles: list[Path],
    repository: Annotated[Path, Option("-o", "--out", help="The model repository.")],
    format: Format = None,
    precision: Precision = None,
    device: Annotated[str, Option(help="cpu or cuda.")] = "cpu",
    instances: Annotated[int, Option(min=1, max=256, help="Copies of each model in one server.")] = 1,
    threads: Annotated[int, Option(min=0, help="For each instance. 0 is every core.")] = 0,
    max_batch: Annotated[int, Option(min=1, max=4096, help="The most requests in one batch.")] = 32,
    queue_delay_ms: Annotated[float, Option(min=0, max=60_000, help="How long a request waits for others.")] = 5.0,
    force: Annotated[bool, Option("--force", help="Replace models that genexport wrote before.")] = False,
) -> None:
    """Write a model repository for NVIDIA Triton Inference Server."""
    from genexport.triton.model_config import Serving
    from genexport.triton.repository import write_repository

    serving = Serving(device, instances, max_batch, queue_delay_ms, threads)
    for name in write_repository(bundles, repository, format, precision, serving, force):
        say(f"Wrote {repository / name}")


def doctor() -> None:
    """List the formats and devices that work here, and what the rest need."""
    from genexport.workflows.doctor import findings

    for format, task, verdict in findings():
        say(f"{format:28} {task:12} {verdict}")
