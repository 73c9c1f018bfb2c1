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
    service: str  # a runtime.serving.Service
    files: str  # a module with `run` and `read_samples`, for files on disk


@dataclass(frozen=True)
class Format:
    title: str
    writer: str  # an exporter.formats.base.Writer
    session: str  # a runtime.sessions.base.Session
    audit: str | None  # file content -> what should not be in it; None where files are opaque


DEFAULT_MAX_BATCH = 64
MAX_BATCH = 4096
RECIPE = "recipe"
RECIPE_GROUP = "genexport.recipes"

MODELS = {
    "wavenet": Model(
        "reference.wavenet.loader:WaveNetLoader",
        "exporter.wavenet.graphs:graphs",
        "runtime.wavenet.driver:WaveNetDriver",
        "validation.wavenet.suite:WaveNetSuite",
        "runtime.wavenet.service:WaveNetService",
        "runtime.wavenet.files",
    ),
    "pixelloss": Model(
        "reference.pixelloss.loader:PixelLossLoader",
        "exporter.pixelloss.graphs:graphs",
        "runtime.pixelloss.driver:PixelLossDriver",
        "validation.pixelloss.suite:PixelLossSuite",
        "runtime.pixelloss.service:PixelLossService",
        "runtime.pixelloss.files",
    ),
    "timm": Model(
        "reference.timm.loader:TimmLoader",
        "exporter.recipe.graphs:graphs",
        "runtime.timm.driver:TimmDriver",
        "validation.timm.suite:TimmSuite",
        "runtime.recipe.service:RecipeService",
        "runtime.timm.files",
    ),
    RECIPE: Model(
        "reference.recipe.loader:RecipeLoader",
        "exporter.recipe.graphs:graphs",
        "runtime.recipe.driver:RecipeDriver",
        "validation.recipe.suite:RecipeSuite",
        "runtime.recipe.service:RecipeService",
        "runtime.recipe.files",
    ),
}

# In the order in which `load` prefers them.
FORMATS = {
    "onnx": Format(
        "ONNX",
        "exporter.formats.onnx.writer:OnnxWriter",
        "runtime.sessions.onnx:OnnxSession",
        "validation.checks.purity:audit_onnx",
    ),
    "tensorrt": Format(
        "TensorRT", "exporter.formats.tensorrt:TensorRTWriter", "runtime.sessions.tensorrt:TensorRTSession", None
    ),
    "torchscript": Format(
        "TorchScript",
        "exporter.formats.torchscript:TorchScriptWriter",
        "runtime.sessions.torch:TorchScriptSession",
        "validation.checks.purity:audit_torchscript",
    ),
    "aoti": Format("AOTInductor", "exporter.formats.aoti:AotiWriter", "runtime.sessions.aoti:AotiSession", None),
}


def identify(name: str) -> tuple[str, str | None]:
    """What a user typed as MODEL -> its row, and package.module:recipe if it is a recipe."""
    if ":" in name:
        return RECIPE, name
    if name in MODELS.keys() - {RECIPE}:
        return name, None
    from importlib.metadata import entry_points

    installed = {entry.name: entry.value for entry in entry_points(group=RECIPE_GROUP)}
    choices = [*(model for model in MODELS if model != RECIPE), *installed, "package.module:recipe"]
    return RECIPE, installed[one_of(name, choices, "model")]


def model_named(name: str) -> Model:
    return MODELS[one_of(name, MODELS, "model")]


def format_named(name: str) -> Format:
    return FORMATS[one_of(name, FORMATS, "format")]


def one_of(value: str, choices: Any, what: str) -> str:
    if value not in choices:
        raise InputError(f"There is no {what} {value!r}. Choose from: {', '.join(choices)}.")
    return value
