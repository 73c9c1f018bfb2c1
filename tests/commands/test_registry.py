"""A model or a format is its own code and one row. Nothing that they share knows of it."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

import genexport
from genexport import cli as command_line
from genexport.options import Option
from genexport.registry import FORMATS, MODELS
from support import HEAD, ROOT, VOICE, assert_conforms, checkpoint

# The public names Recipe and --recipe belong to no one model: they are how users bring theirs.
MODEL_WORDS = r"wavenet|pixelloss|fractalgen|timm|speaker|\bmels?\b|num_heads"
FORMAT_WORDS = r'(?-i:"(native|onnx|tensorrt|torchscript|aoti)")'
SOURCES = [path for room in ("src", "reference", "exporter", "validation") for path in (ROOT / room).rglob("*.py")]


def offenders(pattern, own_folders):
    shared = [path for path in SOURCES if path.name != "registry.py"]
    shared = [path for path in shared if not own_folders & set(path.relative_to(ROOT).parts)]
    assert len(shared) > 50
    return {path.name for path in shared if re.search(pattern, path.read_text(encoding="utf-8"), re.IGNORECASE)}


def test_no_shared_file_names_a_model():
    assert offenders(MODEL_WORDS, set(MODELS)) == set()


def test_only_writers_and_sessions_name_a_format():
    assert offenders(FORMAT_WORDS, {"formats", "sessions"}) == set()


@pytest.fixture
def register(monkeypatch):
    """Adds a row, and makes the commands again."""

    def add(table, name, row):
        monkeypatch.setitem(table, name, row)
        monkeypatch.setattr(command_line.app, "registered_commands", [])
        command_line._add_commands()

    return add


def test_a_new_model_brings_its_own_options(cli, register, monkeypatch):
    received = {}

    def run_files(driver, request, **options):
        received.update(options)
        yield "ran"

    monkeypatch.setattr("genexport.runtime.pixelloss.files.run_mine", run_files, raising=False)
    options = (Option("cfg", float, "my own meaning."), Option("count", int, "how many.", least=1))
    row = replace(MODELS["pixelloss"], title="Mine", run_files="runtime.pixelloss.files:run_mine", run_options=options)
    register(MODELS, "mine", row)

    cli("onnx", "mine", checkpoint(HEAD), "-o", "b")
    cli("run", "b", "x.npy", "--cfg", 0, "--count", 3)
    assert received == {"cfg": 0.0, "count": 3}
    assert "--temperature does not apply" in cli("run", "b", "x.npy", "--temperature", 1, status=2).err
    assert "PixelLoss: the guidance weight. [default: 1] Mine: my own" in " ".join(cli("run", "--help").out.split())


def test_a_new_format_may_take_only_some_graphs(cli, register):
    row = replace(FORMATS["torchscript"], graphs=("generate",), options=(Option("level", int, "how hard to try."),))
    register(FORMATS, "mixed", row)
    for format, *options in (["mixed", "--level", 2], ["onnx"]):
        cli(format, "wavenet", checkpoint(VOICE), "-o", "b", *options)

    model = genexport.load("b", "mixed")
    graphs = {name: (graph.format, graph.file) for name, graph in model.artifact.graphs.items()}
    assert graphs["generate"] == ("torchscript", "generate.fp32.pt")
    assert graphs["condition"] == ("onnx", "condition.fp32.mixed.onnx") and Path("b/condition.fp32.onnx").exists()
    assert_conforms(VOICE, model)
    cli("validate", "b", "--format", "mixed", "--strict")
    assert "takes none of this model's graphs" in cli("mixed", "pixelloss", checkpoint(HEAD), status=2).err


def test_an_option_of_another_model_or_format_is_refused(cli):
    export = ("wavenet", checkpoint(VOICE))
    assert "--head does not apply to wavenet" in cli("onnx", *export, "--head", "guiding", status=2).err
    assert "No such option" in cli("onnx", *export, "--library", "rtx", status=2).err
    with pytest.raises(genexport.InputError, match="Did you mean library"):
        genexport.export(*export, libary="rtx")
