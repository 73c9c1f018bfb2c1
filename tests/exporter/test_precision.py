import numpy as np
import pytest
import torch

import genexport
from genexport.reference.loading import Source
from genexport.reference.pixelloss.loader import PixelLossLoader
from genexport.runtime.bundle import Bundle
from support import CASES, HEAD, VOICE, checkpoint, expected, random_wavenet

SPEECH = "wavenet-speech-mixture"


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("format", ["onnx", "torchscript"])
def test_lower_precisions_are_smaller_and_keep_the_likelihood(exported, format, precision):
    cond, target = (np.load(CASES / HEAD / f"{name}.npy") for name in ("conditions", "targets"))
    bundles = [exported(HEAD, format, each) for each in ("fp32", precision)]
    exact, low = (genexport.load(bundle).forward(target, [cond]) for bundle in bundles)
    assert 0 < abs(low - exact) / np.log(2) < 0.01
    exact_size, low_size = (next(bundle.glob("sample.*")).stat().st_size for bundle in bundles)
    assert low_size < exact_size


@pytest.mark.parametrize(("case", "format", "precision"), [(SPEECH, "onnx", "int8"), (VOICE, "torchscript", "fp16")])
def test_no_row_depends_on_its_neighbours(exported, case, format, precision):
    model, mel = genexport.load(exported(case, format, precision), threads=1), expected(case)["generate_mel"][:, :2]
    beside_quiet, beside_loud = (model.generate_batch([mel, mel * gain], seed=0)[0] for gain in (0.1, 3))
    np.testing.assert_array_equal(beside_quiet, beside_loud)


def test_the_export_says_how_the_speed_compares_and_load_prefers_fp32(cli, copied):
    bundle = copied(HEAD)
    assert "On this machine" in cli("onnx", "pixelloss", checkpoint(HEAD), "-o", bundle, "--precision", "int8").out
    assert (genexport.load(bundle).precision, genexport.load(bundle, precision="int8").precision) == ("fp32", "int8")


def test_a_layer_that_overflows_stays_in_fp32(tmp_path):
    head = PixelLossLoader().load(Source(checkpoint(HEAD))).module
    with torch.no_grad():  # the norm that follows undoes this
        head.cond_proj.weight *= 1e6
        head.cond_proj.bias *= 1e6
    bundle = genexport.export("pixelloss", head, "torchscript", tmp_path, precision="fp16")
    assert {"predict.network.project", "sample.network.project"} <= set(
        Bundle(bundle).manifest.artifacts[0].details["kept_in_fp32"]
    )


def test_a_model_that_cannot_bear_fp16_is_refused_with_its_layers(tmp_path):
    model = random_wavenet(0, layers=2, stacks=1)
    with torch.no_grad():
        model.conv_layers[0].conv1x1_out.weight_g *= 1e6
    with pytest.raises(genexport.ValidationError, match=r"most sensitive layers: \w+\.stack\.layers"):
        genexport.export("wavenet", model, "onnx", tmp_path / "out", precision="fp16")
    assert not (tmp_path / "out").exists()
