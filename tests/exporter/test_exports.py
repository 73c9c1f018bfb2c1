import os

import numpy as np
import onnx
import pytest
import torch

import genexport
from genexport.exporter.wavenet import forward, generate, history
from genexport.reference import PixelLoss
from genexport.validation.formats.onnx import onnx_nodes
from support import (
    COMMAND,
    HEAD,
    HEADS,
    ROOT,
    VOICE,
    WAVENETS,
    assert_conforms,
    checkpoint,
    random_head,
    random_wavenet,
    run,
    snapshot,
)

SEEDS = range(int(os.environ.get("GENEXPORT_RANDOM_CONFIGS", "12")))


@pytest.mark.parametrize("format", ["native", "onnx", "torchscript"])
@pytest.mark.parametrize("case", WAVENETS + HEADS)
def test_artifacts_agree_with_upstream(exported, case, format):
    assert_conforms(case, genexport.load(exported(case, format)))


def assert_generates_like_eager(model, bundle):
    random, speaker = np.random.default_rng(0), 0 if model.config.n_speakers else None
    mel = random.random((model.cin_channels, 1), np.float32)
    noise = random.random((model.config.hop_size, 2), np.float32)
    eager = model.generate(torch.tensor(mel)[None], torch.tensor(noise)[None], _ids(speaker))[0]
    # Free runs of a random network drift apart, so only their start is compared.
    np.testing.assert_allclose(
        genexport.load(bundle).generate(mel, noise=noise, speaker=speaker)[:6], eager[:6], atol=1e-3
    )


def _ids(speaker):
    return None if speaker is None else torch.tensor([speaker])


@pytest.mark.parametrize("seed", SEEDS)
def test_random_wavenets_raise_no_false_alarm(tmp_path, seed):
    model = random_wavenet(seed)
    assert_generates_like_eager(
        model, genexport.export("wavenet", model, ("onnx", "onnx", "torchscript")[seed % 3], tmp_path)
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_random_heads_raise_no_false_alarm(tmp_path, seed):
    model = random_head(seed)
    bundle = genexport.export("pixelloss", model, ("onnx", "onnx", "torchscript")[seed % 3], tmp_path)
    target, cond = torch.zeros(1, 3, 1, 1), [torch.randn(1, model.config.c_channels)]
    torch.testing.assert_close(genexport.load(bundle)(target, cond), model(target, cond), atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_models_compile_to_native_code(tmp_path, monkeypatch, seed):
    if seed % 3 == 0:
        monkeypatch.setattr(generate, "SMALL_TAP", 0)  # as for a large model
    model = random_wavenet(100 + seed)
    assert_generates_like_eager(model, genexport.export("wavenet", model, "native", tmp_path / "voice"))
    assert genexport.export("pixelloss", random_head(100 + seed), "native", tmp_path / "head").exists()


def test_attention_with_scores_beyond_the_range_of_exp(tmp_path):
    torch.manual_seed(0)
    head = PixelLoss(8, 16, 2, 2).eval()
    with torch.no_grad():
        for block in head.blocks:
            block.attn.qkv.weight[:32] *= 20  # queries and keys
    target, cond = head.normalise(torch.randint(256, (200, 3))), [torch.randn(200, 8)]
    logits = genexport.load(genexport.export("pixelloss", head, out=tmp_path)).predict(target, cond)[0]
    torch.testing.assert_close(logits, head.predict(target, cond)[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("kernel", [2, 3, 4])
@pytest.mark.parametrize("small_tap", [0, generate.SMALL_TAP])
def test_both_nestings_with_dilations_past_the_chunk(tmp_path, monkeypatch, kernel, small_tap):
    monkeypatch.setattr(generate, "SMALL_TAP", small_tap)
    model = random_wavenet(kernel, layers=8, stacks=1, kernel_size=kernel, upsample_scales=(5, 5, 11))
    assert_generates_like_eager(model, genexport.export("wavenet", model, out=tmp_path))


@pytest.mark.parametrize("format", ["onnx", "torchscript"])
def test_histories_too_long_to_cut_into_blocks(tmp_path, monkeypatch, format):
    monkeypatch.setattr(history, "MAX_BLOCKS", 2)
    model = random_wavenet(0, layers=8, stacks=1, kernel_size=3, upsample_scales=(5, 5, 11))
    assert_generates_like_eager(model, genexport.export("wavenet", model, format, tmp_path))


@pytest.mark.parametrize(("layers", "stacks"), [(1, 1), (6, 2), (8, 1)])
def test_tiled_taps_at_lengths_that_are_not_whole_tiles(tmp_path, monkeypatch, layers, stacks):
    monkeypatch.setattr(forward, "LEAST_TILED_WIDTH", 0)
    model = random_wavenet(layers, layers=layers, stacks=stacks, kernel_size=3, upsample_scales=(3, 7))
    bundle = genexport.export("wavenet", model, out=tmp_path)
    assert "Mod" in {node.op_type for node in onnx.load(bundle / "forward.fp32.onnx").graph.node}
    assert_generates_like_eager(model, bundle)

    session, random = genexport.load(bundle).session("forward"), np.random.default_rng(0)
    inputs = {
        p.name: random.random(p.sized({"samples": 300, "batch": 3}), np.float32) for p in session.signature.inputs
    }
    inputs["state"] *= 0
    whole, state, pieces = session.run(inputs), inputs["state"], []
    for cut in (slice(0, 1), slice(1, 130), slice(130, 300)):
        outputs = session.run({"x": inputs["x"][cut], "condition": inputs["condition"][cut], "state": state})
        state, pieces = outputs["next_state"], [*pieces, outputs["logits"]]
    np.testing.assert_allclose(np.concatenate(pieces), whole["logits"], atol=1e-4)
    np.testing.assert_allclose(state, whole["next_state"], atol=1e-4)


@pytest.mark.parametrize("case", ["wavenet-speech-mixture", "wavenet-speech-mulaw"])
def test_tiled_taps_leave_room_in_the_tolerance_on_trained_voices(tmp_path, monkeypatch, case):
    monkeypatch.setattr(forward, "LEAST_TILED_WIDTH", 0)
    report = genexport.validate(genexport.export("wavenet", checkpoint(case), out=tmp_path), "cpu", only="forward")
    outcome = next(check.outcome for check in report.checks if check.name == "forward")
    assert outcome.error < outcome.tolerance / 2


@pytest.mark.parametrize("case", [VOICE, HEAD])
def test_onnx_is_standard_repeatable_and_free_of_paths(exported, tmp_path, case):
    again = genexport.export(case.split("-")[0], checkpoint(case), out=tmp_path)
    assert snapshot(again) == snapshot(exported(case))
    for path in again.glob("*.onnx"):
        onnx.checker.check_model(path, full_check=True)
        assert {node.domain for node in onnx_nodes(onnx.load(path).graph)} == {""}
        assert bytes(ROOT) not in path.read_bytes()


def test_native_code_is_repeatable_and_needs_no_compiler(exported, tmp_path):
    run(*COMMAND, "native", "wavenet", checkpoint(VOICE), "-o", tmp_path, env=os.environ | {"PATH": "/nowhere"})
    code = {name: content for name, content in snapshot(tmp_path).items() if "linux" in name}
    assert code and code.items() <= snapshot(exported(VOICE, "native")).items()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_follows_the_device_it_is_moved_to(exported):
    module = torch.jit.load(exported(HEAD, "torchscript") / "sample.fp32.pt").to("meta")
    inputs = [torch.empty(shape, device="meta") for shape in ((2, 5, 24), (5, 3), 5, 5, 5)]
    assert {(y.device.type, y.shape) for y in module(*inputs)} == {("meta", (5, 3))}


@pytest.mark.parametrize("level", [-1, 256])
@pytest.mark.parametrize("format", ["onnx", "torchscript"])
def test_the_graph_itself_refuses_a_pixel_out_of_range(exported, format, level):
    session = genexport.load(exported(HEAD, format)).session("predict")
    for colour in range(3):
        target = np.zeros((1, 3), np.float32)
        target[0, colour] = (level / 255 - (0.485, 0.456, 0.406)[colour]) / (0.229, 0.224, 0.225)[colour]
        with pytest.raises(Exception, match=r"(?i)out of|index"):
            session.run({"target": target, "cond": np.zeros((1, 24), np.float32)})
