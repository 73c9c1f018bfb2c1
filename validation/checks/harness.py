"""Runs a suite's checks on one artifact, with those that every model gets."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from genexport.errors import ValidationError, first_line
from genexport.runtime.driver import Driver
from genexport.runtime.sessions.torch import without_tf32
from genexport.text import Tell
from genexport.validation.checks.fp16_range import activation_range, onnx_cpu_computes_in_half
from genexport.validation.checks.outcome import Outcome
from genexport.validation.checks.suite import Probe, Suite
from genexport.validation.reports.report import Check, Status


@contextmanager
def exact_arithmetic() -> Iterator[None]:
    """No TF32, no autocast and no gradients, whatever the caller has set."""
    with without_tf32(), torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


def outcome_of(run: Callable[[], Outcome]) -> Outcome:
    try:
        return run()
    except ValidationError as error:
        return Outcome(False, str(error))
    except Exception as error:  # a broken artifact can fail in any way, and that is a finding
        return Outcome(False, f"{type(error).__name__}: {first_line(error)}")


def attempt(artifact: str, name: str, graph: str, device: str, run: Callable[[], Outcome]) -> Check:
    start = time.perf_counter()
    outcome = outcome_of(run)
    check = Check.of(artifact, name, outcome)
    graph = outcome.where.get("graph", graph)
    return replace(check, graph=graph, device=device, seconds=time.perf_counter() - start)


def check_driver(suite: Suite, driver: Driver, only: str | None, progress: Tell) -> Iterator[Check]:
    label = driver.artifact.label
    probes = suite.probes() | {"live inputs": Probe("", partial(live_inputs, suite))}
    widened = driver.precision == "fp16" and (driver.format, driver.device) == ("onnx", "cpu")
    if widened and not onnx_cpu_computes_in_half():
        probes["fp16 range"] = Probe("", lambda _: activation_range(suite))
        if only in (None, "fp16 arithmetic"):
            reason = "ONNX Runtime computes fp16 products in fp32 on this CPU, so only the rounded weights were checked"
            yield Check(label, "fp16 arithmetic", Status.NOT_RUN, Outcome(False, reason))
    for name, probe in probes.items():
        if only in (None, name) and not (probe.lower_precisions_only and driver.precision == "fp32"):
            progress(f"Checking {label}: {name}")
            yield attempt(label, name, probe.graph, driver.device, partial(probe.run, driver))


def purity(audit: Callable[[bytes], set[str]], contents: Mapping[str, bytes]) -> Outcome:
    for graph, content in contents.items():
        if findings := audit(content):
            return Outcome(False, f"it holds {', '.join(sorted(findings))}", where={"graph": graph})
    return Outcome(True, "no random operator, no fixed device")


def live_inputs(suite: Suite, driver: Driver) -> Outcome:
    """Set each input of each graph to zero in turn. Some output must change."""
    inert, count = suite.inert_inputs(), 0
    for graph, signature in driver.signatures.items():
        inputs = suite.graph_inputs(signature)
        # Only what can be read on the host counts: state matters through the other outputs.
        names = [port.name for port in signature.outputs if port.name not in signature.state.values()]
        session = driver.session(graph, one_core=graph != driver.main_graph or not driver.is_large(graph))
        before = session.run(inputs)
        for name in inputs.keys() - inert:
            after, count = session.run(inputs | {name: np.zeros_like(inputs[name])}), count + 1
            if all(np.array_equal(before[output], after[output]) for output in names):
                return Outcome(False, f"the input {name} affects no output", where={"graph": graph}, inputs=inputs)
    return Outcome(True, f"each of {count} inputs affects an output")
