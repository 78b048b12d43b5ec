"""Errors that are the user's to mend, and how text from the user is made safe to show."""

import re

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class UserError(Exception):
    """Bad input or a bad setting. The command line shows the message alone, without a traceback."""


def printable(text: str) -> str:
    """Spell out control characters (all but tab and newline), so that a terminal does not obey them."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match.group()):02x}", text)
