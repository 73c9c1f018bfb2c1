"""No tolerance grows so large that it hides a wrong result."""

import pytest
import torch

import genexport
from genexport.validation.checks.comparison import compare
from genexport.validation.checks.tolerances import MAX_SHARE, channel_tolerances, graded_tolerances

MODULES = """
    import torch
    from torch import nn
    from genexport import Recipe

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)

        def forward(self, x, pad):
            return self.encoder(x, src_key_padding_mask=pad)

    def padded(module, batch, time):
        return {"x": torch.randn(batch, time, 8), "pad": torch.arange(time) >= torch.randint(1, time + 1, (batch, 1))}

    encoder = Recipe(lambda weights: Encoder(), padded, axes={"batch": (1, 4), "time": (1, 50)})

    class Cancelling(nn.Linear):
        def forward(self, x):
            return super().forward(x) + 1e7 - 1e7

    cancelling = Recipe(lambda weights: Cancelling(4, 4), lambda module, batch: {"x": torch.randn(batch, 4)})
"""


@pytest.mark.parametrize("format", ["onnx", "torchscript"])
def test_a_masked_encoder_gets_an_ordinary_tolerance(users_code, format):
    mine = users_code("mine", MODULES)
    module = mine.Encoder().eval()
    bundle = genexport.export("mine:encoder", module, format, "b")
    (check,) = [c for c in genexport.validate(bundle, recipe="mine:encoder").checks if c.name == "forward"]
    assert check.passed and check.outcome.tolerance < 1e-4
    x, pad = mine.padded(module, 3, 37).values()
    torch.testing.assert_close(genexport.load(bundle)(x, pad)[~pad], module(x, pad)[~pad], atol=1e-4, rtol=0)


def test_an_eager_model_that_disagrees_with_itself_is_refused(users_code):
    module = users_code("mine", MODULES).Cancelling(4, 4)
    with pytest.raises(genexport.ValidationError, match="disagrees with itself"):
        genexport.export("mine:cancelling", module, "torchscript", "b")


def test_a_tolerance_stops_at_a_small_share_of_the_values():
    double = torch.linspace(-2, 2, 100, dtype=torch.float64)[:, None]
    assert float(channel_tolerances(double + 5e-4, double)) == pytest.approx(2 * MAX_SHARE)
    with pytest.raises(genexport.ValidationError, match="disagrees with itself"):
        channel_tolerances(double + 0.01, double)


@pytest.mark.parametrize("mask", [-1e4, -1e9, torch.finfo(torch.float32).min, -torch.inf])
def test_mask_values_do_not_hide_an_error_in_the_others(mask):
    double = torch.linspace(-2, 2, 100, dtype=torch.float64)
    double[::3] = mask
    (allowed,) = graded_tolerances("y", [double.float()], [double])
    assert compare("y", double.float(), double, allowed, ["index"]).passed
    assert not compare("y", double.float() + 1e-3, double, allowed, ["index"]).passed
