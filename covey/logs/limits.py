"""The largest input that the readers accept. A line past these is skipped and counted."""

from covey.errors import InputError

MAX_LINE_BYTES = 1 << 20
"""One line of a log, one JSON record or one payload."""
MAX_COLUMNS = 4096
"""Columns of a table, keys of flattened JSON, or sensors in long form."""
MAX_NESTING = 16
MAX_TEXT_BYTES = 200
"""A label, a sensor's name or a time is cut to this length."""
MAX_CLASSES = 1000
MAX_WORKBOOK_BYTES = 128 << 20
"""Once it is unpacked."""
MAX_UNPACKED_RATIO, ANY_RATIO_BYTES = 250, 8 << 20
"""A gzip or Parquet file may unpack to so many times its size, or to so many bytes."""
TOO_LONG = f"a line longer than {MAX_LINE_BYTES >> 20} MiB"
RECORD = "a record that"
"""With this for its place, an error's cause is the reason to skip a line."""
PAST_A_LIMIT = (TOO_LONG, RECORD)
"""How those reasons start."""


def line_too_long(place: str) -> InputError:
    return InputError(
        f"{place} has {TOO_LONG}",
        "Write one row or one JSON record on each line.",
    )


def too_many_columns(place: str) -> InputError:
    return InputError(
        f"{place} has more than {MAX_COLUMNS} columns",
        "Write one row for each moment, with a column for each channel.",
    )


def most_unpacked(size: int) -> int:
    return max(MAX_UNPACKED_RATIO * size, ANY_RATIO_BYTES)


def unpacks_too_far(place: str) -> InputError:
    return InputError(
        f"{place} unpacks to more than {MAX_UNPACKED_RATIO} times its size",
        "If it is a log, give it unpacked, or as CSV.",
    )


def too_deep(place: str) -> InputError:
    return InputError(
        f"{place} nests JSON more than {MAX_NESTING} levels deep", "Log flatter records."
    )
