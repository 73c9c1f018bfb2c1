"""Load time and peak memory, measured in a process that holds nothing else."""

import json
import pickle
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from genexport.errors import GenexportError


class Footprint(NamedTuple):
    load_seconds: float | None  # imports included
    peak_megabytes: float | None  # resident on the host, after one call; Linux only


def measure(load_arguments: tuple[Any, ...], method: str, arguments: tuple[Any, ...]) -> Footprint:
    request = pickle.dumps((load_arguments, method, arguments))
    child = subprocess.run([sys.executable, "-P", "-m", __name__], input=request, capture_output=True, check=False)
    if child.returncode:
        raise GenexportError(f"Loading in a fresh process failed: {child.stderr.decode(errors='replace')[-300:]}")
    return Footprint(*json.loads(child.stdout.splitlines()[-1]))


def _report() -> None:
    load_arguments, method, arguments = pickle.load(sys.stdin.buffer)
    start = time.perf_counter()
    from genexport.loading import load

    model = load(*load_arguments)
    seconds = time.perf_counter() - start
    getattr(model, method)(*arguments)
    # Not getrusage, whose peak is inherited from the parent.
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    print(json.dumps([seconds, peak and int(peak[1]) * 1024 / 1e6]))


if __name__ == "__main__":
    _report()
