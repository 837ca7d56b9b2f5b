"""Errors that cost one file or one payload, and never the process that reads it."""

import contextlib
from collections.abc import Iterator

from covey.errors import CoveyError, InputError


class UnopenedLog(InputError, OSError):
    """Raised for a database or an archive that can't be opened. Like any file, it may be later."""


class ReaderFailure(InputError):
    """Raised in place of an exception that no input should cause."""


@contextlib.contextmanager
def contained(place: object) -> Iterator[None]:
    try:
        yield
    except (CoveyError, OSError):
        raise
    except Exception as error:
        raise ReaderFailure(
            f"{place} can't be read: the reader failed on it ({type(error).__name__})",
            "If it holds readings, save them as CSV, and report this as a fault in Covey.",
        ) from error
