"""`espalier trainer`."""

import re

from espalier.errors import InvalidInput

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_LONGEST = 366 * _UNITS["d"]


def seconds_of(text: str) -> float:
    """The length of a period such as `24h`. A bare number is refused, since its unit would be a guess."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([smhd])", text.strip())
    if not match or not 1 <= (seconds := float(match[1]) * _UNITS[match[2]]) <= _LONGEST:
        raise InvalidInput(f"{text!r} is not a period from 1s to 366d, such as 30m, 24h or 7d")
    return seconds


def command() -> None:
    raise NotImplementedError
