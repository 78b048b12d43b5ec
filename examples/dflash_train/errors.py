"""Errors that are the user's to mend, and how text from the user is made safe to show."""

import difflib
import re
from collections.abc import Sequence

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class UserError(Exception):
    """Bad input or a bad setting. The command line shows the message alone, without a traceback."""


class BadRecord(ValueError):
    """One record cannot be used, though those after it may be. The message is the cause alone."""


def nearest(name: str, known: Sequence[str], prefix: str = "") -> str:
    """The end of a message about a `name` that is none of the `known` ones."""
    close = difflib.get_close_matches(name, known, n=1)
    return f"did you mean {prefix}{close[0]}?" if close else f"the known ones are {', '.join(known)}"


def printable(text: str) -> str:
    """Spell out control characters (all but tab and newline), so that a terminal does not obey them."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match.group()):02x}", text)
