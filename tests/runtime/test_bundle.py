import os
import shutil
import sys
from dataclasses import replace

import pytest

import genexport
from genexport.reference.pixelloss.loader import PixelLossLoader
from genexport.workflows import publish as publishing
from support import HEAD, assert_conforms, checkpoint, edit_manifest, snapshot


def forget_validation(manifest):
    manifest["artifacts"][0]["validation"]["devices"] = {}


def test_a_loaded_model_outlives_its_folder(copied):
    model = genexport.load(bundle := copied(HEAD))
    shutil.rmtree(bundle)
    assert_conforms(HEAD, model)


def test_a_read_only_bundle_loads_and_validates(copied, monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    bundle = copied(HEAD)
    edit_manifest(bundle, forget_validation)
    before = snapshot(bundle)
    with monkeypatch.context() as patch:
        patch.setattr(publishing, "write_text", refuse)  # permissions would not stop root
        with pytest.warns(genexport.GenexportWarning, match="cannot be written"):
            assert genexport.validate(bundle).passed and genexport.load(bundle)
    assert snapshot(bundle) == before


def test_validation_completes_a_record(copied, cli):
    bundle = copied(HEAD)
    edit_manifest(bundle, forget_validation)
    assert "onnx fp32: built, not run" in cli("inspect", bundle).out
    cli("validate", bundle, "--device", "cpu")
    assert "onnx fp32: passed on cpu" in cli("inspect", bundle).out


@pytest.mark.parametrize(
    ("damage", "cause"), [(lambda p: p.unlink(), "is missing"), (lambda p: p.write_text("x"), "has changed")]
)
def test_a_damaged_file_is_bad_input_to_run_and_a_failure_to_validate(copied, cli, damage, cause):
    name = "predict.fp32.onnx"
    damage((bundle := copied(HEAD)) / name)
    assert f"{name} {cause}" in cli("run", bundle, "x.npy", "-o", "y.npy", status=2).err
    assert f"{name} {cause}" in cli("validate", bundle, status=1).out


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.update(format_version=3), "Upgrade genexport"),
        (lambda m: m["files"].update({"../outside": "0"}), "leaves the bundle"),
        (lambda m: m["artifacts"][0]["graphs"]["sample"].update(file="/tmp/x"), "leaves the bundle"),
        (lambda m: m.update(retired=["../x"]), "leaves the bundle"),
        (lambda m: m["files"].pop("sample.fp32.onnx"), "no hash"),
        (lambda m: m.pop("artifacts"), "not a genexport manifest"),
        (lambda m: m.update(model="os:system"), "no model"),
        (lambda m: m["artifacts"][0]["graphs"]["sample"].update(data=["../x"]), "leaves the bundle"),
        (lambda m: m["artifacts"][0].update(variant="../x"), "variant is '../x'"),
        (lambda m: m["artifacts"].append(m["artifacts"][0]), "free of repeats"),
    ],
    ids=range(10),
)
def test_a_bad_manifest_is_refused(copied, cli, change, cause):
    edit_manifest(bundle := copied(HEAD), change)
    assert cause in cli("validate", bundle, status=2).err
    with pytest.raises(genexport.InputError, match=cause):
        genexport.load(bundle)


def test_what_is_absent_is_named(exported):
    with pytest.raises(genexport.InputError, match="no torchscript artifact; it holds: onnx fp32"):
        genexport.load(exported(HEAD), format="torchscript")


def test_load_reads_only_the_files_of_its_artifact(copied, cli):
    cli("torchscript", "pixelloss", checkpoint(HEAD), "-o", bundle := copied(HEAD))
    for path in (bundle / "weights.safetensors", *bundle.glob("*.pt")):
        path.unlink()
    assert_conforms(HEAD, genexport.load(bundle))
    assert "weights.safetensors is missing" in cli("validate", bundle, status=1).out


def test_a_loaded_model_keeps_its_graphs_while_an_export_replaces_them(copied):
    model = genexport.load(bundle := copied(HEAD))
    genexport.export("pixelloss", checkpoint("pixelloss-bare"), out=bundle, force=True)
    assert_conforms(HEAD, model)


def test_a_file_that_is_overwritten_after_loading_is_never_run(copied, exported):
    model = genexport.load(bundle := copied(HEAD))
    shutil.copyfile(exported(HEAD, "onnx", "fp16") / "predict.fp16.onnx", bundle / "predict.fp32.onnx")
    with pytest.raises(genexport.InputError, match="has changed since its bundle was loaded"):
        model.session("predict")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
@pytest.mark.parametrize("format", ["onnx", "torchscript"])
def test_a_folder_whose_name_is_not_unicode(exported, tmp_path, format):
    bundle = shutil.copytree(exported(HEAD, format), tmp_path / os.fsdecode(b"caf\xe9"))
    assert_conforms(HEAD, genexport.load(bundle))
    assert genexport.validate(bundle, only="predict").passed


def test_a_front_end_is_added_without_force_and_outlives_later_exports(copied, cli, monkeypatch):
    export = ("pixelloss", checkpoint(HEAD), "-o", bundle := copied(HEAD))
    with monkeypatch.context() as patch:
        load = PixelLossLoader.load
        patch.setattr(PixelLossLoader, "load", lambda *given: replace(load(*given), front_end={"scale": [1, 2]}))
        cli("torchscript", *export)
    cli("torchscript", *export)
    assert genexport.load(bundle, "onnx").front_end == {"scale": [1, 2]}
    assert "scale: [1, 2]" in cli("inspect", bundle).out
