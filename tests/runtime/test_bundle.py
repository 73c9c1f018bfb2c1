import shutil

import pytest

import genexport
from genexport.workflows import publish as publishing
from support import CASES, HEAD, VOICE, assert_conforms, edit_manifest, snapshot


@pytest.mark.parametrize("format", ["onnx", "torchscript"])
def test_format_version_1_still_opens(format):
    assert_conforms(VOICE, genexport.load(CASES / "bundle-v1", format))
    assert genexport.validate(CASES / "bundle-v1", format=format).passed


def test_a_loaded_model_outlives_its_folder(copied):
    model = genexport.load(bundle := copied(HEAD))
    shutil.rmtree(bundle)
    assert_conforms(HEAD, model)


def test_a_read_only_bundle_loads_and_validates(copied, monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    bundle = copied(HEAD)
    edit_manifest(bundle, lambda manifest: manifest["artifacts"][0]["validation"].update(status="built, not run"))
    before = snapshot(bundle)
    with monkeypatch.context() as patch:
        patch.setattr(publishing, "write_text", refuse)  # permissions would not stop root
        with pytest.warns(genexport.GenexportWarning, match="cannot be written"):
            assert genexport.validate(bundle).passed and genexport.load(bundle)
    assert snapshot(bundle) == before


def test_validation_completes_a_record(copied, cli):
    bundle = copied(HEAD)
    edit_manifest(bundle, lambda manifest: manifest["artifacts"][0]["validation"].update(status="built, not run"))
    cli("validate", bundle, "--device", "cpu")
    assert "onnx fp32: passed on cpu" in cli("inspect", bundle).out


@pytest.mark.parametrize("name", ["predict.fp32.onnx", "weights.safetensors"])
@pytest.mark.parametrize(
    ("damage", "cause"), [(lambda p: p.unlink(), "is missing"), (lambda p: p.write_text("x"), "has changed")]
)
def test_a_damaged_file_is_bad_input_to_run_and_a_failure_to_validate(copied, cli, name, damage, cause):
    damage((bundle := copied(HEAD)) / name)
    assert f"{name} {cause}" in cli("run", bundle, "x.npy", "-o", "y.npy", status=2).err
    assert f"{name} {cause}" in cli("validate", bundle, status=1).out


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.update(format_version=2), "Upgrade genexport"),
        (lambda m: m["files"].update({"../outside": "0"}), "leaves the bundle"),
        (lambda m: m["artifacts"][0]["graphs"]["sample"].update(file="/tmp/x"), "leaves the bundle"),
        (lambda m: m.update(retired=["../x"]), "leaves the bundle"),
        (lambda m: m["files"].pop("sample.fp32.onnx"), "no hash"),
        (lambda m: m.pop("artifacts"), "not a genexport manifest"),
        (lambda m: m.update(model="os:system"), "no model"),
    ],
    ids=range(7),
)
def test_a_bad_manifest_is_refused(copied, cli, change, cause):
    edit_manifest(bundle := copied(HEAD), change)
    assert cause in cli("validate", bundle, status=2).err
    with pytest.raises(genexport.InputError, match=cause):
        genexport.load(bundle)


def test_what_is_absent_is_named(exported):
    with pytest.raises(genexport.InputError, match="no torchscript artifact; it holds: onnx fp32"):
        genexport.load(exported(HEAD), format="torchscript")
