"""FractalGen on the command line."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import genexport
from support import DIGITS, HEAD, ROOT, checkpoint, run, snapshot


def pixels(path):
    with Image.open(path) as image:
        return np.asarray(image)


def test_a_folder_and_a_grid_hold_the_images_that_python_gives(cli, exported):
    bundle = exported(DIGITS, "native")
    options = ("--class", 7, "--class", 2, "--count", 3, "--seed", 5, "--cfg", 3, "--num-iter-list", "4, 4")
    images = genexport.load(bundle).generate([7, 7, 7, 2, 2, 2], seed=5, cfg=3)
    cli("run", bundle, *options, "-o", "new/images/")
    names = [f"class{label}-seed5-000{number}.png" for label in (7, 2) for number in range(3)]
    assert sorted(snapshot(Path("new/images"))) == sorted(names)
    assert np.array_equal([pixels(f"new/images/{name}") for name in names], images)
    cli("run", bundle, *options, "-o", "new/grid.PNG")
    assert np.array_equal(pixels("new/grid.PNG"), np.vstack([np.hstack(images[:3]), np.hstack(images[3:])]))


def test_another_run_loses_nothing(cli, exported):
    command = ("run", exported(DIGITS), "--class", 1, "-o", "images")
    for seed in ([], [], ["--seed", 0], ["--seed", 0]):
        cli(*command, *seed)
    assert len(snapshot(Path("images"))) == 3
    Image.new("RGB", (2, 2)).save("images/class1-seed0-0000.png")
    assert "did not write it" in cli(*command, "--seed", 0, status=2).err
    cli(*command, "--seed", 0, "--force")
    assert pixels("images/class1-seed0-0000.png").shape == (16, 16, 3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--class 10 -o out", "0 to 9"),
        ("-o out", "Give --class N"),
        ("mel.npy --class 1 -o out", "takes no input file"),
        ("--class 1", "Say where to write"),
        ("--class 1 -o out.jpg", "end in .png"),
        ("--class 1 --num-iter-list 64 -o out", "such as 64,16"),
        ("--class 1 --seed -1 -o out", "--seed"),
        ("--class 1 --count 2000000 -o out", "up to 1,000,000"),
        ("--class 1 --count 500000 -o out.png", "Give a folder"),
        ("--class 1 --cfg 1e38 -o out.png", "NaN"),
    ],
)
def test_a_wrong_request_is_explained_and_writes_nothing(cli, exported, arguments, cause):
    assert cause in cli("run", exported(DIGITS), *arguments.split(), status=2).err
    assert not list(Path().iterdir())


def test_another_model_needs_its_input_and_takes_no_class(cli, exported):
    assert "needs an input" in cli("run", exported(HEAD), "-o", "a.png", status=2).err
    assert "--class does not apply" in cli("run", exported(HEAD), "x.npy", "--class", 1, status=2).err
    assert "0 inputs and 1 targets" in cli("validate", exported(HEAD), "--targets", "x.npy", status=2).err


@pytest.mark.parametrize("format", ["onnx", "native"])
def test_run_imports_no_torch_and_tells_the_time_left(exported, tmp_path, format):
    program = """if True:
        import atexit, sys, genexport.cli.output as output
        output.SECONDS_BETWEEN_LINES, sys.stderr = 0, sys.stdout
        atexit.register(lambda: print("torch" in sys.modules))
        import genexport.__main__
    """
    shown = run(sys.executable, "-c", program, "run", exported(DIGITS, format), "--class", 1, "-o", tmp_path)
    assert "50% done" in shown and "s left" in shown and shown.endswith("False\n")


def test_the_demo_draws_the_readmes_picture(cli):
    cli("demo", "fractalgen")
    drawn, shown = pixels("artifacts/demo/digits.png"), pixels(ROOT / "docs" / "digits.png")
    assert drawn.shape == (16, 160, 3)
    assert (drawn == shown[::4, ::4]).mean() > 0.9  # on another processor, a near-tie could change one digit


def test_build_and_bench(cli):
    Path("genexport.toml").write_text(
        f"[[bundle]]\nname = 'digits'\nmodel = 'fractalgen'\ncheckpoint = '{checkpoint(DIGITS)}'\nformats = ['onnx']\n"
        f"set = {{ cfg = 3, num_iter_list = [4, 4] }}\n"
    )
    assert "built" in cli("build").out and "up to date" in cli("build").out
    assert genexport.load("artifacts/digits").config["cfg"] == 3
    cli("bench", "--batch", 2, "--rounds", 1, "--json", "bench.json")
    assert "onnx fp32" in json.dumps(json.loads(Path("bench.json").read_text())["bundles"][0]["fastest"])
