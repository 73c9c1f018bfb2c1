"""Reads what timm's config.json, or the arguments of its train.py, say about a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from genexport.errors import InputError
from genexport.reference.checkpoints.settings import Parser, integer, integers, parsed, positive, real


def _reals(value: Any) -> list[float]:
    """a list of numbers"""
    return [real(item) for item in value]


def _text(value: Any) -> str:
    """text"""
    if not isinstance(value, str):
        raise TypeError
    return value


def _table(value: Any) -> dict[Any, Any]:
    """a table of keys and values"""
    if not isinstance(value, Mapping):
        raise TypeError
    return dict(value)


def _names(value: Any) -> dict[int, str]:
    """a list of names, or a table of them by class number"""
    if isinstance(value, str):
        raise TypeError
    pairs = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {integer(index): str(name) for index, name in pairs}


PREPROCESSING: Mapping[str, Parser] = {
    "input_size": integers,
    "mean": _reals,
    "std": _reals,
    "crop_pct": real,
    "crop_mode": _text,
    "interpolation": _text,
}
# The constructor's arguments that stand outside `model_args`, by the names that timm's files use.
CONSTRUCTOR_NAMES = {"global_pool": "global_pool", "gp": "global_pool", "bn_eps": "bn_eps", "in_chans": "in_chans"}
PARSERS: Mapping[str, Parser] = {
    **PREPROCESSING,
    **dict.fromkeys(("architecture", "model", "global_pool", "gp"), _text),
    **dict.fromkeys(("model_args", "model_kwargs", "label_descriptions"), _table),
    **dict.fromkeys(("label_names", "labels"), _names),
    **dict.fromkeys(("img_size", "in_chans"), positive),
    "num_classes": integer,
    "bn_eps": real,
}


@dataclass
class Description:
    """What is known of a model so far. What is added later wins."""

    architecture: str | None = None
    num_classes: int | None = None
    model_args: dict[str, Any] = field(default_factory=dict)
    preprocessing: dict[str, Any] = field(default_factory=dict)
    labels: dict[int, str] = field(default_factory=dict)
    origins: list[str] = field(default_factory=list)

    def add(self, config: Mapping[str, Any], origin: str) -> None:
        nested = config.get("pretrained_cfg")
        flat = {**nested, **config} if isinstance(nested, Mapping) else config
        # train.py leaves None, or for `interpolation` an empty string, where an option was not given.
        given = {key: x for key, x in flat.items() if x is not None and (key, x) != ("interpolation", "")}
        values = parsed(given, PARSERS, origin)
        if not values:
            return
        self.origins.append(origin)
        self.architecture = values.get("architecture", values.get("model", self.architecture))
        self.num_classes = values.get("num_classes", self.num_classes)
        arguments = {ours: values[theirs] for theirs, ours in CONSTRUCTOR_NAMES.items() if theirs in values}
        arguments |= values.get("model_kwargs", {}) | values.get("model_args", {})
        self.num_classes = arguments.pop("num_classes", self.num_classes)
        self.model_args |= arguments

        if "input_size" in values and len(values["input_size"]) != 3:
            raise InputError(
                f"{origin}: input_size is {list(values['input_size'])}, but must be channels, height, width."
            )
        if "input_size" in values:
            self.model_args["in_chans"] = arguments.get("in_chans", values["input_size"][0])
        elif side := values.get("img_size", arguments.get("img_size")):
            values["input_size"] = (3, *side) if isinstance(side, list | tuple) else (3, side, side)
        self.preprocessing |= {key: values[key] for key in PREPROCESSING if key in values}

        if names := values.get("label_names", values.get("labels")):
            described = values.get("label_descriptions", {})
            self.labels = {index: str(described.get(name, name)) for index, name in names.items()}
