"""Parses a block of delimited lines: by `numpy.loadtxt` if all are regular, else line by line.

A regular line is a row with the usual number of cells. One comment, repeated header or torn line
sends its whole block down the slower path, which counts what it skips.
"""

import functools
import io
import math
import re
from collections.abc import Callable, Iterator

import numpy as np

from covey.logs.cells import holds_value, is_comment, is_text, is_total, split, trimmed
from covey.logs.frame import Frame, SkipCounts, text_column
from covey.logs.layout import Layout
from covey.logs.limits import MAX_COLUMNS, MAX_TEXT_BYTES
from covey.logs.names import distinct, fold, without_unit
from covey.logs.numbers import read_number, unit_of
from covey.logs.text import count_lines
from covey.logs.time_units import is_time_name
from covey.logs.units import ALSO_WORDS, is_unit, split_unit

_TERMINATOR = re.compile(rb"; *\n")
_DIGIT = re.compile(r"\d")
_SWAP_MARKS = bytes.maketrans(b".,", b",.")
_MAX_QUOTED_LINES = 8
_MAX_TABLE_BYTES = 8 << 20


def parse_block(
    text: bytes, line: int, layout: Layout, tally: SkipCounts, whole: bool
) -> Iterator[Frame]:
    """The rows in `text`, whose first line is number `line`. `whole` is as in `Block`."""
    if layout.terminator:
        text = _TERMINATOR.sub(b"\n", text)
    if not whole and _is_cut_short(text, layout):
        tally.add("torn line", line, text.decode(errors="replace"))
        text = b""
    if text.isspace():
        return
    count = count_lines(text)
    columns = _parse_regular(text, count, layout) if count else None
    if columns is None:
        yield from _parse_line_by_line(text, line, layout, tally)
    else:
        lines = np.arange(line, line + count)
        yield Frame(columns, lines, tally, frozenset(layout.commas), unit_row=layout.units)


def _parse_regular(text: bytes, count: int, layout: Layout) -> dict[str, np.ndarray] | None:
    """The columns of the `count` lines in `text`, or None if any line is not regular."""
    last = text[text.rfind(b"\n", 0, -1) + 1 :].decode(errors="replace")
    irregular = (
        layout.moved is not None
        or all(layout.text_bytes)
        or (layout.text_bytes[0] and any(_starts_a_line(m, text) for m in (b"#", b"//", b"%")))
        or is_total(split(last, layout.separator))
    )
    columns = None if irregular else _load_columns(text, count, layout)
    width = len(layout.names)
    if columns is None or any(cells.tobytes().strip(b" \0") for cells in columns[width:]):
        return None
    columns += [np.zeros(count, "S1")] * (width - len(columns))
    return dict(zip(layout.names, columns, strict=False))


def _load_columns(text: bytes, count: int, layout: Layout) -> list[np.ndarray] | None:
    """A column for each field, named or not. Widens `layout.text_bytes` where text outgrows it."""
    sizes = (layout.text_bytes + [4] * layout.fields)[: layout.fields]
    if count * (sum(sizes) + 8 * len(sizes)) > _MAX_TABLE_BYTES:
        return None
    # numpy knows only the decimal point, so commas and points trade places for it.
    swapped = bool(layout.commas) and layout.separator != ","
    table = _load_table(text.translate(_SWAP_MARKS) if swapped else text, sizes, layout.separator)
    if table is None or len(table) != count:
        return None
    columns = [np.ascontiguousarray(table[f"f{at}"]) for at in range(len(sizes))]
    for at, size in enumerate(sizes):
        if not size:
            continue
        # numpy silently cuts text that is too long, so a full cell may have lost its end.
        if size < MAX_TEXT_BYTES and columns[at].view(np.uint8)[size - 1 :: size].any():
            if at >= len(layout.text_bytes):
                return None
            layout.text_bytes[at] = min(MAX_TEXT_BYTES, 4 * size)
            return _load_columns(text, count, layout)
        cells = columns[at].tobytes()
        if b' "' in cells:  # numpy takes a quote after a space for part of the cell.
            return None
        if swapped:
            columns[at] = np.frombuffer(cells.translate(_SWAP_MARKS), columns[at].dtype)
    return columns


def _load_table(text: bytes, sizes: list[int], separator: str) -> np.ndarray | None:
    """A record for each line. `sizes` are the bytes for each field's text, or 0 for a number."""

    def load(converter: Callable[[str], float] | None) -> np.ndarray | None:
        numeric = [at for at, size in enumerate(sizes) if not size]
        try:
            return np.loadtxt(
                io.BytesIO(text),
                dtype=[("", f"S{size}" if size else "f8") for size in sizes],
                delimiter=None if separator == " " else separator,
                converters=dict.fromkeys(numeric, converter) if converter else None,
                comments=None,
                quotechar='"',
                encoding="latin1",  # Leaves the bytes of UTF-8 text as they are.
                ndmin=1,
            )
        except ValueError:
            return None

    table = load(None)
    if table is not None:
        return table
    # Once blanks are allowed, numpy reads a line of bare separators as a row. So too a short line
    # that ends in a quote and a space, where spaces separate.
    bare = re.search(f'\n[ \t"{separator}]*\n'.encode(), b"\n" + text)
    return None if bare or (separator == " " and b'"' in text) else load(_number_or_missing)


def _number_or_missing(cell: str) -> float:
    """Reads a blank, "NA" and the other spellings that numpy refuses."""
    if not cell:
        return math.nan
    try:
        return _read_spelling(cell) if "_" in cell else float(cell)
    except ValueError:
        return _read_spelling(cell)


@functools.lru_cache(maxsize=256)
def _read_spelling(cell: str) -> float:
    text = cell.encode("latin1").decode(errors="replace")
    value = read_number(text)
    if value is None or (value == value and unit_of(text)):
        raise ValueError(text)  # `Frame.numbers` counts bad cells, and keeps track of units.
    return value


def _starts_a_line(mark: bytes, text: bytes) -> bool:
    return mark[:1] in text and (text.startswith(mark) or b"\n" + mark in text)


def _is_cut_short(text: bytes, layout: Layout) -> bool:
    """Whether a last line with no line end stops in the middle of a number."""
    last = split(text.decode(errors="replace").strip(), layout.separator)[-1:] or [""]
    match = re.fullmatch(r"-?\d*(\.?)(\d*)", last[0].strip())
    if match is None or not match[0]:
        return False
    return len(match[2]) < layout.last_decimals or (match[1] == "." and not match[2])


def _parse_line_by_line(
    text: bytes, first: int, layout: Layout, tally: SkipCounts
) -> Iterator[Frame]:
    """Every column as text. Lines that are not rows go into the tally.

    A frame ends where a later header, or its row of units, says something new.
    """
    lines = text.decode(errors="replace").split("\n")[:-1]
    separator = layout.separator
    header = set(filter(None, layout.header))
    rows: list[list[str]] = []
    numbers: list[int] = []
    for at, line in enumerate(lines):
        if not line.strip(f' \t"{separator}'):
            continue
        if line.count('"') % 2 and not is_comment(line):
            line = _join_quoted(lines, at, layout)
        cells, width = split(line, separator), len(layout.names)
        if not cells:  # Only blanks of another kind, such as a form feed.
            continue
        named = header and not holds_value(cells[0].strip())
        if is_comment(line):
            reason = "comment"
        elif named and _is_header(cells, header, layout):
            reason = "repeated header"
            if layout.moved is not None or trimmed(cells) != layout.header:
                yield _frame(rows, numbers, layout, tally)
                rows, numbers = [], []
                _follow_header(trimmed(cells), layout)
        elif named and (units := _unit_row(cells, layout)):
            reason = "title, units or comment"
            yield _frame(rows, numbers, layout, tally)
            rows, numbers, layout.units = [], [], units
        elif at >= len(lines) - 3 and is_total(cells) and not (rows and is_total(rows[-1])):
            reason = "totals"
        elif layout.moved is not None:
            fits = len(cells) > max(layout.moved) and _DIGIT.search(line)
            cells = _in_order(cells, layout.moved)
            reason = "" if fits else "too few cells"
        elif len(cells) < layout.least:
            reason = "too few cells"
        elif len(cells) > width and len(trimmed(cells)) > width:
            reason = "too many cells"
        else:
            reason = ""
        if reason:
            tally.add(reason, first + at, line)
        else:
            rows.append(cells if len(cells) == width else (cells + [""] * width)[:width])
            numbers.append(first + at)
    yield _frame(rows, numbers, layout, tally)


def _frame(rows: list[list[str]], numbers: list[int], layout: Layout, tally: SkipCounts) -> Frame:
    by_column = zip(*rows, strict=True) if rows else [()] * len(layout.names)
    places = layout.moved or range(len(layout.names))
    columns = {
        name: text_column(cells)
        for name, cells, place in zip(layout.names, by_column, places, strict=True)
        if place >= 0
    }
    lines = np.array(numbers, np.int64)
    return Frame(columns, lines, tally, frozenset(layout.commas), unit_row=layout.units)


def _in_order(cells: list[str], moved: list[int]) -> list[str]:
    return [cells[place] if 0 <= place < len(cells) else "" for place in moved]


def _join_quoted(lines: list[str], at: int, layout: Layout) -> str:
    """The row that starts at a line with an open quote. The lines it takes in become blank."""
    for end in range(at + 2, min(len(lines), at + _MAX_QUOTED_LINES) + 1):
        joined = " ".join(lines[at:end])
        if joined.count('"') % 2 == 0:
            # Two rows that each hold a stray quote (12" pipe) are not one row.
            complete = len(split(lines[end - 1].replace('"', ""), layout.separator))
            if len(split(joined, layout.separator)) == layout.fields > complete:
                lines[at + 1 : end] = [""] * (end - at - 1)
                return joined
            break
    return lines[at]


def _is_header(cells: list[str], header: set[str], layout: Layout) -> bool:
    """Whether these cells name the columns again, or at least half of them."""
    if any(holds_value(cell.strip()) for cell in cells[1:3]):
        return trimmed(cells) == layout.header
    names = {fold(name) for cell in trimmed(cells) for name in (cell, without_unit(cell))}
    known = sum(not names.isdisjoint({fold(cell), fold(without_unit(cell))}) for cell in header)
    if 2 * known >= len(header):
        return True
    # With a new name for each reading, it is known by its time and its width.
    timed = any(is_time_name(cell) and fold(cell) in names for cell in header)
    return timed and len(trimmed(cells)) == len(layout.header) and all(map(is_text, trimmed(cells)))


def _follow_header(cells: list[str], layout: Layout) -> None:
    """Take the order and the names of a later header. A new name is a new column."""
    first = [_spelling(cell) for cell in layout.header]
    if list(map(_spelling, cells)) == first and len(layout.names) == len(layout.text_bytes):
        layout.moved = None
    elif len(cells) > 1:
        # It is the first header's own names that had a group or an index column added.
        again = list(map(_spelling, cells)) == first
        names = layout.names[: len(layout.text_bytes)] if again else distinct(cells)
        places = {_spelling(name): place for place, name in enumerate(names)}
        known = set(map(_spelling, layout.names))
        fresh = [name for name in names if _spelling(name) not in known]
        layout.names = layout.names + fresh[: MAX_COLUMNS - len(layout.names)]
        layout.commas = layout.commas + (fresh if layout.commas else [])
        layout.moved = [places.get(_spelling(name), -1) for name in layout.names]


def _spelling(name: str) -> tuple[str, str]:
    """Equal for names that differ only in case and spacing. mW and MW differ in more."""
    return fold(name), split_unit(name).unit


def _unit_row(cells: list[str], layout: Layout) -> dict[str, str]:
    """The units in a later row of units. Only a log that began with one can have another."""
    if not layout.units or any(holds_value(cell.strip()) for cell in cells):
        return {}
    cells = _in_order(cells, layout.moved) if layout.moved else cells
    units = zip(layout.names, (cell.strip("()[] ") for cell in cells), strict=False)
    found = {name: unit for name, unit in units if is_unit(unit) and unit.lower() not in ALSO_WORDS}
    return layout.units | found if found else {}
