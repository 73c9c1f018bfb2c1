"""What commands print. Without a terminal it is plain lines."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from genexport.text import Tell, printable

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

    from genexport.runtime.files.inputs import Progress
    from genexport.validation.reports.report import Report

SECONDS_BETWEEN_LINES = 5


@cache
def _errors() -> "Console":
    from rich.console import Console

    return Console(stderr=True)


def say(text: str) -> None:
    print(printable(text), flush=True)


def show(table: "RenderableType") -> None:
    from rich.console import Console

    console = Console(width=None if sys.stdout.isatty() else 240, highlight=False)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def show_report(report: "Report") -> None:
    from genexport.validation.reports.render import terminal

    show(terminal(report))
    for check in report.failures:
        print(printable(check.explained()), file=sys.stderr)
    say(f"{report.bundle}: {report.summary}")


@contextmanager
def activity() -> Iterator[Tell]:
    """A spinner that says what is going on."""
    from rich.progress import Progress, SpinnerColumn, TextColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False)
    terminal = sys.stderr.isatty()
    with Progress(
        *columns, console=_errors(), transient=True, disable=not terminal, redirect_stdout=sys.stdout.isatty()
    ) as live:
        task = live.add_task("Starting")
        yield lambda text: live.update(task, description=printable(text))


@contextmanager
def progress_bar() -> Iterator["Progress"]:
    if not sys.stderr.isatty():
        yield _progress_lines
        return
    from rich.progress import Progress

    with Progress(console=_errors(), transient=True, redirect_stdout=sys.stdout.isatty()) as live:

        def start(total: int) -> Callable[[int], object]:
            task = live.add_task("Generating", total=total)
            return lambda amount: live.advance(task, amount)

        yield start


def _progress_lines(total: int) -> Callable[[int], object]:
    done = 0
    started = last_line = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        now = time.monotonic()
        if now - last_line >= SECONDS_BETWEEN_LINES and 0 < done < total:
            last_line = now
            print(f"{done / total:.0%} done, {(now - started) * (total - done) / done:.0f} s left", file=sys.stderr)

    return advance


def append_step_summary(reports: Sequence["Report"]) -> None:
    from genexport.validation.reports.render import markdown

    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with Path(summary).open("a", encoding="utf-8") as file:
            file.write(markdown(reports))


def worst_status(statuses: Sequence[int]) -> int:
    """The gravest, which is the lowest that is not 0."""
    return min((status for status in statuses if status != 0), default=0)
