"""Reproduces FractalGen's figures in docs/performance.md: python benchmarks/fractalgen.py [MODEL ...]

Run it on an idle machine, with 12 GB of memory and 15 GB of disk to spare. It takes about an hour on two cores.
An image takes up to minutes, so each job runs once, in a fresh process that also reports its peak memory.
"""

import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import genexport
from genexport import reference

IN_64 = {
    "img_size_list": (64, 4, 1),
    "embed_dim_list": (1024, 512, 128),
    "num_blocks_list": (32, 8, 3),
    "num_heads_list": (16, 8, 4),
}
BASE_IN_256 = {
    "img_size_list": (256, 16, 4, 1),
    "embed_dim_list": (768, 384, 192, 64),
    "num_blocks_list": (24, 6, 3, 1),
    "num_heads_list": (12, 6, 3, 4),
}
ARTIFACTS = (("onnx", "fp32"), ("native", "fp32"), ("native", "int8"))


class Model(NamedTuple):
    arguments: dict
    settings: dict
    steps_of_a_batch: int  # eight images are timed over only this many steps of the top level


MODELS = {
    "fractalar_in64": Model(
        IN_64 | {"generator_type_list": ("ar", "ar", "ar")},
        {"num_iter_list": (64, 16), "cfg": 11, "temperature": 1.03},
        32,
    ),
    "fractalmar_in64": Model(
        IN_64 | {"generator_type_list": ("mar", "mar", "ar"), "num_conds": 5},
        {"num_iter_list": (64, 16), "cfg": 6.5, "temperature": 1.02},
        2,
    ),
    "fractalmar_base_in256": Model(
        BASE_IN_256 | {"generator_type_list": ("mar", "mar", "mar", "ar"), "num_conds": 5, "guiding_pixel": True},
        {"num_iter_list": (8, 4, 4), "cfg": 29, "temperature": 1.1},
        1,
    ),
}


def peak_gigabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def in_a_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def eager_model(name):
    import torch

    torch.manual_seed(0)
    return reference.FractalGen(**MODELS[name].arguments).eval()


def save(name, checkpoint):
    reference.save(eager_model(name), checkpoint)


def export(name, checkpoint, bundle, format, precision):
    """The seconds that it takes, with validation, and the peak memory."""
    start = time.perf_counter()
    genexport.export("fractalgen", checkpoint, format, bundle, precision=precision, set=MODELS[name].settings)
    return time.perf_counter() - start, peak_gigabytes()


def timed(draw_one, draw_eight):
    """The seconds of each, and the peak memory of the first."""
    start = time.perf_counter()
    draw_one()
    middle, peak = time.perf_counter(), peak_gigabytes()
    draw_eight()
    return middle - start, time.perf_counter() - middle, peak


def time_eager(name):
    model, (_, settings, steps) = eager_model(name), MODELS[name]
    return timed(lambda: model.draw([207], **settings), lambda: model.draw(range(8), steps=steps, **settings))


def time_artifact(name, bundle, format, precision):
    model = genexport.load(bundle, format, precision)
    return timed(lambda: model.draw([207]), lambda: model.draw_first_steps(range(8), MODELS[name].steps_of_a_batch))


def measure(name, folder):
    checkpoint, bundle = folder / "checkpoint.pth", folder / "bundle"
    in_a_fresh_process(save, name, checkpoint)
    exports = [in_a_fresh_process(export, name, checkpoint, bundle, *artifact) for artifact in ARTIFACTS]
    eager_one, eager_eight, peak = in_a_fresh_process(time_eager, name)
    print(f"| {name} | eager | {eager_one:.1f} s | {eager_eight:.1f} s | {peak:.1f} GB | |", flush=True)
    for artifact, (export_seconds, export_peak) in zip(ARTIFACTS, exports, strict=True):
        one, eight, peak = in_a_fresh_process(time_artifact, name, bundle, *artifact)
        speeds = f"{one:.1f} s, {eager_one / one:.1f}× | {eight:.1f} s, {eager_eight / eight:.1f}×"
        costs = f"{peak:.2f} GB | {export_seconds:.0f} s, {export_peak:.1f} GB"
        print(f"| {name} | {' '.join(artifact)} | {speeds} | {costs} |", flush=True)


if __name__ == "__main__":
    print("| model | artifact | one image | first steps of eight | memory for one | export |")
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, Path(folder))
