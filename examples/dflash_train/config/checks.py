"""Checking a key or a value, with errors in the words of TOML."""

import datetime
from collections.abc import Iterable
from functools import cache
from typing import Any

from pydantic import (
    ConfigDict,
    TypeAdapter,
    ValidationError,
)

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
    "less_than_equal": "at most {le:g}",
    "value_error": "a date such as 2026-01-31",
}


@cache
def _adapter(hint: Any) -> TypeAdapter[Any]:
    return TypeAdapter(hint, config=ConfigDict(strict=True, allow_inf_nan=False))


def checked(name: str, value: Any, hint: Any) -> Any:
    """Return the TOML or JSON `value` as the type `hint`, or raise an error that names it `name`."""
    if isinstance(value, datetime.date):
        value = value.isoformat()
    elif hint == tuple[str, ...] and isinstance(value, str):
        value = [value]
    try:
        return _adapter(hint).validate_python(tuple(value) if isinstance(value, list) else value)
    except ValidationError as failure:
        error = failure.errors()[0]
        place = name + "".join(f"[{index}]" for index in error["loc"])
        wanted = _REQUIREMENTS.get(error["type"], "valid").format(**error.get("ctx", {}))
        raise UserError(f"{place} must be {wanted}, not {error['input']!r}") from None


def refuse_unknown(keys: Iterable[str], known: Iterable[str], *, prefix: str) -> None:
    names = list(known)
    for key in keys:
        if key not in names:
            raise UserError(f"unknown setting {prefix}{key}; {nearest(key, names, prefix)}")
