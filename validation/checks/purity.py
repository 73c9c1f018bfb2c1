"""The check that an artifact's files hold only pure graphs. A format's row names the reader."""

from collections.abc import Mapping

from genexport.registry import format_named, resolve
from genexport.runtime.bundle.folder import Bundle
from genexport.runtime.bundle.manifest import Artifact, GraphFile
from genexport.validation.checks.outcome import Outcome


def auditable_graphs(artifact: Artifact) -> dict[str, GraphFile]:
    return {name: graph for name, graph in artifact.graphs.items() if format_named(graph.format).audit}


def check_purity(bundle: Bundle, graphs: Mapping[str, GraphFile]) -> Outcome:
    for name, graph in graphs.items():
        audit = resolve(str(format_named(graph.format).audit))
        if findings := audit(bundle.hold(graph.file).read(), graph.data):
            return Outcome(False, f"it holds {', '.join(sorted(findings))}", where={"graph": name})
    return Outcome(True, "no random operator, no fixed device")
