"""Checkpoints as users really have them."""

import argparse
import os
import pickle
import shutil
import sys
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

from genexport import InputError, reference
from genexport.reference.checkpoints.loader import Source
from genexport.reference.pixelloss.loader import PixelLossLoader
from genexport.reference.wavenet.loader import WaveNetLoader
from support import CASES, HEAD, SPEAKERS, VOICE, checkpoint, random_head, random_wavenet, run

CONFIG = CASES / VOICE / "hparams.json"
CLEAN = WaveNetLoader().load(Source(checkpoint(VOICE)))
STATE = CLEAN.weights


def load(path, **options):
    return WaveNetLoader().load(Source(path, **{"config": CONFIG} | options))


def assert_same_model(loaded, tolerance=0.0):
    assert loaded.config == CLEAN.config
    torch.testing.assert_close(loaded.module.state_dict(), CLEAN.module.state_dict(), atol=tolerance, rtol=0)


def prefixed(prefix, state=STATE):
    return {prefix + key: x for key, x in state.items()}


def respelt(key):
    return key.replace("weight_g", "parametrizations.weight.original0").replace(
        "weight_v", "parametrizations.weight.original1"
    )


@pytest.mark.parametrize(
    "content",
    [
        STATE,
        *({key: STATE, "step": 3} for key in ("state_dict", "model", "generator_state_dict")),
        *(
            prefixed(p)
            for p in ("module.", "_orig_mod.", "model.", "module._orig_mod.model.", "model._orig_mod.module.")
        ),
        {"state_dict": prefixed("model."), "pytorch-lightning_version": "2.5", "optimizer_states": [{"state": {}}]},
        {"state_dict": STATE, "loss": np.float64(1.5), "step": np.int64(3), "curve": np.ones(3, np.float32)},
        {"state_dict": STATE, "args": argparse.Namespace(data=CASES)},
        {respelt(key): x for key, x in STATE.items()},
        CLEAN.module.state_dict(),
        {key: x.double() for key, x in STATE.items()},
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_containers_prefixes_and_spellings(tmp_path, content, zipped):
    torch.save(content, tmp_path / "é model.ckpt", _use_new_zipfile_serialization=zipped)
    assert_same_model(load(tmp_path / "é model.ckpt"))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 5e-3), (torch.bfloat16, 5e-2)])
def test_narrow_weights(tmp_path, dtype, tolerance):
    safetensors.torch.save_file({key: x.to(dtype) for key, x in STATE.items()}, tmp_path / "m.safetensors")
    assert_same_model(load(tmp_path / "m.safetensors"), tolerance)


def test_tensors_saved_on_cuda(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(STATE, tmp_path / "m.pth")
    with zipfile.ZipFile(tmp_path / "m.pth") as archive:
        assert b"cuda:3" in archive.read("m/data.pkl")
    assert_same_model(load(tmp_path / "m.pth"))


def test_a_folder_as_accelerate_saves_it(tmp_path):
    (folder := tmp_path / "epoch-0001_loss-0.5").mkdir()
    for name in ("pytorch_model.bin", "optimizer.bin", "scheduler.bin", "random_states_0.pkl"):
        torch.save(STATE, folder / name)
    shutil.copy(CONFIG, tmp_path)
    assert_same_model(load(folder, config=None))
    torch.save(STATE, folder / "pytorch_model_1.bin")
    with pytest.raises(InputError, match=r"pytorch_model\.bin, pytorch_model_1\.bin"):
        load(folder)


@pytest.mark.parametrize("name", ["m.pt", "m.safetensors"])
@pytest.mark.parametrize("seed", range(6))
def test_a_saved_model_holds_its_config(tmp_path, name, seed):
    model = random_wavenet(seed)
    reference.save(model, tmp_path / name)
    loaded = load(tmp_path / name, config=None)
    mel, speaker = torch.rand(1, model.cin_channels, 1), torch.tensor([0]) if model.config.n_speakers else None
    noise = torch.rand(1, model.config.hop_size, 2)
    assert loaded.origin == "the checkpoint"
    torch.testing.assert_close(loaded.module.generate(mel, noise, speaker), model.generate(mel, noise, speaker))


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("save", [torch.save, lambda content, path: path.write_bytes(pickle.dumps(content, 2))])
def test_a_pickle_never_runs(tmp_path, save):
    save({"state_dict": {}, "extra": Payload(tmp_path / "ran")}, tmp_path / "m.pth")
    with pytest.raises(InputError, match="wants to run code"):
        load(tmp_path / "m.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (checkpoint(VOICE).read_bytes()[:40_000], "truncated"),
        (checkpoint(SPEAKERS).read_bytes()[:40_000], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>Quota exceeded</html>", "HTML page"),
        (checkpoint(HEAD).read_bytes(), "holds pixelloss"),
    ],
    ids=range(6),
)
def test_broken_files_are_named(cli, tmp_path, content, cause):
    (tmp_path / "m.pth").write_bytes(content)
    error = cli("onnx", "wavenet", "m.pth", status=2).err
    assert "m.pth" in error and cause in error and len(error.splitlines()) <= 3
    assert not (tmp_path / "artifacts").exists()


def without(part):
    return {key: x for key, x in STATE.items() if part not in key}


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"dil_tanh.0.conv.weight": torch.ones(1)}, "ESPnet"),
        (STATE | {"first_conv.bias": torch.full((16,), torch.nan)}, "first_conv.bias holds NaN"),
        (without("conv_layers.2.conv1x1_out.bias"), "missing tensors: conv_layers.2.conv1x1_out.bias"),
        (STATE | {"extra.weight": torch.ones(1)}, "unexplained tensors: extra.weight"),
        (STATE | {"conv_layers.1.conv.bias": torch.ones(3)}, "size mismatch for conv_layers.1.conv.bias"),
        (without("upsample"), "no upsampler"),
        (without("conv1x1c"), "no mel"),
        (STATE | {"conv_layers.0.conv1x1g.weight": torch.ones(32, 4, 1)}, "no speaker embedding"),
        (prefixed("ema.") | prefixed("net."), "several WaveNets"),
    ],
    ids=range(9),
)
def test_wrong_tensors_are_named(tmp_path, state, cause):
    torch.save(state, tmp_path / "m.pth")
    with pytest.raises(InputError, match=cause):
        load(tmp_path / "m.pth")


def fractalgen(main, guiding, **more):
    state = prefixed("next_fractal.next_fractal.", main.state_dict()) | {"generator.norm.weight": torch.ones(3)}
    state |= prefixed("generator.guiding_pixel_loss.", guiding.state_dict())
    return {"model": state, "args": argparse.Namespace(model="fractalmar_in64"), **more}


def test_an_option_picks_the_guiding_head(tmp_path):
    torch.save(fractalgen(reference.PixelLoss(6, 8, 1, 4), reference.PixelLoss(5, 16, 2, 4)), tmp_path / "m.pth")
    widths = [
        PixelLossLoader().load(Source(tmp_path / "m.pth", options={"head": head})).config["width"]
        for head in (None, "guiding")
    ]
    assert widths == [8, 16]
    with pytest.raises(InputError, match=r"--head generator\.guiding_pixel_loss"):
        PixelLossLoader().load(Source(tmp_path / "m.pth", options={"head": "other"}))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_huge_checkpoint_is_not_read(tmp_path):
    head = reference.PixelLoss(6, 8, 1, 4)
    torch.save(fractalgen(head, head, optimizer={"state": torch.empty(300_000_000)}), tmp_path / "m.pth")
    program = "import genexport; genexport.export('pixelloss', 'm.pth'); print(open('/proc/self/status').read())"
    peak = run(sys.executable, "-c", program, cwd=tmp_path).split("VmHWM:")[1].split()[0]
    (tmp_path / "m.pth").unlink()
    assert int(peak) * 1024 < 1e9


def test_a_live_module_is_left_unchanged(tmp_path):
    import genexport

    for name, model in (("wavenet", random_wavenet(3).train()), ("pixelloss", random_head(3).train().double())):
        before, seed = {key: x.clone() for key, x in model.state_dict().items()}, torch.get_rng_state()
        genexport.export(name, model, out=tmp_path / name)
        torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
        assert model.training and all(x.requires_grad for x in model.parameters())
        assert torch.equal(seed, torch.get_rng_state())
