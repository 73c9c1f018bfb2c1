"""Reads the config that says what the weights do not."""

import difflib
import math
from collections.abc import Callable, Mapping
from typing import Any

from genexport.errors import InputError

Parser = Callable[[Any], Any]


def parsed(values: Mapping[str, Any], parsers: Mapping[str, Parser], origin: str) -> dict[str, Any]:
    """The known keys, each as its own type. Other keys are ignored."""
    result = {}
    for key in parsers.keys() & values.keys():
        try:
            result[key] = parsers[key](values[key])
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{origin}: {key} is {values[key]!r}, but must be {parsers[key].__doc__}.") from error
    return result


def require_known(keys: Any, known: Any, what: str) -> None:
    for key in keys:
        if key not in known:
            close = difflib.get_close_matches(str(key).lower(), list(known), n=1)
            advice = f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(known)}."
            raise InputError(f"There is no {what} {key!r}. {advice}")


def real(value: Any) -> float:
    """a finite number"""
    if isinstance(value, bool) or not math.isfinite(float(value)):
        raise ValueError
    return float(value)


def integer(value: Any) -> int:
    """a whole number"""
    if not real(value).is_integer():
        raise ValueError
    return int(real(value))


def positive(value: Any) -> int:
    """a whole number from 1 up"""
    if integer(value) < 1:
        raise ValueError
    return integer(value)


def integers(value: Any) -> tuple[int, ...]:
    """a list of whole numbers"""
    return tuple(map(positive, value.strip("[]()").split(",") if isinstance(value, str) else value))


def boolean(value: Any) -> bool:
    """true or false"""
    return bool(["false", "true", "0", "1"].index(str(value).lower()) % 2)


def optional(parser: Parser) -> Parser:
    def parse(value: Any) -> Any:
        return None if str(value).lower() in ("none", "null") else parser(value)

    parse.__doc__ = f"{parser.__doc__}, or none"
    return parse


def choice(*options: str) -> Parser:
    def parse(value: Any) -> str:
        text = str(value).lower()
        return options[[option.lower() for option in options].index("" if text in ("none", "null") else text)]

    parse.__doc__ = "one of " + ", ".join(option or "none" for option in options)
    return parse
