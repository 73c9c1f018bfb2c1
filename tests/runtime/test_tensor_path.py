"""On a GPU the drivers work on tensors throughout. Here they are made to do so on the CPU."""

import pytest
import torch

import genexport
from genexport.runtime.arrays import Arrays
from genexport.runtime.driver import Driver
from support import HEAD, SPEAKERS, VOICE, assert_conforms, expected


def work_in_torch(monkeypatch):
    def arrays(self, example):
        space = Arrays(example, "cpu")
        space.xp, space.float32 = torch, torch.float32
        return space

    monkeypatch.setattr(Driver, "arrays", arrays)
    monkeypatch.setattr(torch.Tensor, "numpy", lambda self: pytest.fail("a tensor went through NumPy"))


@pytest.mark.parametrize("case", [VOICE, SPEAKERS, HEAD])
def test_conformance(exported, monkeypatch, case):
    model, real = genexport.load(exported(case, "torchscript")), torch.Tensor.numpy
    work_in_torch(monkeypatch)
    monkeypatch.setattr(torch.Tensor, "numpy", real)  # the comparison itself needs it
    assert_conforms(case, model, torch.as_tensor)


def test_every_way_to_call_a_wavenet(exported, monkeypatch):
    model, data = genexport.load(exported(VOICE, "torchscript")), expected(VOICE)
    mel, x, padded = (torch.tensor(data[name]) for name in ("generate_mel", "x", "mel"))

    def calls():
        long = mel.tile(520 // mel.size(1) + 1)
        outputs = [model.generate(long, seed=0, parallel=True), *model.stream(mel.split(2, 1), seed=0)]
        return [*outputs, *model.generate_batch([mel, mel[:, :1]], seed=0), model.forward(x, padded, softmax=True)]

    through_numpy = calls()
    work_in_torch(monkeypatch)
    torch.testing.assert_close(calls(), through_numpy, atol=1e-4, rtol=0)
