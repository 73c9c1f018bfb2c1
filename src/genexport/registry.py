"""The tables of models and formats. Their parts are named, not imported, so that each loads only when it is used."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from genexport.errors import InputError, UnavailableError


def resolve(name: str) -> Any:
    try:
        return resolve_name(f"genexport.{name}")
    except ModuleNotFoundError as error:
        raise UnavailableError(f"This needs {error.name}, which is not installed: pip install {error.name}") from error


@dataclass(frozen=True)
class Model:
    loader: str  # a reference.loading.Loader
    graphs: str  # (eager module, Plan) -> graphs
    driver: str  # a runtime.driver.Driver
    suite: str  # a validation.suite.Suite
    files: str  # a module with `run` and `read_samples`, for files on disk


@dataclass(frozen=True)
class Format:
    title: str
    writer: str  # an exporter.formats.base.Writer
    session: str  # a runtime.sessions.base.Session
    audit: str | None  # file content -> what should not be in it; None where files are opaque


MODELS = {
    "wavenet": Model(
        "reference.wavenet.loader:WaveNetLoader",
        "exporter.wavenet.graphs:graphs",
        "runtime.wavenet.driver:WaveNetDriver",
        "validation.wavenet:WaveNetSuite",
        "files.wavenet",
    ),
    "pixelloss": Model(
        "reference.pixelloss.loader:PixelLossLoader",
        "exporter.pixelloss:graphs",
        "runtime.pixelloss:PixelLossDriver",
        "validation.pixelloss:PixelLossSuite",
        "files.pixelloss",
    ),
}

# In the order in which `load` prefers them.
FORMATS = {
    "onnx": Format(
        "ONNX", "exporter.formats.onnx:OnnxWriter", "runtime.sessions.onnx:OnnxSession", "validation.audit:audit_onnx"
    ),
    "tensorrt": Format(
        "TensorRT", "exporter.formats.tensorrt:TensorRTWriter", "runtime.sessions.tensorrt:TensorRTSession", None
    ),
    "torchscript": Format(
        "TorchScript",
        "exporter.formats.torchscript:TorchScriptWriter",
        "runtime.sessions.torch:TorchScriptSession",
        "validation.audit:audit_torchscript",
    ),
}


def model_named(name: str) -> Model:
    return MODELS[one_of(name, MODELS, "model")]


def format_named(name: str) -> Format:
    return FORMATS[one_of(name, FORMATS, "format")]


def one_of(value: str, choices: Any, what: str) -> str:
    if value not in choices:
        raise InputError(f"There is no {what} {value!r}. Choose from: {', '.join(choices)}.")
    return value
