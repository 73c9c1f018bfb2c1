import numpy as np
import pytest
import torch

import genexport
from support import HEAD, expected

COND = expected(HEAD)["cond"]
TARGET = expected(HEAD)["target"]


@pytest.fixture(params=["onnx", "torchscript"])
def head(request, exported):
    return genexport.load(exported(HEAD, request.param))


def test_seeds_repeat_and_no_seed_does_not(head):
    first, again, fresh, other = (head.sample([COND], 1.0, 1.0, seed=seed) for seed in (1, 1, None, None))
    assert np.array_equal(first, again) and not np.array_equal(fresh, other)


def test_a_large_guided_batch_keeps_its_halves_paired(head):
    data = expected(HEAD)
    i = int(np.argmax(data["sample_settings"][:, 1]))
    cond = np.concatenate([np.tile(half, (150, 1)) for half in np.split(COND, 2)])
    pixels = head.sample([cond], *data["sample_settings"][i], noise=np.tile(data[f"sample{i}_noise"], (150, 1)))
    np.testing.assert_allclose(pixels, np.tile(data[f"sample{i}_pixels"], (150, 1)), atol=1e-5)


def test_the_ends_of_the_noise_give_levels_in_range(head):
    lowest, highest = (head.draw([COND], 0.01, 1.0, noise=np.full((len(COND), 3), u)).ids for u in (0.0, 1.0))
    assert (lowest == 0).all() and (highest == 255).all()


def test_as_module_replaces_a_head(head):
    parent = torch.nn.Module()
    parent.next_fractal = head.as_module()
    cond, draws = [torch.tensor(COND), torch.empty(0)], []
    for _ in range(2):
        torch.manual_seed(0)
        with torch.autocast("cpu"):
            draws.append(parent.eval().next_fractal.sample(cond_list=cond, temperature=1.0, cfg=torch.tensor([2.0])))
    assert draws[0].shape == (len(COND) // 2, 3) and torch.equal(*draws)
    torch.testing.assert_close(parent.next_fractal(torch.tensor(TARGET), cond), torch.tensor(expected(HEAD)["loss"]))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda head: head.sample([COND[:3]], 1.0, 2.0), "must be even, not 3"),
        (lambda head: head.sample([COND * np.inf], 1.0, 1.0), "NaN or infinity"),
        (lambda head: head.sample([COND[:, 1:]], 1.0, 1.0), "expected \\(rows, 24\\)"),
        (lambda head: head.sample([COND[:0]], 1.0, 1.0), "at least one row"),
        (lambda head: head.sample(COND, 1.0, 1.0), "pass \\[cond\\]"),
        (lambda head: head.sample([COND], np.nan, 1.0), "temperature must be"),
        (lambda head: head.sample([COND], 1.0, 2.0, noise=np.zeros((len(COND), 3))), "noise has shape"),
        (lambda head: head.predict(TARGET + 9, [COND]), "outside 0…255"),
        (lambda head: head.forward(TARGET - 9, [COND]), "outside 0…255"),
        (lambda head: head.predict(TARGET[1:], [COND]), "one pixel a row"),
    ],
    ids=range(10),
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_bad_input_is_refused(head, call, cause):
    with pytest.raises(genexport.InputError, match=cause):
        call(head)
