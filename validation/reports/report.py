"""The result of validation, apart from how it is shown."""

import math
import shlex
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from genexport.atomic import clear_abandoned, real_path
from genexport.runtime.files.kinds import NAMED_ARRAYS, write_named_arrays
from genexport.validation.checks.outcome import Outcome

BUNDLE = "bundle"  # the artifact name of checks that concern the whole bundle


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    NOT_RUN = "not run"


@dataclass(frozen=True)
class Check:
    artifact: str
    name: str
    status: Status
    outcome: Outcome
    graph: str = ""
    device: str = ""  # where the artifact ran; empty if the check ran nothing
    seconds: float = 0.0
    repeat: str = ""  # the command that repeats a failure
    saved_inputs: str = ""

    @classmethod
    def of(cls, artifact: str, name: str, outcome: Outcome) -> "Check":
        return cls(artifact, name, Status.PASSED if outcome.passed else Status.FAILED, outcome)

    @property
    def passed(self) -> bool:
        return self.status is Status.PASSED

    @property
    def detail(self) -> str:
        excused = self.outcome.excused
        return self.outcome.detail + (f"; {excused} excused as near-ties" if excused else "")

    @property
    def margin(self) -> str:
        error, tolerance = self.outcome.error, self.outcome.tolerance
        return "" if error is None or not (error or tolerance) else f"{error:.1e} / {tolerance:.1e}"

    def explained(self) -> str:
        place = ({"graph": self.graph} if self.graph else {}) | self.outcome.where
        lines = {
            "where": ", ".join(f"{axis} {index}" for axis, index in place.items()),
            "error / tolerance": self.margin,
            "inputs": self.saved_inputs,
            "repeat": self.repeat,
        }
        head = f"{self.artifact}, {self.name}: {self.detail}"
        return "\n".join([head, *(f"  {key}: {text}" for key, text in lines.items() if text)])

    def to_json(self) -> dict[str, Any]:
        outcome = self.outcome
        numbers = {"error": outcome.error, "tolerance": outcome.tolerance}
        return {
            **{key: getattr(self, key) for key in ("artifact", "name", "status", "detail", "graph", "device")},
            **{key: x if x is None or math.isfinite(x) else str(x) for key, x in numbers.items()},
            **{"where": outcome.where, "excused": outcome.excused, "seconds": round(self.seconds, 3)},
            **{"repeat": self.repeat, "saved_inputs": self.saved_inputs},
        }


@dataclass(frozen=True)
class Report:
    bundle: str
    model: str
    eager_device: str
    checks: list[Check]
    arguments: list[str] = field(default_factory=list)  # the options that repeat this run
    strict: bool = False
    needs_device: bool = False  # a device was asked for by name

    @classmethod
    def of_error(cls, bundle: str, step: str, error: Exception, artifact: str = BUNDLE) -> "Report":
        """For a bundle that could not be checked at all, so that the written reports still show it."""
        return cls(bundle, "", "", [Check.of(artifact, step, Outcome(False, str(error)))])

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if check.status is Status.FAILED]

    @property
    def exit_status(self) -> int:
        skipped = [check for check in self.checks if check.status is Status.NOT_RUN]
        if self.failures or (self.strict and skipped):
            return 1
        checked = any(check.passed and check.name != "hashes" for check in self.checks)
        ran = any(check.device for check in self.checks)
        unopened = any(check.name == "execution" for check in skipped)
        return 3 if not checked or (unopened and (self.needs_device or not ran)) else 0

    @property
    def passed(self) -> bool:
        return self.exit_status == 0

    @property
    def summary(self) -> str:
        counts = (f"{sum(check.status is status for check in self.checks)} {status}" for status in Status)
        return ", ".join(counts) + (f"; eager ran on {self.eager_device}" if self.eager_device else "")

    def with_evidence(self, bundle: Path, folder: Path | None) -> "Report":
        """Give each failure a command that repeats it, and save its inputs."""
        checks = []
        for check in self.checks:
            if check.status is Status.FAILED:
                format, precision, *_ = *check.artifact.split(), ""
                selection = ["--format", format, "--precision", precision] if check.artifact != BUNDLE else []
                words = ["genexport", "validate", str(bundle.absolute()), *selection, "--only", check.name]
                check = replace(check, repeat=shlex.join(words + self.arguments))
                if folder and check.outcome.inputs:
                    stem = f"{real_path(bundle).name} {check.artifact} {check.name}".replace(" ", "-")
                    path = _save_inputs(check.outcome.inputs, folder, stem)
                    check = replace(check, saved_inputs=str(path))
            checks.append(check)
        return replace(self, checks=checks)

    def to_json(self) -> dict[str, Any]:
        head = {"bundle": self.bundle, "model": self.model, "eager_device": self.eager_device, "passed": self.passed}
        return head | {"checks": [check.to_json() for check in self.checks]}


def _save_inputs(inputs: dict[str, Any], folder: Path, stem: str) -> Path:
    """Under a numbered name if the plain one holds a file that we did not write."""
    clear_abandoned(folder)
    path, number = folder / f"{stem}.npz", 1
    while path.exists() and not (path.is_file() and NAMED_ARRAYS.was_written_by_us(path)):
        number += 1
        path = folder / f"{stem}-{number}.npz"
    write_named_arrays(path, inputs)
    return path
