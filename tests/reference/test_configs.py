import json
import shutil

import numpy as np
import pytest
import torch
import yaml

from genexport import InputError, reference
from genexport.reference.checkpoints.loader import Source
from genexport.reference.wavenet.loader import WaveNetLoader
from support import CASES, SPEAKERS, VOICE, checkpoint

AMPHION = "wavenet-amphion-mulaw"
HPARAMS = json.loads((CASES / VOICE / "hparams.json").read_text())
ARGS = json.loads((CASES / AMPHION / "args.json").read_text())


def config_of(case, **options):
    return WaveNetLoader().load(Source(checkpoint(case), **options)).config


@pytest.mark.parametrize(
    ("case", "name", "text"),
    [
        (VOICE, "c.json", "\ufeff" + json.dumps(HPARAMS, indent=1).replace("\n", "\r\n")),
        (VOICE, "c.json", json.dumps(HPARAMS | {"optimizer_params": {"lr": 1e-3}, "max_time_sec": None})),
        (VOICE, "c.json", json.dumps({key: x for key, x in HPARAMS.items() if key not in ("sample_rate", "hop_size")})),
        (VOICE, "c.yaml", "\ufeff" + yaml.dump(HPARAMS).replace("0.55", "55e-2").replace("\n", "\r\n")),
        (AMPHION, "c.json", "// 配置\n" + json.dumps(ARGS, indent=1).replace("\n }", ", /* end */\n }")),
    ],
    ids=range(5),
)
def test_configs_as_editors_save_them(tmp_path, case, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert config_of(case, config=tmp_path / name) == config_of(case)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps(HPARAMS | {"layers": 24}).encode(), "layers is 24, but the weights in .* have 6"),
        (json.dumps(HPARAMS | {"hop_size": 275}).encode(), "hop is 275, .* multiply to 16"),
        (json.dumps(HPARAMS | {"stacks": 4}).encode(), "stacks is 4, which does not divide the 6"),
        (json.dumps(HPARAMS | {"stacks": "two"}).encode(), "stacks is 'two', but must be a whole number"),
        (json.dumps(HPARAMS | {"input_type": "mulaw-quantize"}).encode(), "one-hot"),
        (json.dumps({key: x for key, x in HPARAMS.items() if key != "stacks"}).encode(), "--set stacks=N"),
        (json.dumps(HPARAMS).encode("utf-16"), "UTF-8"),
        (b'{"stacks": 2, "stacks": 3}', "Duplicate key"),
        (b"{", "not valid JSON"),
        (b"[1]", "keys and values"),
    ],
    ids=range(10),
)
def test_bad_configs_are_refused(tmp_path, content, cause):
    (tmp_path / "c.json").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        config_of(VOICE, config=tmp_path / "c.json")


def test_the_order_of_configs_beside_a_checkpoint(cli, tmp_path):
    shutil.copy(checkpoint(VOICE), "voice.pth")
    for stacks, name in ((1, "args.json"), (2, "hparams.json"), (3, "voice.json")):
        (tmp_path / name).write_text(json.dumps(HPARAMS | {"stacks": stacks}))
        shown = cli("inspect", "voice.pth").out
        assert f"from {name}" in shown and f"stacks: {stacks}" in shown
    assert "stacks: 6" in cli("inspect", "voice.pth", "--set", "stacks=6").out


@pytest.mark.parametrize(
    ("case", "settings", "missing"),
    [
        (AMPHION, {}, "family, stacks"),
        (AMPHION, {"family": "r9y9-0.2", "stacks": "2"}, "postprocess, global_gain_scale"),
        (SPEAKERS, {"stacks": "2"}, "input_type, log_scale_min, legacy"),
    ],
)
def test_nothing_is_guessed(case, settings, missing):
    with pytest.raises(InputError, match=f"do not say {missing},"):
        config_of(case, config={}, settings=settings)


def test_two_settings_are_enough_for_amphion():
    config = config_of(AMPHION, config={}, settings={"family": "amphion", "stacks": "2"})
    assert config == config_of(AMPHION) | {"sample_rate": None}


def test_matching_presets_are_offered_and_work(cli):
    model = reference.WaveNet(reference.WaveNetConfig("r9y9-0.2", 24, 4, 128, 256, 128, 30, cin_pad=2))
    torch.save(model.state_dict(), "bare.pth")
    error = cli("onnx", "wavenet", "bare.pth", status=2).err
    assert "--preset r9y9-mol" in error and "gaussian" not in error and "--set stacks=N" in error
    assert "global_gain_scale: 0.55" in cli("inspect", "bare.pth", "--preset", "r9y9-mol").out
    assert "have 30" in cli("inspect", "bare.pth", "--preset", "r9y9-gaussian", status=2).err


def test_a_bare_head_needs_its_head_count(cli):
    torch.save(reference.PixelLoss(256, 64, 1, 4).state_dict(), "bare.pth")
    error = cli("onnx", "pixelloss", "bare.pth", status=2).err
    assert "--set num_heads=N" in error and "--preset fractalmar_large_in256" in error
    assert "does not divide" in cli("onnx", "pixelloss", "bare.pth", "--set", "num_heads=5", status=2).err


@pytest.mark.parametrize(
    ("key", "value", "expectation"),
    [
        ("stacks", True, "a whole number from 1 up"),
        ("stacks", 2.5, "a whole number from 1 up"),
        ("stacks", None, "a whole number from 1 up"),
        ("stacks", "1e999", "a whole number from 1 up"),
        ("sample_rate", [], "a whole number from 1 up, or none"),
        ("global_gain_scale", "nan", "a finite number"),
        ("legacy", "perhaps", "true or false"),
        ("postprocess", 0, "one of none, inv_preemphasis"),
        ("upsample_scales", [4, 0], "a list of whole numbers"),
    ],
)
def test_a_wrong_value_is_named_with_what_it_must_be(key, value, expectation):
    with pytest.raises(InputError) as refusal:
        config_of(VOICE, settings={key: value})
    assert str(refusal.value) == f"--set: {key} is {value!r}, but must be {expectation}."


def test_values_may_be_written_out_or_come_from_numpy():
    written = {"stacks": "2.0", "upsample_scales": "[4, 4]", "postprocess": "INV_preemphasis", "legacy": np.False_}
    assert config_of(VOICE, settings=written | {"layers": np.int64(6), "hop_size": "None"}) == config_of(VOICE)


def test_bad_settings(cli):
    for setting, cause in (
        ("stack=2", "Did you mean stacks?"),
        ("stacks", "KEY=VALUE"),
        ("postprocess=inv_preemphasis", "not apply"),
    ):
        assert cause in cli("onnx", "wavenet", checkpoint(AMPHION), "--set", setting, status=2).err


@pytest.mark.parametrize(("layers", "stacks", "cause"), [(24, 1, "dilation is 8,388,608"), (130, 65, "layer count")])
def test_limits(layers, stacks, cause):
    with pytest.raises(InputError, match=cause):
        reference.WaveNetConfig("amphion", layers, stacks, 8, 8, 8, 3)
