"""Checking a key or a value, with errors in the words of TOML."""

import datetime
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from dflash_train.errors import UserError, nearest

# What a value must be, by the type of pydantic's error, in the words of TOML and not of Python.
_REQUIREMENTS = {
    "int_type": "a whole number",
    "float_type": "a finite number",
    "finite_number": "a finite number",
    "bool_type": "true or false",
    "string_type": "a string",
    "dict_type": "a table",
    "tuple_type": "a list",
    "literal_error": "one of {expected}",
    "greater_than_equal": "at least {ge:g}",
    "greater_than": "above {gt:g}",
    "less_than": "below {lt:g}",
    "less_than_equal": "at most {le:,.13g}",
    "too_long": "a list of at most {max_length}",
    "value_error": "a date such as 2026-01-31",
}


STRICT = ConfigDict(strict=True, allow_inf_nan=False, extra="forbid")


@cache
def _adapter(hint: Any) -> TypeAdapter[Any]:
    return TypeAdapter(hint, config=STRICT)


def as_field(value: Any, hint: Any) -> Any:
    """A TOML or JSON `value` in the form in which a setting holds it."""
    if isinstance(value, datetime.date):
        return value.isoformat()
    if hint == tuple[str, ...] and isinstance(value, str):
        return (value,)
    return tuple(value) if isinstance(value, list) else value


@contextmanager
def naming(name: str, known: Iterable[str] = ()) -> Iterator[None]:
    """Word pydantic's complaint about the value or table `name`, whose keys are the `known` ones."""
    try:
        yield
    except ValidationError as failure:
        error = failure.errors()[0]
        place = name + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])
        if error["type"] == "unexpected_keyword_argument":
            hint = nearest(str(error["loc"][0]), list(known), f"{name}.")
            raise UserError(f"unknown setting {place}; {hint}") from None
        wanted = _REQUIREMENTS.get(error["type"], "valid").format(**error.get("ctx", {}))
        raise UserError(f"{place} must be {wanted}, not {reprlib.repr(error['input'])}") from None


def checked(name: str, value: Any, hint: Any) -> Any:
    """Return the TOML or JSON `value` as the type `hint`, or raise an error that names it `name`."""
    with naming(name):
        return _adapter(hint).validate_python(as_field(value, hint))
