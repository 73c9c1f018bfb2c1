"""What a manifest remembers of an artifact's validation. A failed check stays in it until that check passes."""

from collections.abc import Mapping, Sequence
from typing import Any

from genexport.runtime.bundle.manifest import Artifact, Manifest
from genexport.validation.checks.outcome import Outcome
from genexport.validation.reports.report import BUNDLE, Check, Status

NOT_YET_RUN = "built, not run"
# The checks that need the user's data, so that neither an export nor a plain validation runs them.
DATA_OPTIONS = {"config": "--inputs and --targets", "own inputs": "--inputs"}

Record = dict[str, Any]


def _checks_about(label: str, checks: Sequence[Check]) -> dict[str, Check]:
    """By the name that the record uses."""
    own = {check.name: check for check in checks if check.artifact in (label, BUNDLE)}
    return own | {f"source {check.name}": check for check in checks if check.artifact == f"{label} source"}


def updated(artifact: Artifact, checks: Sequence[Check], eager_device: str, complete: bool) -> Record:
    """The artifact's record after these checks. They are `complete` unless the user picked some out."""
    record, failures, own = dict(artifact.validation), artifact.failures, _checks_about(artifact.label, checks)
    device = next((check.device for check in checks if check.artifact == artifact.label and check.device), None)
    if device:  # no check of this name ever passes: it only stands for an artifact that would not open
        failures.pop("execution", None)
    if complete:  # a manifest may say "failed" without saying which check did
        failures.pop(Artifact.UNNAMED_CHECK, None)
    for name, check in own.items():
        if check.status is Status.FAILED:
            failures[name] = {"detail": check.detail, "device": check.device, "blames_data": check.outcome.blames_data}
        # A pass on the CPU says nothing of a failure on a GPU.
        elif check.passed and name in failures and failures[name]["device"] in ("", check.device):
            del failures[name]

    if "device" not in record or (complete and device and not record["device"]):
        record |= {"device": device, "eager_device": eager_device}
    statuses = record.get("checks", {}) | {name: check.status for name, check in own.items()}
    if device:
        statuses.pop("execution", None)
    record["checks"] = statuses | dict.fromkeys(failures, Status.FAILED)
    record["status"] = Status.FAILED if failures else Status.PASSED if record["device"] else NOT_YET_RUN
    record.pop("failures", None)
    return record | {"failures": failures} if failures else record


def _earlier_failure(label: str, name: str, failure: Mapping[str, Any]) -> Check:
    place = f" on {failure['device']}" if failure["device"] else ""
    options = f" with {DATA_OPTIONS[name]}" if name in DATA_OPTIONS else place
    detail = f"it failed earlier{place} ({failure['detail']}); only a validation{options} that passes it clears that"
    return Check.of(label, name, Outcome(False, detail))


def standing_failures(artifact: Artifact, checks: Sequence[Check]) -> list[Check]:
    """The recorded failures that these checks did not find again, as failed checks of their own."""
    found = {name for name, check in _checks_about(artifact.label, checks).items() if check.status is Status.FAILED}
    return [_earlier_failure(artifact.label, *item) for item in artifact.failures.items() if item[0] not in found]


def inherited_failures(old: Manifest, new: Manifest) -> list[Check]:
    """What the user's data showed of a bundle, and must also hold for a new artifact of the same weights and config."""
    (artifact,) = new.artifacts
    inherited = {}
    for earlier in old.artifacts:
        same_files = [old.files[name] for name in earlier.files] == [new.files[name] for name in artifact.files]
        for name, failure in earlier.failures.items():
            if not failure["blames_data"] and (name == "config" or (name in DATA_OPTIONS and same_files)):
                inherited[name] = _earlier_failure(artifact.label, name, failure)
    return list(inherited.values())
