"""What an operator asks of a new join token."""

import re

from covey.errors import InputError

DEFAULT_LIFETIME = "24h"
DEFAULT_USES = 10
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_lifetime(text: str) -> float:
    if text == "never":
        return 0
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhd]?)", text.strip().lower())
    if match is None or not float(match[1]):
        raise InputError(
            f'--expires "{text}" is not a duration', "Write 90s, 30m, 12h, 7d or never."
        )
    return float(match[1]) * _SECONDS[match[2]]
