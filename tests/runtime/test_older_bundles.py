"""A bundle of any release opens, validates and takes new artifacts. These were written once, and never are again."""

import json
import shutil
from pathlib import Path

import pytest

import genexport
from genexport.runtime.bundle.folder import Bundle
from genexport.runtime.bundle.manifest import FORMAT_VERSION
from genexport.runtime.bundle.record import Failure
from support import CASES, ROOT, VOICE, assert_conforms, checkpoint, edit_manifest, snapshot

VERSION_1, VERSION_2, SAMPLER_1 = (CASES / f"bundle-{name}" for name in ("v1", "v2", "v1-recipe"))


def manifest_of(bundle):
    return json.loads((bundle / "manifest.json").read_text())


@pytest.mark.parametrize("format", ["onnx", "torchscript"])
@pytest.mark.parametrize("original", [VERSION_1, VERSION_2], ids=lambda path: path.name)
def test_it_opens_and_validates_unchanged(tmp_path, original, format):
    bundle = shutil.copytree(original, tmp_path / "b")
    assert_conforms(VOICE, genexport.load(bundle, format))
    assert genexport.validate(bundle, "cpu", format=format).passed
    assert snapshot(bundle) == snapshot(original)


@pytest.mark.parametrize("original", [VERSION_1, VERSION_2], ids=lambda path: path.name)
def test_it_takes_a_new_artifact_and_keeps_its_own(cli, original):
    bundle = shutil.copytree(original, Path("b"))
    cli("onnx", "wavenet", checkpoint(VOICE), "-o", bundle, "--precision", "fp16")
    assert manifest_of(bundle)["format_version"] == FORMAT_VERSION
    assert manifest_of(original)["files"].items() < manifest_of(bundle)["files"].items()
    assert "torchscript fp32: passed on cpu" in cli("inspect", bundle).out
    for format in ("onnx", "torchscript"):
        assert_conforms(VOICE, genexport.load(bundle, format))
    cli("validate", bundle)


def test_a_recipes_state_moves_from_its_config_to_its_signature(cli, users_code):
    users_code("recurrent_sampler", (ROOT / "examples" / "recurrent_sampler.py").read_text())
    model = genexport.load(bundle := shutil.copytree(SAMPLER_1, "b"))
    assert model.signature.state == {"previous": "token", "hidden": "next_hidden"} and "state" not in model.config
    assert bytes(model.generate(19, seed=0)["token"][:, 0].tolist()) == b"the quick brown fox"
    assert genexport.validate(bundle, recipe="recurrent_sampler:recipe").passed


def test_the_failures_and_the_variants_of_format_1_are_kept(tmp_path):
    def change(manifest):
        failed, engine = manifest["artifacts"]
        failures = {"generate": {"detail": "wrong", "device": "cuda", "blames_data": False}}
        failed["validation"] |= {"status": "failed", "failures": failures}
        failed["validation"]["checks"]["generate"] = "failed"
        engine |= {"format": "tensorrt", "details": {"library": "rtx"}}
        engine["validation"] = {"status": "built, not run", "device": None, "checks": {"source generate": "passed"}}

    edit_manifest(bundle := shutil.copytree(VERSION_1, tmp_path / "b"), change)
    failed, engine = Bundle(bundle).manifest.artifacts
    assert failed.validation.failures_against("cpu") == [Failure("generate", "cuda", "wrong")]
    assert (engine.variant, engine.validation.status) == ("rtx", "built, not run")


def test_a_new_manifest_has_everything_where_format_1_had_it(exported):
    """Programs that read the manifest themselves rely on this."""

    def assert_extends(new, old):
        assert type(new) is type(old)
        if isinstance(old, dict):
            for key in old:
                assert_extends(new[key], old[key])
        elif isinstance(old, list):
            for new_item, old_item in zip(new, old, strict=True):
                assert_extends(new_item, old_item)

    old = manifest_of(VERSION_1)
    old["artifacts"].pop()
    old["files"] = {name: digest for name, digest in old["files"].items() if not name.endswith(".pt")}
    assert_extends(manifest_of(exported(VOICE)), old)
