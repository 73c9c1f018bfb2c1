"""Weights outside the ONNX files."""

import os
import shutil
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch

import genexport
from genexport.exporter.formats.onnx import writer
from support import HEAD, assert_conforms, checkpoint, edit_manifest, model_of

DATA = "weights.fp32.onnx.data"
WIDE = """
    import torch
    from genexport import Recipe

    def build(weights):
        layers = [torch.nn.Linear(*weights[name].shape[::-1]) for name in weights if name.endswith("weight")]
        return torch.nn.Sequential(*layers)

    def inputs(module, batch):
        return {"x": torch.randn(batch, module[0].in_features)}

    recipe = Recipe(build, inputs, axes={"batch": (1, 4)})
"""


@pytest.fixture
def no_room(monkeypatch):
    monkeypatch.setattr(writer, "SHARING_FROM_BYTES", 0)
    monkeypatch.setattr(writer, "MAX_FILE_BYTES", 0)


def size(bundle, *patterns):
    return sum(path.stat().st_size for pattern in patterns for path in bundle.glob(pattern))


@pytest.mark.parametrize("case", [HEAD, "wavenet-speech-mulaw"])
def test_graphs_share_one_copy_of_their_weights(exported, tmp_path, monkeypatch, case):
    inline = exported(case)
    monkeypatch.setattr(writer, "SHARING_FROM_BYTES", 0)
    bundle = genexport.export(model_of(case), checkpoint(case), out=tmp_path / "b")
    assert not list(inline.glob("*.data")) and size(bundle, DATA, "*.onnx") < 0.9 * size(inline, "*.onnx")
    moved = shutil.move(bundle, tmp_path / "moved")
    links = shutil.copytree(moved, tmp_path / "links", copy_function=os.symlink)  # as some build systems lay it out
    for folder in (moved, links):
        assert_conforms(case, genexport.load(folder))
    for path in moved.glob("*.onnx"):  # without genexport
        onnx.checker.check_model(path, full_check=True)
        onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def test_int8_weights_go_there_too(no_room, tmp_path):
    bundle = genexport.export("pixelloss", checkpoint(HEAD), out=tmp_path, precision="int8")
    assert size(bundle, "weights.int8.onnx.data") > size(bundle, "*.onnx")


def test_a_data_file_is_hashed_served_and_retired_like_any_other(no_room, cli):
    cli("onnx", "pixelloss", checkpoint(HEAD), "-o", "b")
    cli("triton", "b", "-o", "models")
    assert_conforms(HEAD, genexport.load("models/b/1/bundle"))
    assert f"{DATA} (" in cli("inspect", "b").out

    loaded = genexport.load("b")
    Path("b", DATA).write_bytes(Path("b", DATA).read_bytes()[::-1])
    with pytest.raises(genexport.InputError, match=f"{DATA} has changed since its bundle was loaded"):
        loaded.session("predict")
    with pytest.raises(genexport.InputError, match=f"{DATA} has changed since it was exported"):
        genexport.load("b")
    cli("torchscript", "pixelloss", checkpoint("pixelloss-bare"), "-o", "b", "--force")
    assert not Path("b", DATA).exists()


def test_weights_from_a_file_that_the_graph_is_not_given_fail_validation(no_room, tmp_path):
    bundle = genexport.export("pixelloss", checkpoint(HEAD), out=tmp_path)
    edit_manifest(bundle, lambda manifest: manifest["artifacts"][0]["graphs"]["sample"].update(data=[]))
    assert f"weights from {DATA}" in genexport.validate(bundle, only="purity").failures[0].detail


def export_layers(users_code, width, count):
    users_code("wide", WIDE)
    module, x = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(count))), torch.randn(3, width)
    with torch.no_grad():
        expected = module(x)
    torch.save(module.state_dict(), "wide.pt")
    del module
    bundle = genexport.export("wide:recipe", "wide.pt", out="b")
    torch.testing.assert_close(genexport.load(bundle)(x), expected, atol=1e-5, rtol=0)
    return bundle


def test_a_recipes_weights(no_room, users_code):
    bundle = export_layers(users_code, 64, 3)
    assert size(bundle, DATA) >= 3 * 64 * 64 * 4 > size(bundle, "*.onnx")


@pytest.mark.skipif(not os.environ.get("GENEXPORT_LARGE"), reason="needs 16 GB of memory: set GENEXPORT_LARGE=1")
def test_a_model_of_over_2_gb(users_code):
    bundle = export_layers(users_code, 8192, 9)
    assert size(bundle, DATA) > 2**31
    assert genexport.validate(bundle, recipe="wide:recipe").passed
