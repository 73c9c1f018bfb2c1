"""Reproduces docs/performance.md: python benchmarks/compare.py [GROUP ...]

Run it on an idle machine. Contenders take turns, so the ratios hold where the rates drift.
"""

import itertools
import logging
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from unittest import mock

import baselines
import numpy as np
import torch

import genexport
from genexport import reference
from genexport.exporter.precision import Reduction
from genexport.validation.timing import race

WAVENETS = {
    "24×128": {"layers": 24, "stacks": 4, "out_channels": 30},
    "30×128 µ-law": {"layers": 30, "stacks": 3, "out_channels": 256, "input_type": "mulaw-quantize"},
    "24×512": {
        "layers": 24,
        "stacks": 4,
        "out_channels": 30,
        "residual_channels": 512,
        "gate_channels": 512,
        "skip_out_channels": 256,
    },
}
HEADS = {"PixelLoss 3×128": (512, 128, 3, 4), "PixelLoss 1×64": (256, 64, 1, 4)}
SETTINGS = (1.02, 6.5, 1e-4)
SCRATCH = tempfile.TemporaryDirectory()
COMMAND = [sys.executable, "-m", "genexport"]


@cache
def eager(name):
    torch.manual_seed(0)
    if name in HEADS:
        return reference.PixelLoss(*HEADS[name]).eval().requires_grad_(False)
    sizes = {"residual_channels": 128, "gate_channels": 256, "skip_out_channels": 128, "cin_pad": 2} | WAVENETS[name]
    model = reference.WaveNet(reference.WaveNetConfig("r9y9-0.2", sample_rate=22050, **sizes)).eval()
    model.make_generation_fast_()
    return model.requires_grad_(False)


def kind(name):
    return "pixelloss" if name in HEADS else "wavenet"


@cache
def bundle(name, format="onnx", precision="fp32"):
    return genexport.export(kind(name), eager(name), format, tempfile.mkdtemp(dir=SCRATCH.name), precision=precision)


def mels(batch, frames):
    return np.random.default_rng(0).standard_normal((batch, 80, frames), np.float32)


def compare(title, target, ours, *others, rounds=7):
    """Each contender is (items, function). The best of the others is the baseline."""
    contenders = (ours, *others)
    results = race({i: function for i, (_, function) in enumerate(contenders)}, rounds)
    rate, *rates = (items / results[i].median for i, (items, _) in enumerate(contenders))
    ratio, goal = rate / max(rates), f"{target:g}" if target else ""
    print(f"| {title} | {rate:,.0f} | {max(rates):,.0f} | {ratio:.2f} | {goal} |", flush=True)


def generation(model, batch, frames):
    return batch * frames * 256, partial(model.generate_batch, list(mels(batch, frames)), seed=0)


def eager_generation(name, device="cpu"):
    return 256, lambda: eager(name).generate(torch.tensor(mels(1, 1), device=device))


def wavenet():
    for name, targets in zip(WAVENETS, ({1: 2, 32: 2}, {1: 3.5, 32: 8}, {1: 1.6, 8: 1.6}), strict=True):
        for batch, target in targets.items():
            loops = [(64 * batch, loop) for loop in baselines.step_loops(eager(name), batch, 64)]
            ours = generation(genexport.load(bundle(name)), batch, 8 if batch == 1 and "128" in name else 2)
            compare(f"{name}, batch {batch}, over a one-step ONNX loop", target, ours, *loops)


def native():
    for name, precision, threads, targets in (
        ("24×128", "fp32", None, {1: 5, 32: 5}),
        ("24×128", "fp16", None, {1: 9}),
        ("24×128", "int8", None, {1: 18, 32: 12}),
        ("24×128", "int8", 1, {1: 13}),
        ("24×128", "centred int8", None, {1: None}),
        ("30×128 µ-law", "fp32", None, {1: 8}),
        ("30×128 µ-law", "int8", None, {1: 28}),
        ("24×512", "int8", None, {1: 18, 8: 12}),
    ):
        folder = centred_bundle(name, "native") if precision == "centred int8" else bundle(name, "native", precision)
        model = genexport.load(folder, threads=threads)
        inputs = ", 16-bit inputs" if "wide_inputs" in model.artifact.details else ""
        for batch, target in targets.items():
            loops = [(64 * batch, loop) for loop in baselines.step_loops(eager(name), batch, 64)]
            ours = generation(model, batch, 32 if batch == 1 and "128" in name else 8)
            title = f"{name} native {precision}{inputs}{', one core' if threads else ''}, batch {batch}"
            compare(f"{title}, over a one-step ONNX loop", target, ours, *loops)
    ours = generation(genexport.load(bundle("24×128", "native", "int8")), 1, 32)
    compare("24×128 native int8, batch 1, over eager", None, ours, eager_generation("24×128"))
    sampling("PixelLoss 3×128", {1: (4.5, 24), 4096: (10, 14)}, "native", "fp32")
    sampling("PixelLoss 3×128", {1: (8, 40), 4096: (18, 25)}, "native", "int8")


BUSY = """
import sys, time, numpy, genexport
model, mel = genexport.load(sys.argv[1], threads=int(sys.argv[2])), numpy.zeros((80, 32))
start, samples = time.perf_counter(), 0
while time.perf_counter() < start + 15:
    samples += len(model.generate(mel))
print(samples / (time.perf_counter() - start))
"""


def streaming():
    """A minute of audio from a mel that arrives in chunks, as fast as the model takes them; then busy cores."""
    folder = bundle("24×128", "native", "int8")
    model, mel = genexport.load(folder), mels(1, 60 * 22050 // 256)[0]
    for frames in (1, 16):
        start, samples, first, behind = time.perf_counter(), 0, None, 0.0
        for audio in model.stream(np.split(mel, range(frames, mel.shape[1], frames), axis=1), seed=0):
            now = time.perf_counter() - start
            first = first or now
            behind = max(behind, now - samples / 22050)  # how late it is for a player that started at once
            samples += len(audio)
        figures = f"first audio {first * 1e3:.1f} ms | {60 / now:.2f}× real time | at most {behind * 1e3:.0f} ms behind"
        print(f"| 24×128 native int8, chunks of {frames} frames | {figures} |", flush=True)

    def rates(processes, threads):
        command = [sys.executable, "-c", BUSY, folder, str(threads)]
        started = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(processes)]
        return [float(process.communicate()[0]) for process in started]

    alone, busy = rates(1, threads=1)[0], min(rates(2, threads=2))
    print(
        f"| the slower of two processes, over one core alone | {busy:,.0f} | {alone:,.0f} | {busy / alone:.2f} | 0.8 |"
    )


def pixelloss():
    for name, most in zip(HEADS, (12, 10), strict=True):
        sampling(name, {1: (2.5, 12), 256: (5, 8), 4096: (6, most)})


def sampling(name, targets_by_pixels, format="onnx", precision="fp32"):
    model, stock = genexport.load(bundle(name, format, precision)), baselines.frozen_sampler(eager(name), SETTINGS)
    for pixels, targets in targets_by_pixels.items():
        cond = torch.randn(2 * pixels, HEADS[name][0])
        ours = pixels, partial(model.sample, [cond.numpy()], *SETTINGS)
        rivals = {
            "a stock export": partial(stock, cond.numpy()),
            "eager": partial(eager(name).sample, [cond], *SETTINGS),
        }
        for (rival, function), target in zip(rivals.items(), targets, strict=True):
            title = f"{name} {format} {precision}, {pixels} pixels, over {rival}"
            compare(title, target, ours, (pixels, function))


def forward():
    for name, batch, frames in (
        ("24×128", 1, 4),
        ("24×128", 1, 86),
        ("24×128", 8, 32),
        ("30×128 µ-law", 2, 40),
        ("24×512", 2, 16),
    ):
        inputs = torch.randn(batch, eager(name).config.in_channels, frames * 256), torch.tensor(mels(batch, frames + 4))
        pair = [
            (batch * frames * 256, partial(model, *inputs)) for model in (genexport.load(bundle(name)), eager(name))
        ]
        compare(f"{name} `forward`, {batch} × {frames * 256:,} samples, over eager", 2, *pair, rounds=5)
    for name in HEADS:
        for method, rows in (("predict", 1), ("predict", 4096), ("forward", 4096)):
            inputs = torch.zeros(rows, 3), [torch.randn(rows, HEADS[name][0])]
            pair = [
                (rows, partial(getattr(model, method), *inputs))
                for model in (genexport.load(bundle(name)), eager(name))
            ]
            compare(f"{name} `{method}`, {rows} rows, over eager", 2, *pair)


def torchscript(device="cpu"):
    targets = {"cpu": (3, 3), "cuda": (20, 5)}[device]
    model = genexport.load(bundle("24×128", "torchscript"), device=device)
    eager("24×128").to(device)
    compare(
        f"24×128 TorchScript on {device}, batch 1, over eager",
        targets[0],
        generation(model, 1, 8),
        eager_generation("24×128", device),
    )
    for name in HEADS:
        models = genexport.load(bundle(name, "torchscript"), device=device), eager(name).to(device)
        for pixels in (1, 4096):
            cond = [torch.randn(2 * pixels, HEADS[name][0], device=device)]
            pair = [(pixels, partial(model.sample, cond, *SETTINGS)) for model in models]
            compare(f"{name} TorchScript on {device}, {pixels} pixels, over eager", targets[1], *pair)


def int8():
    for name, batch, target in (("24×128", 32, 1.5), ("24×512", 32, 1.5), ("24×512", 1, 2.5)):
        pair = [generation(genexport.load(bundle(name, "onnx", precision)), batch, 1) for precision in ("int8", "fp32")]
        compare(f"{name} int8, batch {batch}, over fp32", target, *pair, rounds=4)


def centred_bundle(name, format):
    """Random weights pass without centring, which a trained mixture voice needs. So it is forced here."""
    reduction = Reduction("int8", centred=True, column_scales=format == "native", wide_inputs=format == "native")
    with mock.patch("genexport.exporter.artifact.reductions", return_value=[reduction]):
        return bundle.__wrapped__(name, format, "int8")


def centred():
    for name in ("24×128", "24×512"):
        variants = {
            "centred": genexport.load(centred_bundle(name, "onnx")),
            "plain": genexport.load(bundle(name, "onnx", "int8")),
        }
        assert "centred" not in variants["plain"].artifact.details
        for batch, (variant, model) in itertools.product((1, 32), variants.items()):
            pair = [generation(each, batch, 1) for each in (model, genexport.load(bundle(name)))]
            compare(f"{name} {variant} int8, batch {batch}, over fp32", None, *pair, rounds=4)


def parallel():
    ours = 1723 * 256, partial(genexport.load(bundle("24×128")).generate, mels(1, 1723)[0], seed=0, parallel=True)
    loops = [(2048, loop) for loop in baselines.step_loops(eager("24×128"), 1, 2048)]
    compare("24×128 `parallel`, 20 s, over a one-step ONNX loop at batch 1", 10, ours, *loops, rounds=3)


def aoti():
    pair = [generation(genexport.load(bundle("24×128", format)), 1, 4) for format in ("aoti", "onnx")]
    compare("24×128 AOTInductor, batch 1, over our ONNX", None, *pair)


def triton():
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from tritonclient.grpc import InferenceServerClient

    from triton_server import serving, tensors

    repository, name = Path(SCRATCH.name, "models"), bundle("24×128").name
    subprocess.run([*COMMAND, "triton", bundle("24×128"), "-o", repository], check=True, capture_output=True)
    with serving(repository) as address, InferenceServerClient(address) as client, ThreadPoolExecutor(16) as pool:

        def ask(clients):
            list(pool.map(lambda _: [client.infer(name, tensors(mel=mels(1, 4))) for _ in range(3)], range(clients)))

        compare("24×128 in Triton, 16 clients over 1", 3, *((n * 3 * 1024, partial(ask, n)) for n in (16, 1)), rounds=3)


def commands():
    def timed(title, target, *arguments):
        seconds = []
        while len(seconds) < 5 and sum(seconds) < 10:
            start = time.perf_counter()
            subprocess.run([*COMMAND, *arguments], check=True, capture_output=True, cwd=SCRATCH.name)
            seconds.append(time.perf_counter() - start)
        print(f"| {title} | {statistics.median(seconds):.2f} s | {target} s |", flush=True)

    timed("`--help`", 0.5, "--help")
    timed("`demo`", 60, "demo")
    np.save(Path(SCRATCH.name, "frame.npy"), mels(1, 1)[0])
    timed("`run`, one frame of the demo voice", 1.5, "run", "artifacts/demo/voice", "frame.npy", "-o", "a.wav")
    for name, target in (("24×128", 30), ("24×512", 90), ("PixelLoss 3×128", 15)):
        reference.save(eager(name), Path(SCRATCH.name, f"{name}.pt"))
        timed(f"`onnx`, {name}, with validation", target, "onnx", kind(name), f"{name}.pt", "-o", name)
    timed("`native`, 24×128, with validation", 30, "native", "wavenet", "24×128.pt", "-o", "native")
    timed("`native`, 24×128 in int8", 60, "native", "wavenet", "24×128.pt", "-o", "native", "--precision", "int8")
    timed("`validate`, 24×128", 15, "validate", "24×128")


GROUPS = {
    f.__name__: f for f in (native, streaming, wavenet, pixelloss, forward, torchscript, int8, parallel, commands)
}
OPTIONAL = {"aoti": aoti, "centred": centred, "triton": triton, "cuda": partial(torchscript, "cuda")}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print("| measurement | ours /s | baseline /s | ratio | target |")
    for group in sys.argv[1:] or GROUPS:
        (GROUPS | OPTIONAL)[group]()
