"""The eager FractalGen, and the reading of its checkpoints."""

import argparse
import json

import pytest
import torch
from torch._subclasses import FakeTensorMode

import genexport
from genexport import InputError, reference
from genexport.reference.checkpoints.loader import Source
from genexport.reference.fractalgen.loader import FractalGenLoader
from genexport.reference.fractalgen.presets import PUBLISHED
from genexport.runtime.fractalgen.noise import image_seeds, seeded_noise
from support import DIGITS, FRACTALS, GUIDED, assert_conforms, checkpoint, random_fractal


def load(path, **source):
    return FractalGenLoader().load(Source(path, **source))


def saved_as_upstream_does(path, model, /, **args):
    torch.save({"model": model.state_dict(), "epoch": 3, "args": argparse.Namespace(**args)}, path)
    return path


@pytest.mark.parametrize("case", FRACTALS)
def test_it_draws_upstreams_images_and_has_upstreams_state_dict(case):
    model = load(checkpoint(case)).module
    assert_conforms(case, model)
    theirs = torch.load(checkpoint(case), weights_only=False)["model"]
    assert {key: x.shape for key, x in model.state_dict().items()} == {key: x.shape for key, x in theirs.items()}


@pytest.mark.parametrize(
    ("name", "sizes", "blocks", "weights"),
    [
        ("fractalar_in64", (64, 4, 1), (32, 8, 3), 442_068_224),
        ("fractalmar_in64", (64, 4, 1), (32, 8, 3), 431_995_648),
        ("fractalmar_base_in256", (256, 16, 4, 1), (24, 6, 3, 1), 186_300_224),
        ("fractalmar_huge_in256", (256, 16, 4, 1), (40, 10, 5, 1), 849_586_240),
    ],
)
def test_the_published_sizes_have_as_many_weights_as_upstreams(name, sizes, blocks, weights):
    widths, heads, kind = PUBLISHED[name]
    with torch.device("meta"):
        model = reference.FractalGen(
            sizes, widths, blocks, heads, [kind] * len(sizes), guiding_pixel=sizes[0] == 256, num_conds=5
        )
    assert sum(x.numel() for x in model.parameters()) == weights


def test_sample_takes_upstreams_arguments_and_follows_torchs_seed():
    model = random_fractal(1, class_num=7)
    noise = seeded_noise(model.levels, list(image_seeds([2, 5], 0)))
    conds = [torch.cat([model.class_emb(torch.tensor([2, 5])), model.fake_latent.repeat(2, 1)])] * 5
    settings = {"num_iter_list": [3, 2], "cfg": 2.0, "cfg_schedule": "linear", "temperature": 1.1}
    images = model.sample(conds, **settings, filter_threshold=1e-4, fractal_level=0, noise=noise)
    assert torch.equal(
        images, model.head.normalise(model.generate([2, 5], noise=noise, **settings)).permute(0, 3, 1, 2)
    )

    def unseeded(seed):
        torch.manual_seed(seed)
        return model.sample(conds, **settings, filter_threshold=0)

    assert torch.equal(unseeded(1), unseeded(1)) and not torch.equal(unseeded(1), unseeded(2))


def test_no_tensor_stays_behind_on_the_cpu():
    if not torch.backends.cuda.is_built():
        pytest.skip("needs a CUDA build of PyTorch")
    with FakeTensorMode(allow_non_fake_inputs=True), torch.device("cuda"):
        model = reference.FractalGen((4, 2, 1), (8, 8, 8), (1, 1, 1), (2, 2, 2), ("ar", "mar"), guiding_pixel=True)
    with model.fake_latent.fake_mode:
        assert model.draw([1], seed=0, cfg=2, num_iter_list=[1, 2], steps=2).images.device.type == "cuda"


@pytest.mark.parametrize("seed", range(24))
def test_every_size_but_the_head_counts_comes_from_the_weights(tmp_path, seed):
    model = random_fractal(seed)
    path = saved_as_upstream_does(tmp_path / "last.pth", model)
    assert load(path, config={"num_heads_list": model.config.num_heads_list}).module.levels == model.levels


def test_head_counts_come_from_the_name_unless_a_config_gives_them(tmp_path):
    model = reference.FractalGen((8, 2, 1), (64, 32, 16), (1, 1, 1), (16, 8, 4), ("ar",) * 3)
    args = {"model": "fractalar_in64", "num_conds": 5, "guiding_pixel": True, "cfg": 11, "num_iter_list": "64,16"}
    path = saved_as_upstream_does(tmp_path / "last.pth", model, **args)
    config = load(path).config
    assert (config["num_heads_list"], config["cfg"], config["temperature"]) == ([16, 8, 4], 11, 1)

    (tmp_path / "last.json").write_text(json.dumps({"num_heads_list": [2, 2, 2]}))
    config = load(path, settings={"temperature": "1.5"}).config
    assert (config["num_heads_list"], config["cfg"], config["temperature"]) == ([2, 2, 2], 11, 1.5)
    assert load(path, preset="fractalmar_in64").config["num_heads_list"] == [16, 8, 4]


def test_saved_iterations_are_completed_but_typed_ones_must_be_right(tmp_path):
    path = saved_as_upstream_does(tmp_path / "last.pth", load(checkpoint(GUIDED)).module, num_iter_list="32,8")
    config = {"num_heads_list": [4, 3, 2, 4]}
    assert load(path, config=config).config["num_iter_list"] == [32, 8, 16]
    with pytest.raises(InputError, match="takes 3 whole numbers"):
        load(path, config=config, settings={"num_iter_list": "32,8"})


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_a_saved_model_holds_its_own_config(tmp_path, suffix):
    loaded = load(checkpoint(DIGITS))
    reference.save(loaded.module, tmp_path / f"model{suffix}")
    assert load(tmp_path / f"model{suffix}").config == loaded.config


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({}, "--set num_heads_list=N,N,N"),
        ({"num_heads_list": [4, 3]}, "one for each level and the head"),
        ({"num_heads_list": [4, 5, 2]}, "divisors of the widths"),
        ({"num_heads_list": [4, 8, 2]}, "multiple of 4 channels"),
        ({"num_heads_list": [4, 3, 2], "class_num": 1000}, "the weights in .* have 10"),
        ({"num_heads_list": [4, 3, 2], "cfg_schedule": "cosine"}, "one of linear, constant"),
    ],
)
def test_a_config_that_cannot_be_right_is_refused(config, cause):
    with pytest.raises(InputError, match=cause):
        load(checkpoint(DIGITS), config=config)


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("generator.patch_emb.weight", "generator.patch_emb.weight"),
        ("next_fractal.generator.pos_embed_learned", "pos_embed_learned"),
        ("next_fractal.next_fractal.cond_proj.weight", "cond_proj"),
        ("generator.blocks.1.feed_forward.w3.weight", "missing tensors"),
    ],
)
def test_a_missing_tensor_is_named(tmp_path, key, cause):
    weights = load(checkpoint(DIGITS)).weights
    torch.save({name: x for name, x in weights.items() if name != key}, tmp_path / "a.pth")
    with pytest.raises(InputError, match=cause):
        load(tmp_path / "a.pth", config={"num_heads_list": [4, 3, 2]})


def test_five_conditions_under_an_ar_level_are_refused():
    with pytest.raises(InputError, match="under an AR level"):
        reference.FractalGen((4, 2, 1), (8, 8, 8), (1, 1, 1), (2, 2, 2), ("ar", "mar", "ar"), num_conds=5)


def test_a_live_module_that_was_altered_is_refused(tmp_path):
    model = random_fractal(2)
    bundle = genexport.export("fractalgen", torch.nn.DataParallel(model), out=tmp_path / "a")
    assert genexport.load(bundle).levels == model.levels
    model.next_fractal.generator.norm.eps = 0.5
    with pytest.raises(genexport.ValidationError, match=r"next_fractal\.generator"):
        genexport.export("fractalgen", model, out=tmp_path / "b")


def test_the_head_alone_still_exports_and_points_to_the_whole(cli):
    assert "give fractalgen as the model" in cli("onnx", "pixelloss", checkpoint(DIGITS), "--set", "num_heads=2").out
    assert "Model: fractalgen" in cli("inspect", checkpoint(DIGITS)).out
    assert "Model: pixelloss" in cli("inspect", checkpoint(GUIDED), "--head", "next_fractal." * 3).out
