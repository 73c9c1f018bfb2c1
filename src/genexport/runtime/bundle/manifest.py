"""The manifest, which describes a bundle."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

from genexport.runtime.bundle.signature import Signature
from genexport.runtime.bundle.value_checks import of_type

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
PRECISIONS = ("fp32", "fp16", "int8")  # most exact first


@dataclass(frozen=True)
class GraphFile:
    file: str
    signature: Signature
    source: str | None = None  # the ONNX file that an engine was built from

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "GraphFile":
        source = None if data["source"] is None else of_type(data["source"], "a graph's source", str)
        return cls(of_type(data["file"], "a graph's file", str), Signature.from_json(data["signature"]), source)


@dataclass
class Artifact:
    """The graphs of a model in one format and precision."""

    UNNAMED_CHECK: ClassVar[str] = "unnamed"

    format: str
    precision: str
    graphs: dict[str, GraphFile]
    versions: dict[str, str]  # of the libraries that wrote it
    details: dict[str, Any] = field(default_factory=dict)  # particular to the format
    validation: dict[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.format} {self.precision}"

    @property
    def files(self) -> list[str]:
        return [name for graph in self.graphs.values() for name in (graph.file, graph.source) if name is not None]

    @property
    def signatures(self) -> dict[str, Signature]:
        return {name: graph.signature for name, graph in self.graphs.items()}

    @property
    def failures(self) -> dict[str, dict[str, Any]]:
        """The checks that have failed and have not passed since, by name."""
        recorded = dict(self.validation.get("failures", {}))
        if self.validation.get("status") == "failed" and not recorded:
            return {self.UNNAMED_CHECK: {"detail": "the manifest gives no reason", "device": "", "blames_data": False}}
        return recorded

    def check_record(self) -> None:
        of_type(self.validation.get("checks", {}), "checks", dict)
        for failure in self.failures.values():
            for key, kind in (("detail", str), ("device", str), ("blames_data", bool)):
                of_type(failure[key], key, kind)


@dataclass
class Manifest:
    model: str
    config: dict[str, Any]
    weights: str
    files: dict[str, str]  # name -> SHA-256
    artifacts: list[Artifact]
    # Set only while an export is replacing files: `pending` is a subfolder that holds their new versions,
    # and `retired` lists the files that it is about to remove.
    pending: str | None = None
    retired: list[str] = field(default_factory=list)

    def to_json(self) -> str:
        data = {key: value for key, value in asdict(self).items() if value or key not in ("pending", "retired")}
        return json.dumps({"format_version": FORMAT_VERSION, **data}, indent=1) + "\n"

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Manifest":
        artifacts = []
        for entry in data["artifacts"]:
            graphs = {name: GraphFile.from_json(graph) for name, graph in entry["graphs"].items()}
            records = (dict(entry[key]) for key in ("versions", "details", "validation"))
            artifacts.append(Artifact(str(entry["format"]), str(entry["precision"]), graphs, *records))
            artifacts[-1].check_record()
        model, config, files = str(data["model"]), dict(data["config"]), dict(data["files"])
        retired = of_type(data.get("retired", []), "retired", list)
        return cls(model, config, data["weights"], files, artifacts, data.get("pending"), retired)
