import json
import re
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import genexport
from genexport.validation.checks.comparison import gate
from genexport.validation.checks.exhibits import ErrorChart
from genexport.validation.reports.benchmark import Benchmark
from genexport.validation.reports.page import chart, wav
from genexport.validation.timing import Calls, leaders, speed_in_words
from support import HEAD, HELLO, VOICE, checkpoint, expected, mel_of, read_wav

HOSTILE = "<script>x|y`[a](b) & [bold]\x1b"


def test_every_report_comes_from_one_result_and_keeps_names_as_text(cli, exported, tmp_path, monkeypatch):
    shutil.copytree(exported(VOICE), tmp_path / "artifacts" / HOSTILE)
    shutil.copytree(exported(HEAD, "onnx", "fp16"), tmp_path / "artifacts" / "deeper" / "head")
    np.save(tmp_path / f"{HOSTILE}.npy", expected(VOICE)["generate_mel"])
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    shown = cli("validate", "--device", "cpu", "--json", "r.json", "--junit", "r.xml", "--html", "r.html").out
    assert "[bold]\\x1b" in shown and "\x1b" not in shown

    result = json.loads((tmp_path / "r.json").read_text())
    checks = [check for bundle in result["bundles"] for check in bundle["checks"]]
    assert result["passed"] and result["bundles"][0]["bundle"].endswith(HOSTILE)
    assert [check["name"] for check in checks if check["status"] != "passed"] == ["fp16 arithmetic"]
    junit = ElementTree.parse(tmp_path / "r.xml")
    assert (len(junit.findall("*/testcase")), len(junit.findall("*/*/skipped"))) == (len(checks), 1)

    cli("validate", f"artifacts/{HOSTILE}", "--inputs", f"{HOSTILE}.npy", "--html", "own.html")
    for name in ("r.html", "own.html", "summary.md"):
        text = (tmp_path / name).read_text()
        assert "<script>" not in text and "\x1b" not in text and "script" in text
    assert "[a](b)" not in (tmp_path / "summary.md").read_text()
    page = (tmp_path / "r.html").read_text()
    assert (
        page.count("<audio") == 2
        and page.count('class="swatches"') == 2
        and "http" not in page.replace("http-equiv", "")
    )


def test_strict_fails_on_what_was_not_run(cli, exported):
    assert "1 not run" in cli("validate", exported(HEAD, "onnx", "fp16"), "--device", "cpu").out
    cli("validate", exported(HEAD, "onnx", "fp16"), "--device", "cpu", "--strict", status=1)
    cli("validate", exported(HEAD), "--strict")


def test_nothing_to_check_is_no_success(cli, exported):
    assert "no bundle" in cli("validate", status=2).err
    assert "no check" in cli("validate", exported(HEAD), "--only", "other", status=2).err


def test_bench_names_the_fastest_valid_variant(cli, copied, tmp_path):
    cli("torchscript", "wavenet", checkpoint(VOICE), "-o", bundle := copied(VOICE))
    shown = cli("bench", bundle, "--device", "cpu", "--batch", 1, "--rounds", 1, "--json", "b.json").out
    (result,) = json.loads((tmp_path / "b.json").read_text())["bundles"]
    timings = {row["variant"]: row for row in result["timings"]}
    assert timings.keys() == {"eager", "onnx fp32", "torchscript fp32"}
    best = result["leaders"]["1"]
    assert best[0] == min(timings.keys() - {"eager"}, key=lambda name: timings[name]["median_ms"])
    assert result["fastest"]["1"] == (best[0] if len(best) == 1 else None)
    assert all(timings["onnx fp32"][key] > 0 for key in ("p99_ms", "real_time_factor", "first_audio_ms"))
    assert all(variant["load_seconds"] > 0 for variant in result["variants"])
    eager, onnx, _ = (variant["peak_megabytes"] for variant in result["variants"])
    assert sys.platform != "linux" or 0 < onnx < eager  # only one of them imports torch
    assert shown.startswith(f"{bundle}, on ") and best[0] in shown.splitlines()[-1]


@pytest.mark.parametrize(
    ("seconds", "rounds", "words", "winners"),
    [
        ([1.0, 1.01, 1.02], 5, "about as fast as", ["ours", "theirs"]),
        ([0.5, 0.6, 0.7, 1.5, 1.6], 5, "about as fast as", ["ours", "theirs"]),  # a good median, and wild calls
        ([0.9, 0.9, 0.9], 1, "about as fast as", ["ours", "theirs"]),  # one round cannot show the drift
        ([0.9, 0.9, 0.9], 5, "1.1× as fast as", ["ours"]),
        ([2.0, 2.06, 2.1], 1, "2.0× as slow as", ["theirs"]),
    ],
)
def test_no_winner_is_called_within_the_noise(seconds, rounds, words, winners):
    ours, theirs = Calls(seconds, rounds), Calls([1.02, 1.03, 1.04], rounds)
    assert speed_in_words(ours, theirs) == words
    assert leaders({"theirs": theirs, "ours": ours}) == winners
    result = Benchmark("b", "here", "rows", [], leaders={1: winners})
    assert ("no winner" in result.conclusion()) == (result.to_json()["fastest"][1] is None) == (len(winners) > 1)


def test_every_gated_check_shows_what_it_was_allowed(exported):
    for case, names in ((VOICE, {"forward", "generate", "speech", "stream", "batch"}), (HEAD, {"predict", "sample"})):
        checks = genexport.validate(exported(case, "onnx", "fp16")).checks
        pattern = r"KL \S+ bits \(allowed 0.01\), likelihood \S+ bits \(allowed 0.01 \+ \S+ for sampling noise\)"
        assert {check.name for check in checks if re.search(pattern, check.detail)} == names


def test_a_gate_that_fails_on_likelihood_gives_that_margin():
    outcome = gate(torch.zeros(100), torch.full((100,), 0.1))
    assert not outcome.passed and outcome.error > outcome.tolerance == pytest.approx(0.01)


def heights(page, kind):
    """In the picture, so a larger value has a smaller one."""
    lines = re.findall(rf'class="{kind}" points="([^"]+)"', page)
    return np.array([float(point.split(",")[1]) for line in lines for point in line.split()])


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_the_page_shows_the_tolerance_and_the_target(cli, copied, precision):
    audio = read_wav(HELLO)[0][20 * 256 : 60 * 256 + 1]
    np.save("mel.npy", mel_of(audio))
    np.save("audio.npy", audio)
    bundle = copied("wavenet-speech-mulaw", "onnx", precision)
    cli("validate", bundle, "--inputs", "mel.npy", "--targets", "audio.npy", "--only", "own inputs", "--html", "r.html")
    page = Path("r.html").read_text()
    assert page.count("<audio") == 3 and "<figcaption>Target" in page and wav(audio, 22050) in page
    assert len(heights(page, "error")) > 100 and (heights(page, "error") > heights(page, "tolerance")).all()


def test_one_bad_draw_among_many_crosses_the_tolerance_line():
    errors, tolerances = np.full(50_000, 1e-3), np.full(50_000, 1e-2)
    errors[777], tolerances[777] = 1e-4, 1e-5
    lines = chart(ErrorChart("", errors, tolerances))
    error, tolerance = (heights(f'class="a" points="{lines[key]}"', "a") for key in ("errors", "tolerances"))
    assert (error < tolerance).sum() == 1
