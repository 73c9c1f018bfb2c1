import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from genexport import building
from support import CASES, HEAD, run

TABLE = '[[bundle]]\nname = "{0}"\nmodel = "pixelloss"\ncheckpoint = "{0}/checkpoint.pth"\nformats = ["onnx"]\n'


@pytest.fixture
def project(tmp_path):
    for name in "ab":
        shutil.copytree(CASES / HEAD, tmp_path / "project" / name)
    (path := tmp_path / "project" / "genexport.toml").write_text(TABLE.format("a") + TABLE.format("b"))
    return path


def built(result):
    return [line.split(",")[0] for line in result.out.splitlines() if ": built" in line]


def test_only_what_changed_is_built(cli, project, monkeypatch):
    root = project.parent
    monkeypatch.setattr(building, "REMEMBERED_SIZE", 0)
    assert built(cli("build", project)) == ["a", "b"]
    assert built(cli("build", project)) == []
    shutil.copytree(CASES / "pixelloss-bare", root / "b", dirs_exist_ok=True)
    assert built(cli("build", project)) == ["b"]
    (root / "a" / "checkpoint.json").write_text('{"num_heads": 2}')
    assert built(cli("build", project)) == ["a"]
    project.write_bytes(
        ("\ufeff" + project.read_text() + "[bundle.set]\nnum_heads = 3\n").replace("\n", "\r\n").encode()
    )
    assert built(cli("build", project)) == ["b"]
    (root / "artifacts" / "a" / "sample.fp32.onnx").write_text("damaged")
    assert built(cli("build", project)) == ["a"]

    moved = shutil.move(root, "elsewhere")
    program = "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules)); import genexport.__main__"
    assert run(sys.executable, "-c", program, "build", cwd=moved).endswith("ready in artifacts\nFalse\n")
    assert run("sha256sum", "-c", "SHA256SUMS", cwd=Path(moved, "artifacts")).count("OK") == 8
    monkeypatch.setattr(building, "__version__", "next")
    assert built(cli("build", Path(moved, "genexport.toml"))) == ["a", "b"]


def test_one_failure_does_not_stop_the_rest(cli, project, monkeypatch):
    (project.parent / "a" / "checkpoint.pth").write_text("")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    result = cli("build", project, status=2)
    assert built(result) == ["b"] and "is empty" in result.err and "\x1b" not in result.out + result.err
    suites = ElementTree.parse(project.parent / "artifacts" / "junit.xml").getroot()
    assert [suite.get("failures") for suite in suites] == ["1", "0"]
    assert "did not pass" in Path("summary.md").read_text()
    assert " a/" not in (project.parent / "artifacts" / "SHA256SUMS").read_text()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must hold [[bundle]]"),
        ("[[bundle]\n", "not valid TOML"),
        (TABLE.format("a").replace("formats", "format"), "Did you mean formats?"),
        (TABLE.format("a").replace('["onnx"]', '"onnx"'), "a list of names"),
        (TABLE.format("a").replace("onnx", "onxx"), "no format 'onxx'"),
        (TABLE.format("../a"), "plain folder name"),
        (TABLE.format("a") + TABLE.format("A"), "used twice"),
        ('[[bundle]]\nname = "a"\n', "needs model"),
    ],
    ids=range(8),
)
def test_a_bad_project_file(cli, text, cause):
    Path("genexport.toml").write_text(text)
    assert cause in cli("build", status=2).err
