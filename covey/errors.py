"""Errors that a user can act on: each names the place, the cause and the fix."""

import difflib
from collections.abc import Iterable


class CoveyError(Exception):
    """A failure that Covey can explain. Its `cause` and `fix` are text."""

    exit_status = 1

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause, fix)
        self.cause = str(cause)
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.cause}\n  {self.fix}" if self.fix else self.cause

    @property
    def one_line(self) -> str:
        return f"{self.cause}. {self.fix}" if self.fix else self.cause


class InputError(CoveyError):
    """A `CoveyError` for which a file, a flag or a setting is at fault."""

    exit_status = 2


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that names the closest known word, with a leading space, or nothing."""
    folded = {name.casefold(): name for name in known}
    close = difflib.get_close_matches(word.casefold(), folded, n=1, cutoff=0.6)
    return f' Did you mean "{folded[close[0]]}"?' if close else ""


class GarbageError(ValueError):
    """Bytes from the network that are not what they should be. They are counted and dropped."""
