import resource
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import genexport
from support import CASES, COMMAND, HEAD, SPEAKERS, VOICE, checkpoint, expected, log_mel, read_wav, snapshot

MEL = expected(VOICE)["generate_mel"].astype(np.float16).astype(np.float32)
COND = np.load(CASES / HEAD / "conditions.npy")


def test_the_demo_speaks_its_sentence(cli):
    cli("demo", "-o", "out")
    (audio, rate), (recording, _) = read_wav("out/demo.wav"), read_wav(CASES / "wavenet-speech-mulaw" / "hello.wav")
    assert (rate, len(audio)) == (22050, 208 * 256)
    assert np.corrcoef(log_mel(audio)[:-1].ravel(), log_mel(recording).ravel())[0, 1] > 0.8


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("m.npy", lambda path: np.save(path, MEL)),
        ("ça va [1].npy", lambda path: np.save(path, MEL.T.astype(">f8"))),
        ("m.npy", lambda path: np.save(path, MEL[None].astype(np.float16))),
        ("m.npz", lambda path: np.savez(path, MEL.T[None])),
        ("m.npz", lambda path: np.savez_compressed(path, mel=MEL, audio=np.zeros(9))),
        ("m.pt", lambda path: torch.save(torch.tensor(MEL, requires_grad=True), path)),
        ("m.pt", lambda path: torch.save({"mel": torch.tensor(MEL.T).half(), "text": "hello"}, path)),
    ],
    ids=range(7),
)
def test_mels_as_users_save_them(cli, exported, name, save):
    save(name)
    cli("run", exported(VOICE), name, "-o", "a.wav", "--seed", 3)
    np.testing.assert_allclose(
        read_wav("a.wav")[0], genexport.load(exported(VOICE)).generate(MEL, seed=3), atol=1 / 32768
    )


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (MEL * np.nan, "NaN"),
        (MEL[:, :0], "no frames"),
        (MEL[:19], "takes 20 bands"),
        (np.zeros(9000), "waveform"),
        (np.zeros((1, 9000)), "waveform"),
        (np.zeros((20, 20)), "--layout"),
        (np.stack([MEL, MEL]), "Save each alone"),
        (MEL * 20 - 50, "zero mean and unit variance"),
        (np.array([{}]), "Python objects"),
    ],
    ids=range(9),
)
def test_bad_mels_are_refused_before_anything_is_written(cli, exported, array, cause):
    np.save("good.npy", MEL)
    np.save("bad.npy", array)
    error = cli("run", exported(VOICE), "good.npy", "bad.npy", "-o", "out", status=2).err
    assert "bad.npy" in error and cause in error and not Path("out").exists()


def test_options_settle_a_square_mel_a_range_a_speaker_and_a_rate(cli, exported):
    square = np.random.default_rng(0).normal(size=(20, 20))
    np.save("m.npy", square)
    command = ("run", exported(SPEAKERS), "m.npy", "-o", "a.wav", "--seed", 0, "--layout", "frames-first")
    assert "needs a speaker" in cli(*command, status=2).err
    assert "between 0 and 1" in cli(*command, "--speaker", 2, status=2).err
    assert "--cfg does not apply" in cli(*command, "--cfg", 2, status=2).err
    cli(*command, "--speaker", 2, "--any-range", "--sample-rate", 8000)
    audio, rate = read_wav("a.wav")
    np.testing.assert_allclose(
        audio, genexport.load(exported(SPEAKERS)).generate(square.T, 0, speaker=2), atol=1 / 32768
    )
    assert rate == 8000


def test_an_unknown_rate_is_asked_for_when_a_wav_is_written(cli):
    torch.save(torch.load(checkpoint("wavenet-amphion-mulaw")), "bare.pth")
    np.save("m.npy", MEL)
    cli("onnx", "wavenet", "bare.pth", "--set", "family=amphion", "--set", "stacks=2")
    assert "--sample-rate" in cli("run", "artifacts/wavenet-bare", "m.npy", "-o", "a.wav", status=2).err


@pytest.mark.parametrize("options", [(), ("--parallel",)])
def test_a_folder_of_mels(cli, exported, options):
    Path("in").mkdir()
    for i in range(1, 6):
        np.save(f"in/{i}-feats.npy", np.tile(MEL, i))
    np.save("in/1-wave.npy", np.zeros(9000))
    cli("run", exported(VOICE), "in", "-o", "out", *options)
    assert [len(read_wav(path)[0]) for path in sorted(Path("out").iterdir())] == [
        MEL.shape[1] * 16 * i for i in range(1, 6)
    ]


def test_two_inputs_never_share_an_output(cli, exported):
    np.save("a.npy", MEL)
    np.savez("A.npz", MEL)
    assert "both be written" in cli("run", exported(VOICE), "a.npy", "A.npz", "-o", "out", status=2).err
    assert "cannot all be written" in cli("run", exported(VOICE), "a.npy", "A.npz", "-o", "out.wav", status=2).err
    assert "is an input" in cli("run", exported(HEAD), "a.npy", "-o", ".", status=2).err


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM, "full disk"])
def test_an_interrupted_run_keeps_the_earlier_output(exported, tmp_path, fault):
    np.save(tmp_path / "m.npy", np.tile(MEL, 5000))
    (out := tmp_path / "out").mkdir()
    (out / "a.wav").write_text("earlier")

    def prepare():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if fault == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    command = [*COMMAND, "run", exported(VOICE), tmp_path / "m.npy", "-o", out / "a.wav"]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=prepare)
    while fault != "full disk" and process.poll() is None and not any(p.stat().st_size for p in out.glob(".*")):
        time.sleep(0.02)
    if fault != "full disk":
        process.send_signal(fault)
    assert "Traceback" not in process.communicate()[1] and process.returncode
    left = snapshot(out)
    assert left.pop("a.wav") == b"earlier" and (fault == signal.SIGKILL or not left)


def test_conditions_to_pixels(cli, exported):
    cond = np.tile(COND, (9, 1))  # more than one slice of the file
    np.save("c.npy", cond)
    cli("run", exported(HEAD), "c.npy", "-o", "p.npy", "--seed", 1, "--cfg", 2, "--temperature", 1.1)
    np.testing.assert_array_equal(np.load("p.npy"), genexport.load(exported(HEAD)).draw([cond], 1.1, 2, seed=1).ids)
    np.save("grid.npy", COND[:15].reshape(3, 5, -1))
    cli("run", exported(HEAD), "grid.npy", "-o", "p.png")
    with Image.open("p.png") as image:
        assert image.size == (5, 3)
    assert "must be even" in cli("run", exported(HEAD), "grid.npy", "-o", "p.png", "--cfg", 2, status=2).err
