"""Plain eager models, their configs, and the reading of checkpoints. They judge artifacts, so none is tuned."""

from importlib import import_module
from typing import Any

from genexport.registry import MODELS


def _modules_by_name() -> dict[str, str]:
    modules = {"save": "checkpoints.saving"}
    for model in MODELS.values():
        for module, names in model.public_names.items():
            modules |= dict.fromkeys(names, module)
    return modules


_MODULES = _modules_by_name()
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    """Each is imported on first use, since torch takes seconds."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
