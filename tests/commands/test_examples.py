"""Bundles work without genexport."""

import sys

import numpy as np
import pytest

from support import CASES, ROOT, SPEAKERS, expected, log_mel, read_wav, run

SPEECH = "wavenet-speech-mulaw"
ALONE = "import runpy, sys; sys.modules['genexport'] = None; sys.argv.pop(0); runpy.run_path(sys.argv[0])"
PROGRAMS = {
    "onnxruntime": ("onnx", [sys.executable, "-c", ALONE, ROOT / "examples" / "vocode_onnx.py"]),
    "torch": ("torchscript", [sys.executable, "-c", ALONE, ROOT / "examples" / "vocode_torchscript.py"]),
    "node": ("onnx", ["node", ROOT / "examples" / "node" / "vocode.mjs"]),
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_mel_becomes_speech(exported, tmp_path, program):
    format, command = PROGRAMS[program]
    if program == "node" and not (ROOT / "examples" / "node" / "node_modules").exists():
        pytest.skip("needs npm install in examples/node")
    assert len(command[-1].read_text().splitlines()) <= 40
    np.save(tmp_path / "m.npy", np.ascontiguousarray(np.load(CASES / SPEECH / "hello-feats.npy")[:50]))
    run(*command, exported(SPEECH, format), tmp_path / "m.npy", tmp_path / "a.wav")
    audio, recording = read_wav(tmp_path / "a.wav")[0], read_wav(CASES / SPEECH / "hello.wav")[0][: 50 * 256]
    assert np.corrcoef(log_mel(audio).ravel(), log_mel(recording).ravel())[0, 1] > 0.8

    np.save(tmp_path / "m.npy", np.ascontiguousarray(expected(SPEAKERS)["generate_mel"].T[:3]))
    run(*command, exported(SPEAKERS, format), tmp_path / "m.npy", tmp_path / "a.wav", 2)
    assert len(read_wav(tmp_path / "a.wav")[0]) == 48
