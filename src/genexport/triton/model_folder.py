"""The files of one model in a Triton Inference Server repository."""

import shutil
from contextlib import suppress
from pathlib import Path

from genexport.errors import InputError
from genexport.runtime.bundle.folder import Bundle
from genexport.runtime.bundle.manifest import MANIFEST, Artifact

PACKAGE = Path(__file__).parents[1]
COPIED_MODULES = "modules.txt"
ENTRY = '''"""Written by genexport."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from genexport.triton.entry_point import TritonPythonModel  # noqa: E402, F401
'''


def _runtime_files() -> list[Path]:
    """The modules that a server needs, relative to the package.

    The import rules in pyproject.toml let the runtime import only itself and the modules at the top of the package.
    """
    modules = [*PACKAGE.glob("*.py"), *PACKAGE.glob("runtime/**/*.py"), *PACKAGE.glob("triton/*.py")]
    return [path.relative_to(PACKAGE) for path in modules]


def _copied_modules(package: Path) -> list[Path]:
    """The copy may be of another release, with other modules. One from before 0.5.0 has no list of them."""
    listing = package / COPIED_MODULES
    if not listing.is_file():
        return list(package.rglob("*.py"))
    return [listing, *(package / name for name in listing.read_text(encoding="utf-8").splitlines())]


def foreign_entries(folder: Path) -> list[str]:
    """The files and folders in a model's folder that `write_model` did not write."""
    entry = folder / "1" / "model.py"
    ours = set()
    if entry.is_file() and entry.read_bytes().startswith(ENTRY.splitlines()[0].encode()):
        ours = {folder / "config.pbtxt", entry, *_copied_modules(folder / "1" / "genexport")}
        with suppress(InputError):
            bundle = Bundle(folder / "1" / "bundle")
            ours |= {bundle.folder / name for name in (MANIFEST, *bundle.manifest.files)}
        # The server's Python leaves compiled copies of the modules.
        ours |= set(folder.glob("1/**/__pycache__/*.pyc"))
    ours |= {parent for path in ours for parent in path.parents}
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path not in ours)


def write_model(folder: Path, bundle: Bundle, artifacts: list[Artifact], config: str) -> None:
    version = folder / "1"
    (version / "bundle").mkdir(parents=True)
    manifest = bundle.manifest.holding_only(artifacts)
    for name in manifest.files:
        shutil.copyfile(bundle.path(name), version / "bundle" / name)
    (version / "bundle" / MANIFEST).write_text(manifest.to_json())
    if Bundle(version / "bundle").faults():
        raise InputError(f"{bundle.folder} changed while it was being copied.\nTry again.")

    for path in _runtime_files():
        module = version / "genexport" / path
        module.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(PACKAGE / path, module)
    (version / "genexport" / COPIED_MODULES).write_text("".join(f"{path.as_posix()}\n" for path in _runtime_files()))
    (version / "model.py").write_text(ENTRY)
    (folder / "config.pbtxt").write_text(config)
