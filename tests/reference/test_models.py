from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

from genexport import InputError, reference
from genexport.reference.checkpoints.loader import Source
from genexport.registry import MODELS, resolve
from support import (
    CASES,
    HEADS,
    WAVENETS,
    Unbatched,
    assert_conforms,
    checkpoint,
    model_of,
    random_head,
    random_wavenet,
)


@pytest.mark.parametrize("case", WAVENETS + HEADS)
def test_eager_models_agree_with_upstream(case):
    eager = resolve(MODELS[model_of(case)].loader)().load(Source(checkpoint(case))).module
    assert_conforms(case, Unbatched(eager) if case in WAVENETS else eager, torch.as_tensor)


def test_amphions_constructor_gives_amphions_state_dict():
    import json

    case = "wavenet-amphion-mulaw"
    cfg = json.loads((CASES / case / "args.json").read_text(), object_hook=lambda values: SimpleNamespace(**values))
    model = reference.WaveNet(cfg)
    theirs = resolve(MODELS["wavenet"].loader)().load(Source(checkpoint(case))).weights
    assert {key: x.shape for key, x in model.state_dict().items()} == {key: x.shape for key, x in theirs.items()}
    assert model.receptive_field == reference.receptive_field_size(6, 2, 3) == 29


def test_pixelloss_has_fractalgens_state_dict():
    theirs = resolve(MODELS["pixelloss"].loader)().load(Source(checkpoint("pixelloss-bare"))).weights
    assert reference.PixelLoss(20, 48, 2, 6).state_dict().keys() == theirs.keys()


def test_receptive_field_takes_a_dilation_rule():
    assert reference.receptive_field_size(24, 4, 3) == 505
    assert reference.receptive_field_size(24, 4, 3, dilation=lambda x: 1) == 49
    with pytest.raises(InputError, match="5 stacks"):
        reference.receptive_field_size(24, 5, 3)


def _falls_in_training(model, loss):
    optimiser, losses = torch.optim.Adam(model.train().parameters(), 3e-3), []
    for _ in range(30):
        optimiser.zero_grad()
        losses.append(loss())
        losses[-1].backward()
        optimiser.step()
    return losses[-1] < 0.8 * losses[0]


def test_wavenet_trains():
    model = reference.WaveNet(reference.WaveNetConfig("amphion", 2, 1, 8, 8, 8, 3, 2, 4, 0, (4,), dropout=0.05))
    x, mel = torch.randn(2, 1, 16), torch.randn(2, 4, 4)
    assert _falls_in_training(model, lambda: model(x, mel).square().mean())


def test_pixelloss_trains_and_weighs_red_only_then():
    model, cond = reference.PixelLoss(4, 16, 1, 2, r_weight=5.0), [torch.randn(6, 4)]
    target = model.normalise(torch.randint(256, (6, 3)))
    logits, ids = model.eval().predict(target, cond)
    red, green, blue = F.cross_entropy(logits.transpose(1, 2), ids, reduction="none").mean(0)
    torch.testing.assert_close(model.eval()(target, cond), (red + green + blue) / 3)
    torch.testing.assert_close(model.train()(target, cond), (5 * red + green + blue) / 7)
    assert _falls_in_training(model, lambda: model(target, cond))


def test_buffers_follow_the_module():
    pixels = random_head(0).double().sample([torch.zeros(2, random_head(0).config.c_channels).double()], 1.0, 2.0)
    assert (pixels.dtype, pixels.shape) == (torch.float64, (1, 3))


def test_folding_weight_norm_keeps_outputs_and_state_dicts_cross_both_ways():
    normed, folded = random_wavenet(1, n_speakers=0, gin_channels=0), random_wavenet(1, n_speakers=0, gin_channels=0)
    mel = torch.rand(1, normed.cin_channels, 1)
    noise = torch.rand(1, normed.config.hop_size, 2)
    before = normed.generate(mel, noise)
    folded.make_generation_fast_()
    assert not any(key.endswith("weight_g") for key in folded.state_dict())
    original = {key: x.clone() for key, x in normed.state_dict().items()}
    normed.load_state_dict(folded.state_dict())
    folded.load_state_dict(original)
    for model in (normed, folded):
        torch.testing.assert_close(model.generate(mel, noise), before, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True}, {"scale": 0.3}, {"attn_mask": torch.eye(4).bool()}, {"attn_mask": torch.eye(4)}],
)
def test_attention_equals_torchs(options):
    q, k, v = torch.randn(3, 2, 3, 4, 8)
    ours = reference.scaled_dot_product_attention(q, k, v, **options)
    torch.testing.assert_close(ours, F.scaled_dot_product_attention(q, k, v, **options))
