"""Checks the values of a config with pydantic, and words its findings for the user.

Values may come as text, from `--set`, so the types here also take numbers, lists and switches that are written out.
"""

from collections.abc import Mapping
from typing import Annotated, Any

import pydantic
from pydantic import BeforeValidator, Field, TypeAdapter, ValidatorFunctionWrapHandler, WrapValidator

from genexport.errors import InputError


def must_be(expectation: str) -> WrapValidator:
    """Put this last in an Annotated type. It replaces pydantic's reasons with one description of a right value."""

    def check(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except pydantic.ValidationError as error:
            raise ValueError(expectation) from error

    return WrapValidator(check)


def _as_float(value: Any) -> float:
    """Through text, which takes NumPy's numbers and YAML's "1e-3", and refuses true and false."""
    return float(str(value))


def _split_if_text(value: Any) -> Any:
    return value.strip("[]()").split(",") if isinstance(value, str) else value


def _none_if_written_out(value: Any) -> Any:
    return None if str(value).lower() in ("none", "null") else value


def any_case_of(*choices: str) -> BeforeValidator:
    """Gives the choice as it is spelt here. An empty choice is written as none."""
    spellings = {choice.lower(): choice for choice in choices}

    def spelt(value: Any) -> str:
        text = "" if _none_if_written_out(value) is None else str(value).lower()
        if text not in spellings:
            raise ValueError("one of " + ", ".join(choice or "none" for choice in choices))
        return spellings[text]

    return BeforeValidator(spelt)


Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_as_float), must_be("a finite number")]
Integer = Annotated[int, BeforeValidator(_as_float), must_be("a whole number")]
Count = Annotated[int, Field(ge=1), BeforeValidator(_as_float), must_be("a whole number from 1 up")]
Counts = Annotated[tuple[Count, ...], BeforeValidator(_split_if_text), must_be("a list of whole numbers")]
Switch = Annotated[bool, BeforeValidator(lambda value: str(value)), must_be("true or false")]
OptionalNumber = Annotated[Number | None, BeforeValidator(_none_if_written_out), must_be("a finite number, or none")]
OptionalCount = Annotated[
    Count | None, BeforeValidator(_none_if_written_out), must_be("a whole number from 1 up, or none")
]


def checked_settings(schema: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """The values whose keys are in `schema`, a TypedDict, each as its own type. Other keys are ignored."""
    try:
        settings: dict[str, Any] = TypeAdapter(schema).validate_python(dict(values))
    except pydantic.ValidationError as error:
        raise InputError(_explanation(error, values)) from error
    return settings


def settings_from(origin: str, schema: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """`checked_settings`, with an error that says where the values came from."""
    try:
        return checked_settings(schema, values)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from error


def _explanation(error: pydantic.ValidationError, values: Mapping[str, Any]) -> str:
    """Of the first wrong value, or else of all the missing ones."""
    missing = []
    for fault in error.errors():
        key = str(fault["loc"][0])
        if fault["type"] != "missing":
            return f"{key} is {values[key]!r}, but must be {fault['ctx']['error']}."
        missing.append(key)
    return f"It needs {' and '.join(missing)}."
