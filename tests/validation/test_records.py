"""A failed check is remembered, until that check passes."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import genexport
from support import CASES, HEAD, checkpoint, edit_manifest, put_hashes_right, snapshot

CONDITIONS, TARGETS = (CASES / HEAD / f"{name}.npy" for name in ("conditions", "targets"))
DATA = ("--inputs", CONDITIONS, "--targets", TARGETS)


def statuses(bundle):
    artifacts = json.loads(Path(bundle, "manifest.json").read_text())["artifacts"]
    return {artifact["format"]: artifact["validation"]["status"] for artifact in artifacts}


def break_sampler(bundle):
    """Returns a function that mends it again."""
    path = Path(bundle, "sample.fp32.onnx")
    sound, model = path.read_bytes(), onnx.load(path)
    next(node for node in model.graph.node if node.op_type == "Add").op_type = "Sub"
    onnx.save(model, path)
    put_hashes_right(Path(bundle))

    def mend():
        path.write_bytes(sound)
        put_hashes_right(Path(bundle))

    return mend


def test_a_failed_artifact_is_passed_over_until_its_check_passes(cli, copied):
    cli("torchscript", "pixelloss", checkpoint(HEAD), "-o", bundle := copied(HEAD))
    mend = break_sampler(bundle)
    cli("validate", bundle, "--only", "sample", status=1)
    assert statuses(bundle) == {"onnx": "failed", "torchscript": "passed"}

    with pytest.warns(genexport.GenexportWarning, match="onnx fp32 failed its sample check"):
        assert genexport.load(bundle).format == "torchscript"
    with pytest.raises(genexport.ValidationError, match="failed its sample check"):
        genexport.load(bundle, format="onnx")
    assert "failed its sample check" in cli("run", bundle, CONDITIONS, "-o", "a.npy").err
    assert "failed its sample check" in cli("triton", bundle, "-o", "models").err
    assert not list(Path("models").rglob("*.onnx"))
    assert "failed" in cli("inspect", bundle).out

    mend()
    cli("validate", bundle, "--only", "predict")
    assert statuses(bundle)["onnx"] == "failed"
    cli("validate", bundle, "--only", "sample")
    assert statuses(bundle)["onnx"] == "passed" and genexport.load(bundle).format == "onnx"


def test_a_wrong_config_is_not_forgotten_by_checks_that_cannot_see_it(cli):
    export = ("pixelloss", checkpoint(HEAD), "-o", "b")
    cli("onnx", *export, "--set", "num_heads=1")
    cli("validate", "b", *DATA, status=1)
    assert "failed earlier" in cli("validate", "b", status=1).err
    for format in ("onnx", "torchscript"):
        assert "num_heads=4" in cli(format, *export, "--set", "num_heads=1", status=1).err
    assert "num_heads=4" in cli("run", "b", CONDITIONS, "-o", "a.npy", status=1).err
    cli("onnx", *export, "--force")
    cli("run", "b", CONDITIONS, "-o", "a.npy")


def test_the_right_data_clears_what_the_wrong_data_recorded(cli, copied):
    np.save("stray.npy", np.load(TARGETS)[::-1])
    before = snapshot(bundle := copied(HEAD))
    cli("validate", bundle, *DATA)
    assert snapshot(bundle) == before  # so a checksum of a sound bundle stays valid
    cli("validate", bundle, "--inputs", CONDITIONS, "--targets", "stray.npy", status=1)
    assert statuses(bundle) == {"onnx": "failed"}
    cli("validate", bundle, *DATA, "--only", "config")
    assert statuses(bundle) == {"onnx": "passed"}


def test_build_makes_a_failed_artifact_again(cli):
    shutil.copytree(CASES / HEAD, "head")
    Path("genexport.toml").write_text(
        '[[bundle]]\nname = "b"\nmodel = "pixelloss"\ncheckpoint = "head/checkpoint.pth"\nformats = ["onnx"]'
    )
    cli("build")
    break_sampler("artifacts/b")
    cli("validate", status=1)
    assert "so it is built again" in cli("build").out
    assert statuses("artifacts/b") == {"onnx": "passed"}
    cli("validate")


def with_failure_on_cuda(manifest, check):
    failure = {check: {"detail": "it went wrong", "blames_data": False}}
    record = {"eager_device": "cuda", "checks": {check: "failed"}, "failures": failure}
    manifest["artifacts"][0]["validation"]["devices"]["cuda"] = record


def test_a_failure_on_one_device_leaves_another_where_that_check_passed(cli, tmp_path):
    cli("onnx", "pixelloss", checkpoint(HEAD), "-o", "b", "--device", "cpu")
    edit_manifest(tmp_path / "b", lambda manifest: with_failure_on_cuda(manifest, "sample"))
    assert genexport.load("b", device="cpu").device == "cpu"
    with pytest.raises(genexport.ValidationError, match="failed its sample check on cuda"):
        genexport.load("b", device="cuda")
    assert "only a validation on cuda" in cli("validate", "b", "--device", "cpu", status=1).err
    assert "passed on cpu\n  failed sample on cuda" in cli("inspect", "b").out


def test_a_failure_counts_on_a_device_where_that_check_never_ran(cli, tmp_path):
    cli("onnx", "pixelloss", checkpoint(HEAD), "-o", "b", "--device", "cpu")
    edit_manifest(tmp_path / "b", lambda manifest: with_failure_on_cuda(manifest, "own inputs"))
    with pytest.raises(genexport.ValidationError, match="failed its own inputs check on cuda"):
        genexport.load("b", device="cpu")
    cli("validate", "b", "--device", "cpu", "--inputs", CONDITIONS, "--only", "own inputs")
    assert genexport.load("b", device="cpu") and statuses("b") == {"onnx": "failed"}


def test_a_manifest_that_only_says_failed_is_believed(cli, copied):
    edit_manifest(
        bundle := copied(HEAD), lambda manifest: manifest["artifacts"][0]["validation"].update(status="failed")
    )
    assert "gives no reason" in cli("run", bundle, CONDITIONS, "-o", "a.npy", status=1).err
    cli("validate", bundle)
    assert statuses(bundle) == {"onnx": "passed"}


def test_exporting_the_same_files_again_keeps_what_another_device_found(cli, tmp_path):
    export = ("onnx", "pixelloss", checkpoint(HEAD), "-o", "b", "--device", "cpu")
    cli(*export)
    edit_manifest(tmp_path / "b", lambda manifest: with_failure_on_cuda(manifest, "sample"))
    cli(*export)
    assert statuses("b") == {"onnx": "failed"}
    cli(*export, "--force")
    assert statuses("b") == {"onnx": "passed"}
