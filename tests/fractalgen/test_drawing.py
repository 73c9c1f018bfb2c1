"""A loaded FractalGen, in each format."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import genexport
from genexport import InputError
from genexport.runtime.fractalgen import graph_runner
from genexport.runtime.fractalgen.noise import image_seeds, seeded_noise
from genexport.runtime.fractalgen.sampling import Sampling, work_of
from support import BLOTS, DIGITS, FRACTALS, GUIDED, assert_conforms, checkpoint, edit_manifest, random_fractal

RANDOM_CONFIGS = int(os.environ.get("GENEXPORT_RANDOM_CONFIGS", 12))


@pytest.mark.parametrize("format", ["onnx", "torchscript", "native"])
@pytest.mark.parametrize("case", FRACTALS)
def test_each_format_draws_upstreams_images(exported, case, format):
    assert_conforms(case, genexport.load(exported(case, format)))


@pytest.mark.parametrize("seed", range(RANDOM_CONFIGS))
def test_any_mix_of_levels_draws_the_eager_images(tmp_path, seed):
    eager, format = random_fractal(seed), ("onnx", "native", "onnx", "torchscript", "onnx")[seed % 5]
    model = genexport.load(genexport.export("fractalgen", eager, format, tmp_path / "b", max_batch=2))
    settings = {"seed": seed, "cfg": 1 + seed % 3, "num_iter_list": [3] * len(eager.levels)}
    same = model.generate([0] * 5, **settings) == eager.generate([0] * 5, **settings).numpy()
    assert same.all((1, 2, 3)).sum() >= 4  # one near-tie changes the rest of its image


@pytest.mark.parametrize(("format", "precision"), [("native", "int8"), ("onnx", "int8"), ("onnx", "fp16")])
@pytest.mark.parametrize("case", [DIGITS, BLOTS])
def test_lower_precisions_pass_the_gate_and_change_the_levels_but_not_the_head(exported, case, format, precision):
    low, exact = exported(case, format, precision), exported(case, format)

    def size(bundle, graph):
        return max(path.stat().st_size for path in bundle.glob(f"{graph}.*") if path.suffix in (".onnx", ".weights"))

    assert size(low, "level0") < 0.7 * size(exact, "level0")
    assert size(low, "sample") == size(exact, "sample")


@pytest.mark.parametrize("case", [DIGITS, GUIDED])
def test_an_image_is_the_same_alone_and_in_any_batch(exported, case, monkeypatch):
    model = genexport.load(exported(case, "native"))
    batch = model.draw([3, 1, 3, 5, 3], seed=9)
    assert np.array_equal(model.draw(1, seed=9).log_probs[0], batch.log_probs[1])
    assert np.array_equal(model.generate([3, 3, 3], seed=9), batch.images[::2])
    assert len({image.tobytes() for image in batch.images}) == 5
    assert not np.array_equal(model.generate(1, seed=8)[0], batch.images[1])
    assert not np.array_equal(model.generate(1), model.generate(1))

    monkeypatch.setattr(graph_runner, "WORTH_SHARING", 0)
    for threads in (1, 3):
        again = genexport.load(exported(case, "native"), threads=threads).draw([3, 1, 3, 5, 3], seed=9)
        assert np.array_equal(again.log_probs, batch.log_probs)


def test_a_large_models_use_of_two_cores_changes_no_bit(exported, tmp_path, monkeypatch):
    """The limits are lowered, so that a small model is run as a large one is."""
    for limit in ("writer.LEAST_TO_SHARE", "second_core.LEAST_TO_HALVE", "second_core.LEAST_READ_TO_HALVE"):
        monkeypatch.setattr(f"genexport.exporter.formats.native.{limit}", 0)
    monkeypatch.setattr("genexport.exporter.formats.native.tracing.LEAST_READ_IN_PLACE", 0)
    monkeypatch.setattr("genexport.runtime.sessions.native.second_core.LEAST_SHARE", 0)
    expected = genexport.load(exported(DIGITS, "native"), threads=1).draw([3, 1, 4], seed=0)
    monkeypatch.setattr(graph_runner, "CACHE_BYTES", 0)
    model = genexport.load(
        genexport.export("fractalgen", checkpoint(DIGITS), "native", tmp_path, max_batch=2), threads=2
    )
    assert model.session("level1").second_core is not None
    assert np.array_equal(model.draw([3, 1, 4], seed=0).log_probs, expected.log_probs)


def test_a_small_max_batch_only_splits_the_work(tmp_path):
    assert_conforms(
        GUIDED, genexport.load(genexport.export("fractalgen", checkpoint(GUIDED), out=tmp_path, max_batch=1))
    )


def test_settings_that_are_left_out_are_the_checkpoints(exported):
    model = genexport.load(exported(BLOTS))
    saved = {"num_iter_list": "8,16", "cfg": 2, "cfg_schedule": "linear", "temperature": 1.05, "filter_threshold": 1e-4}
    usual = model.draw([4], seed=0).log_probs
    assert np.array_equal(model.draw([4], seed=0, **saved).log_probs, usual)
    others = {"num_iter_list": [8, 2], "cfg": 3, "cfg_schedule": "constant", "temperature": 1, "filter_threshold": 0.2}
    for name, value in others.items():
        assert not np.array_equal(model.draw([4], seed=0, **{name: value}).log_probs, usual)


def test_tensors_give_tensors_and_threads_may_share_a_model(exported):
    model = genexport.load(exported(DIGITS, "native"))
    images = model.generate(torch.tensor([1, 2]), seed=0)
    assert (images.dtype, images.shape) == (torch.uint8, (2, 16, 16, 3))
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(each, images) for each in pool.map(model.generate, [[1, 2]] * 4, [0] * 4))


@pytest.mark.parametrize("case", FRACTALS)
def test_progress_ends_at_its_total_and_groups_are_bounded(exported, case):
    model, amounts = genexport.load(exported(case)), []
    sampling = Sampling.of(model.config, num_iter_list=[2] * len(model.levels))
    sizes = [len(group) for group, _ in model.draw_groups(image_seeds([0] * 70, 0), sampling, amounts.append)]
    assert sum(sizes) == 70 and len(sizes) == 1 + (case != GUIDED)
    assert sum(amounts) == 70 * work_of(model.levels, sampling)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"labels": [7]}, "no class 7.*0 to 6"),
        ({"labels": [-1]}, "no class -1"),
        ({"labels": [2**70]}, "no class"),
        ({"labels": [1.5]}, "no class 1.5"),
        ({"labels": ["cat"]}, "no class 'cat'"),
        ({"labels": []}, "at least one"),
        ({"labels": [[1, 2]]}, "one class for each image"),
        ({"num_iter_list": [4, 4]}, "takes 3 whole numbers"),
        ({"num_iter_list": "4,0,4"}, "from 1 up"),
        ({"num_iter_list": [4, 2.5, 4]}, "whole numbers"),
        ({"cfg": np.inf}, "finite"),
        ({"temperature": 3e38, "cfg": 1e38}, "gave NaN"),
        ({"cfg_schedule": "cosine"}, "linear, constant"),
        ({"seed": -1}, "from 0 up"),
        ({"seed": 1, "noise": {}}, "not both"),
        ({"noise": np.zeros((1, 16, 16, 3))}, "pixels, order0, order1, guide1, order2, guide2"),
    ],
)
def test_a_wrong_argument_is_named(exported, arguments, cause):
    with pytest.raises(InputError, match=cause):
        genexport.load(exported(GUIDED)).generate(**{"labels": [0]} | arguments)


@pytest.mark.parametrize(("change", "cause"), [(lambda x: x[:, :1], "has shape"), (lambda x: x + 1, "between 0 and 1")])
def test_wrong_noise_is_refused(exported, change, cause):
    model = genexport.load(exported(GUIDED))
    noise = seeded_noise(model.levels, list(image_seeds([0], 0)))
    with pytest.raises(InputError, match=cause):
        model.generate([0], noise=noise | {"guide2": change(noise["guide2"])})


@pytest.mark.parametrize(
    "change",
    [{"img_size_list": [1024, 16, 1]}, {"num_blocks_list": [10**9, 1, 1]}, {"num_heads_list": [2, 3, 2]}, {"cfg": "x"}],
)
def test_an_edited_config_is_refused_before_it_sizes_anything(copied, change):
    bundle = copied(DIGITS)
    edit_manifest(bundle, lambda manifest: manifest["config"].update(change))
    with pytest.raises(InputError):
        genexport.load(bundle)
