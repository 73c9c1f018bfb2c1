"""Installs that never reach a network: each new environment borrows this one's dependencies."""

import platform
import shutil
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

import genexport
from support import COMMAND, ROOT, VOICE, read_wav, run

pytestmark = pytest.mark.xdist_group("packaging")
SITE = Path(sysconfig.get_path("purelib"))


@pytest.fixture(scope="module")
def distributions(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in ("src", "reference", "exporter", "validation"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Source"]):
        run(*git, *command)
    run(sys.executable, "-m", "build", "--no-isolation", source)
    return {
        "wheel": next(source.glob("dist/*.whl")),
        "sdist": next(source.glob("dist/*.tar.gz")),
        "git": f"git+{source.as_uri()}",
    }


def environment(folder, distribution, borrowed):
    venv.create(folder, symlinks=True)
    site = next(folder.glob("lib/python*/site-packages"))
    for path in SITE.iterdir():
        if borrowed(path.name) and "genexport" not in path.name:
            (site / path.name).symlink_to(path)
    options = ("--no-deps", "--no-build-isolation", "--no-index")
    run(sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "install", *options, distribution)
    return folder / "bin"


def test_the_wheel_adds_one_name_with_types(distributions):
    with zipfile.ZipFile(distributions["wheel"]) as wheel:
        names = wheel.namelist()
    assert {name.split("/")[0] for name in names} == {"genexport", f"genexport-{genexport.__version__}.dist-info"}
    sources = [path for name in ("src", "reference", "exporter", "validation") for path in (ROOT / name).rglob("*.py")]
    assert "genexport/py.typed" in names and sum(name.endswith(".py") for name in names) == len(sources)


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_each_distribution_runs_the_demo(distributions, tmp_path, kind):
    programs = environment(tmp_path / "venv", distributions[kind], lambda name: True)
    run(programs / "genexport", "demo", cwd=tmp_path)
    assert len(read_wav(tmp_path / "artifacts" / "demo" / "demo.wav")[0]) == 208 * 256
    assert genexport.load(tmp_path / "artifacts" / "demo" / "voice").format == "native"


@pytest.mark.parametrize(("format", "engine"), [("onnx", "onnxruntime"), ("native", "llvmlite")])
def test_a_server_needs_only_numpy_and_an_engine(distributions, exported, tmp_path, format, engine):
    programs = environment(tmp_path / "venv", distributions["wheel"], lambda name: name.startswith(("numpy", engine)))
    program = "import genexport, numpy, sys; print(genexport.load(sys.argv[1]).generate(numpy.zeros((20, 3))).shape)"
    assert run(programs / "python", "-c", program, exported(VOICE, format), cwd=tmp_path) == "(48,)\n"


def test_help_imports_nothing_heavy():
    program = "import sys, atexit; atexit.register(lambda: print(*sys.modules)); import genexport.__main__"
    shown = run(sys.executable, "-c", program, "--help").split()
    assert "--install-completion" in shown and not {"torch", "numpy", "onnxruntime"} & set(shown)
    assert run(*COMMAND, "--version") == f"genexport {genexport.__version__}\n"


def test_doctor_says_what_works_and_why_the_rest_does_not(cli):
    lines = [" ".join(line.split()) for line in cli("doctor").out.splitlines()]
    assert {
        "onnx run on cpu yes",
        "torchscript export yes",
        f"native --processor {platform.machine()} run on cpu yes",
    } < set(lines)
    assert all(line.endswith(("yes", "not tried")) or " no: " in line for line in lines)
