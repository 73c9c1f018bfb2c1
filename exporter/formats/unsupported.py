"""How a table of operators refuses a call."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Result = TypeVar("Result")


class UnsupportedCallError(NotImplementedError):
    """A call, or one of its arguments, has no form in a format."""


def require_handled(handled: object, what: str) -> None:
    if not handled:
        raise UnsupportedCallError(what)


def call_from(table: Mapping[str, Callable[..., Result]], format: str, name: str, *args: Any, **kwargs: Any) -> Result:
    """Calls the table's entry. A refusal names the call and the format."""
    if name not in table:
        raise UnsupportedCallError(f"`{name}` is not in the table of {format} operators.")
    try:
        inspect.signature(table[name]).bind(*args, **kwargs)
    except TypeError as error:
        raise UnsupportedCallError(f"`{name}` is not written to {format} with these arguments: {error}.") from error
    try:
        return table[name](*args, **kwargs)
    except UnsupportedCallError as error:
        raise UnsupportedCallError(f"`{name}` is not written to {format} with {error}.") from None
