import os

import pytest

import genexport
from support import HEAD, HEADS, SPEAKERS, WAVENETS, assert_conforms, edit_manifest

# Each takes up to a minute to compile.
CASES = WAVENETS + HEADS if os.environ.get("GENEXPORT_ALL_AOTI") else [SPEAKERS, HEAD]
pytestmark = pytest.mark.xdist_group("aoti")


@pytest.mark.parametrize("case", CASES)
def test_packages_agree_with_upstream(exported, case):
    assert_conforms(case, genexport.load(exported(case, "aoti"), format="aoti"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"torch": "2.0.0"}, "compiled for torch 2.0.0"), ({"processor_features": ["avx9000"]}, "with avx9000")],
)
def test_a_package_for_another_machine_is_refused(copied, change, cause):
    bundle = copied(HEAD, "aoti")
    edit_manifest(bundle, lambda manifest: manifest["artifacts"][0]["details"].update(change))
    with pytest.raises(genexport.UnavailableError, match=cause):
        genexport.load(bundle)
    report = genexport.validate(bundle, "cpu")
    assert (report.exit_status, report.passed, report.failures) == (3, False, [])
