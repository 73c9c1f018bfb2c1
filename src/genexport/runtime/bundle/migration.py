"""Brings the manifest of format 1 to format 2, in memory. The bundle's other files are the same in both.

The new form reaches the disk only when something else changes the manifest, such as a new artifact.
"""

from typing import Any

from genexport.registry import FORMATS
from genexport.runtime.bundle.manifest import variant_named_by
from genexport.runtime.bundle.record import ANY_DEVICE

# Format 1 kept one list of checks for an artifact. These, and the checks of its source, depend on no device.
CHECKS_OF_THE_FILES = ("hashes", "purity", "config", "execution")


def from_format_1(manifest: dict[str, Any]) -> dict[str, Any]:
    """Changes the JSON values in place, and returns them."""
    state_in_config = manifest["config"].pop("state", {})  # a recipe's, which its signature left out
    manifest["front_end"] = None
    for artifact in manifest["artifacts"]:
        format = artifact["format"]
        artifact["variant"] = variant_named_by(format, artifact["details"]) if format in FORMATS else ""
        artifact["validation"] = _record_by_device(artifact["validation"])
        for graph in artifact["graphs"].values():
            graph |= {"format": format, "data": [], "source_data": []}
            signature = graph["signature"]
            signature["opaque_state"] = bool(signature["state"])
            signature["state"] = signature["state"] or state_in_config
            signature.setdefault("max_rows", None)
    return manifest


def _record_by_device(record: dict[str, Any]) -> dict[str, Any]:
    devices: dict[str, Any] = {}

    def entry_for(check: str, device: str | None) -> Any:
        if not device or check in CHECKS_OF_THE_FILES or check.startswith("source "):
            device = ANY_DEVICE
        return devices.setdefault(device, {"eager_device": None, "checks": {}, "failures": {}})

    failures = record.get("failures", {})
    for check, status in record.get("checks", {}).items():
        device = failures[check]["device"] if check in failures else record.get("device")
        entry_for(check, device)["checks"][check] = status
    for check, failure in failures.items():
        entry_for(check, failure["device"])["failures"][check] = failure
    for device in (ANY_DEVICE, record.get("device")):
        if device in devices:
            devices[device]["eager_device"] = record.get("eager_device")
    return {"status": record.get("status"), "devices": devices}
