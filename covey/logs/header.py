"""Tells a table's column names from the titles, units and comments around them."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from covey.errors import InputError
from covey.logs.cells import holds_value, is_comment, is_text, split, trimmed
from covey.logs.names import distinct, excerpt, fold
from covey.logs.numbers import read_number
from covey.logs.stamps import is_stamp
from covey.logs.time_names import is_time_name

_UNIT = re.compile(
    r"[(\[].*[)\]]|.*[°%²³µ].*|\w{1,3}/\w{1,3}(\^?\d)?|-+|units?|deg.?|k?hz|rpm|m?bar|[hk]?pa|psi"
    r"|pp[mb]|[mnu]s|sec|hr|yr|m[va]|kwh?|[cm]m|kg|avg|smp|tot|float\d*|double|int\d*|string|long",
    re.IGNORECASE,
)
_SPLIT_STAMP = re.compile(r"\d:\d\d:\d\d,[0-9]{3}$")


class Header(NamedTuple):
    names: list[str]
    written: list[str]
    """The header's own cells; none if the table has no header."""
    line: int
    """Its index among the lines, or -1."""
    body: int
    """The index of the first line of data."""


def find_header(
    lines: list[str], separator: str, body: list[list[str]], wanted: Sequence[str], place: str
) -> Header:
    """`body` is a sample of rows that are surely data, as trimmed cells.

    A row that has the `wanted` names is the header, whatever else is near.
    """
    folded = set(map(fold, wanted)) - {""}
    width = max(map(len, body))
    valued = [
        at
        for at in range(width)
        if sum(holds_value(row[at]) or -is_text(row[at]) for row in body[-7:] if at < len(row)) > 0
    ]
    first = next(
        (at for at, line in enumerate(lines) if _is_data(line, separator, valued, body)), 0
    )
    rows = {at: _header_cells(lines[at], separator, width) for at in range(first)}
    if _counts_columns(trimmed(split(lines[first], separator)), body):
        rows = {first: trimmed(split(lines[first], separator))}
        first += 1
    # Of two rows that look alike, the second is a row of units, unless both are "key, value".
    ranked = [
        (
            (len(folded.intersection(map(fold, cells))), *_merit(cells, width)),
            at if width <= 2 else -at,
            at,
        )
        for at, cells in rows.items()
        if _could_name(cells, width, valued, is_comment(lines[at]))
    ]
    # A comment gives the names only if no plain row below it does.
    plain = [
        at
        for (_, fit, *_), _, at in ranked
        if not is_comment(lines[at]) and len(rows[at]) == width < 2 * fit
    ]
    ranked = [
        (merit, order, at)
        for merit, order, at in ranked
        if merit[0] or not is_comment(lines[at]) or at > max(plain, default=-1)
    ]
    if not ranked:
        line, written, names = -1, [], [""] * width
        above = rows.get(first - 1, [])
        halves = 1 < len(above) < width <= 2 * len(above) and all(map(is_text, above))
        if separator == "," and halves and not any("." in cell for cell in body[-1][1:]):
            raise unquoted_commas(place, ",".join(body[-1]))
    else:
        blank = max((at for at in rows if not rows[at] and at < ranked[-1][-1]), default=-1)
        line = max(ranked, key=lambda rank: (rank[0], rank[-1] > blank, rank[1]))[-1]
        written = rows[line]
        names = _with_groups(written, rows.get(line - 1, []))
        if len(names) == width - 1 and 2 * sum(len(row) == width for row in body) > len(body):
            names = _one_short(names, body, separator, place)
    # A row with one bad cell is still data, though it can't show where the data starts.
    while first - 1 > line and _is_mostly_data(lines[first - 1], separator, valued, width):
        first -= 1
    names = [" ".join(name.split()) for name in names] + [""] * (width - len(names))
    return Header(distinct(names), written, line, first)


def _is_data(line: str, separator: str, valued: list[int], body: list[list[str]]) -> bool:
    cells = trimmed(split(line, separator))
    if is_comment(line) or 2 * len(cells) <= min(map(len, body)):
        return False
    held = [cells[at] for at in valued if at < len(cells)]
    return any(map(holds_value, held)) and not any(map(is_text, held))


def _is_mostly_data(line: str, separator: str, valued: list[int], width: int) -> bool:
    cells = trimmed(split(line, separator))
    values = [holds_value(cells[at]) for at in valued if at < len(cells)]
    if is_comment(line) or len(cells) > width or not values:
        return False
    return values[0] or 2 * sum(values) > len(valued) or not any(map(is_text, cells or ["x"]))


def _header_cells(line: str, separator: str, width: int) -> list[str]:
    if is_comment(line) and not line.startswith("#\t"):
        line = line.lstrip("#/% ")
    cells = trimmed(split(line, separator))
    if separator == " " and len(cells) > width:
        # Names with spaces in them are set apart by wider gaps, or end in a bracketed unit.
        for gap in (r"\s{2,}|\t", r"\s+(?![(\[])"):
            if len(apart := re.split(gap, line.strip())) == width:
                return apart
    return cells


def _could_name(cells: list[str], width: int, valued: list[int], comment: bool) -> bool:
    if not cells or len(cells) < width - 1 or (comment and len(cells) != width):
        return 2 * len(cells) > width + 1 and not comment and not any(map(holds_value, cells))
    if len(cells) == 1 and width == 2 and (" " in cells[0] or ":" in cells[0]):
        return False
    values = sum(holds_value(cells[at]) for at in valued if at < len(cells))
    if values and not (is_time_name(cells[0]) and width > 2 and len(cells) == width):
        return 2 * values < len(valued) and not holds_value(cells[0])
    return any(is_text(cell) and any(map(str.isalpha, cell)) for cell in cells)


def _merit(cells: list[str], width: int) -> tuple[int, ...]:
    names = [cell for cell in cells if cell and not holds_value(cell)]
    units = sum(_UNIT.fullmatch(name) is not None for name in names)
    fit = min(len(names), width) - units - max(0, len(cells) - width) // 2
    return fit, any(map(is_time_name, names)), len(cells) == width, len(set(names))


def _counts_columns(first: list[str], body: list[list[str]]) -> bool:
    """Whether the first row is the 0, 1, 2... that a data frame writes for unnamed columns."""
    numbers = first[1:] if first[:1] == [""] else first
    counted = len(numbers) > 2 and numbers == [str(at) for at in range(len(numbers))]
    return counted and all("." in "".join(row) for row in body[1:])


def _with_groups(names: list[str], above: list[str]) -> list[str]:
    """Repeated names take the group written above them: "accel x", "gyro x"."""
    if len(set(names)) == len(names) or not 1 < len(above) <= len(names):
        return names
    joined, group = [], ""
    for at, name in enumerate(names):
        group = above[at] if at < len(above) and above[at] else group
        joined.append(f"{group} {name}" if name and names.count(name) > 1 else name)
    return joined


def _one_short(names: list[str], body: list[list[str]], separator: str, place: str) -> list[str]:
    """The missing name is the first column's (an index), unless that one is plainly the time."""
    full = [row for row in body if len(row) > len(names)]
    if separator == "," and (at := _split_stamp(full)) is not None:
        return [*names[: at + 1], "milliseconds", *names[at + 1 :]]
    first, second = ([read_number(row[at]) or 0 for row in full] for at in (0, 1))
    counts = len(full) > 1 and all(b - a == 1 for a, b in itertools.pairwise(first))
    second_is_time = is_stamp(full[0][1]) or (counts and second == sorted(set(second)))
    time_is_named = is_time_name(names[0]) and not second_is_time
    splits_a_number = all(re.fullmatch(r"-?\d+,\d+", ",".join(row[-2:])) for row in full)
    if separator == "," and splits_a_number and (time_is_named or not counts):
        raise unquoted_commas(place, ",".join(full[0]))
    return [*names, ""] if time_is_named else ["", *names]


def _split_stamp(rows: list[list[str]]) -> int | None:
    """The column of times such as 14:05:00,250, whose comma has been taken for a separator."""
    for at in range(len(rows[0]) - 1):
        if all(_SPLIT_STAMP.search(",".join(row[at : at + 2])) for row in rows):
            # With whole numbers only, the comma in doubt could as well be a reading's.
            parts = [int(row[at + 1]) for row in rows]
            points = any("." in cell for row in rows for cell in row[at + 2 :])
            return at if points or min(parts) < 100 else None
    return None


def unquoted_commas(place: str, row: str) -> InputError:
    return InputError(
        f'{place} has more cells than column names, as in "{excerpt(row)}"',
        "If those commas are decimal marks, save the log with semicolons between its columns "
        '(or, for a single column, set data.decimal = ","). Otherwise name every column.',
    )
