"""Times contenders in turns, so that a machine's drift hits all of them alike."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from genexport.validation.checks.suite import Suite, Workload

EAGER = "eager"


@dataclass(frozen=True)
class Timing:
    variant: str
    batch: int
    calls: int
    median_ms: float
    p99_ms: float
    items_per_second: float
    over_eager: float
    real_time_factor: float | None  # seconds of work for a second of audio
    first_audio_ms: float | None


def race(contenders: Mapping[str, Callable[[], object]], rounds: int, turn: float = 0.2) -> dict[str, list[float]]:
    """The seconds of each call. Calls in the first turn warm up, and are left out."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for round_number in range(rounds + 1):
        for name, contender in contenders.items():
            time.sleep(turn / 2)  # for the last contender's threads to stop spinning
            calls: list[float] = []
            end = time.perf_counter() + turn
            while not calls or time.perf_counter() < end:
                start = time.perf_counter()
                contender()
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
                calls.append(time.perf_counter() - start)
            seconds[name] += calls if round_number else []
    return seconds


def _call(driver: Any, workload: Workload) -> Callable[[], object]:
    return partial(getattr(driver, workload.method), *workload.arguments)


def _first_audio(driver: Any, arguments: tuple[Any, ...]) -> object:
    return next(driver.stream(*arguments))


def time_batch(suite: Suite, drivers: Mapping[str, Any], batch: int, rounds: int) -> list[Timing]:
    workload = suite.workload(batch)
    seconds = race(
        {EAGER: workload.eager} | {name: _call(driver, workload) for name, driver in drivers.items()}, rounds
    )
    waits = {}
    if workload.stream:
        waits = race({name: partial(_first_audio, driver, workload.stream) for name, driver in drivers.items()}, 2, 0.1)
    medians = {name: float(np.median(calls)) for name, calls in seconds.items()}
    return [
        Timing(
            name,
            batch,
            len(seconds[name]),
            median * 1e3,
            float(np.percentile(seconds[name], 99)) * 1e3,
            workload.items / median,
            medians[EAGER] / median,
            median / workload.audio_seconds if workload.audio_seconds else None,
            float(np.median(waits[name])) * 1e3 if name in waits else None,
        )
        for name, median in medians.items()
    ]


def slowdown(suite: Suite, candidate: Any, baseline: Any) -> dict[int, float]:
    """The candidate's time over the baseline's, at the smallest and the largest batch. A quick, rough measure."""
    ratios = {}
    for batch in (suite.batches[0], suite.batches[-1]):
        workload = suite.workload(batch)
        seconds = race({"candidate": _call(candidate, workload), "baseline": _call(baseline, workload)}, 1, 0.1)
        ratios[batch] = min(seconds["candidate"]) / min(seconds["baseline"])
    return ratios
