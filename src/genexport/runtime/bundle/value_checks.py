"""Checks of single values in a manifest, which anyone may have edited. Each raises ValueError and names the value.

They do not use pydantic, since a server opens bundles with only NumPy and an engine installed.
"""

import reprlib
from collections.abc import Collection
from typing import Any


def require(condition: object, name: str, value: object, expected: str) -> None:
    if not condition:
        raise ValueError(f"{name} is {reprlib.repr(value)}, but must be {expected}")


def whole_number(value: Any, name: str, least: int = 1, most: int = 2**31) -> int:
    require(type(value) is int and least <= value <= most, name, value, f"a whole number from {least} to {most:,}")
    return int(value)


def number(value: Any, name: str, least: float, most: float) -> float:
    require(type(value) in (int, float) and least <= value <= most, name, value, f"a number from {least:g} to {most:g}")
    return float(value)


def one_of(value: Any, name: str, choices: Collection[Any]) -> Any:
    require(value in list(choices), name, value, "one of " + ", ".join(map(repr, choices)))
    return value


def of_type(value: Any, name: str, kind: type) -> Any:
    words = {str: "text", bool: "true or false", list: "a list", dict: "a table"}
    require(type(value) is kind, name, value, words[kind])
    return value


def optional_text(value: Any, name: str) -> str | None:
    return None if value is None else str(of_type(value, name, str))


def text_table(value: Any, name: str) -> dict[str, str]:
    return {key: of_type(text, f"{key} in {name}", str) for key, text in of_type(value, name, dict).items()}
