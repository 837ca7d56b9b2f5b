"""Reads the lines of serial monitors and spreadsheets that are not plain delimited rows.

A *wrapping* is text around a row: quotes around the whole line, `="20.5"` around a cell, or a
serial monitor's `14:05:00.123 -> ` in front. It is taken off before the row is parsed.
*Pairs* name each value, as in `temp=20.5 hum=40` or `temp:20.5,hum:40`, and need no header.
"""

import re
from collections.abc import Iterator, Sequence

from covey.logs.cells import SEPARATORS, holds_value, is_comment, is_text, split
from covey.logs.frame import SkipCounts
from covey.logs.json_records import Record
from covey.logs.names import distinct
from covey.logs.timestamps import is_timestamp

_QUOTED_LINE = re.compile(r'^"((?:[^"\n]|"")*)"$', re.MULTILINE)
_FORMULA = re.compile(r'(?<![^\n,;\t|])=(?="[^"\n]*"(?:[,;\t|]|$))', re.MULTILINE)
_ARROW = re.compile(r"^(\d[^>\n]{4,40}) -> (.*)$", re.MULTILINE)
_BETWEEN = " \t,;|&"
_WORD = r"[^\W\d][\w./()\[\]%°-]{0,60}"
# A key has spaces in it only after a mark; after a space, the word before it may be a unit.
_KEY = re.compile(
    rf"(?:(?:^|[,;\t|&]) {{0,8}}({_WORD}(?: {_WORD}){{0,3}})| ({_WORD})) {{0,8}}[:=]"
    r'( ?"[^"]{0,200}")?'
)
_LAST_EPOCH = re.compile(r" (\d{10,19})$")


def find_wrappings(text: bytes) -> list[str]:
    """The wrappings of a file's first lines, outermost first."""
    found = []
    for name, shows in (("quotes", _is_quoted), ("formulas", _has_formula), ("arrow", _has_arrow)):
        lines = [line for line in text.decode(errors="replace").split("\n") if line.strip()][-20:]
        if 2 * sum(map(shows, lines)) >= len(lines) > 0:
            found.append(name)
            text = unwrap(text, [name])
    return found


def unwrap(raw: bytes, wrappings: Sequence[str]) -> bytes:
    """The same number of lines, without their wrappings."""
    text = raw.decode(errors="replace")
    if "quotes" in wrappings:
        text = _QUOTED_LINE.sub(lambda match: match[1].replace('""', '"'), text)
    if "formulas" in wrappings:
        text = _FORMULA.sub("", text)
    if "arrow" in wrappings:
        text = _ARROW.sub(_time_as_a_cell, text)
    return text.encode()


def _is_quoted(line: str) -> bool:
    """A whole row is in quotes, and not one cell such as "20,5"."""
    match = _QUOTED_LINE.fullmatch(line)
    if match is None or holds_value(row := match[1].replace('""', '"')):
        return False
    return any(holds_value(cell.strip('=" ')) for cell in split(row, _separator(row)))


def _has_formula(line: str) -> bool:
    return _FORMULA.search(line) is not None


def _has_arrow(line: str) -> bool:
    match = _ARROW.fullmatch(line)
    return match is not None and is_timestamp(match[1])


def _time_as_a_cell(match: re.Match[str]) -> str:
    row = match[2].strip()
    separator = _separator(row)
    is_header = all(is_text(cell.strip()) for cell in split(row, separator))
    if is_header and not any(mark in row for mark in ":="):
        return f"time{separator}{row}"
    return f"{match[1]}{separator}{row}"


def _separator(row: str) -> str:
    return next((mark for mark in SEPARATORS if mark in row), "\t")


def is_pairs(text: bytes) -> bool:
    """Whether most of these lines, the last among them, are pairs with the same names."""
    lines = text.decode(errors="replace").split("\n")
    lines = [line for line in lines if line.strip() and not is_comment(line)][-20:]
    rows = [_pairs(line) for line in lines]
    keys = [tuple(row) for row in rows if row]
    if not any(rows[-2:]) or 2 * len(keys) <= len(rows):
        return False
    return len(set(keys)) < len(keys) or (len(rows) == 1 and len(keys[0]) > 1)


def pair_records(text: bytes, first: int, tally: SkipCounts) -> Iterator[Record]:
    for number, line in enumerate(text.decode(errors="replace").split("\n"), first):
        if not is_comment(line) and (row := _pairs(line)):
            yield number, row
        elif line.strip():
            tally.add("comment" if is_comment(line) else "no named readings", number, line)


def _pairs(line: str) -> dict[str, str]:
    """The line's values by name; empty if it has no reading, or has one with no name."""
    line = line.strip()
    epoch = _LAST_EPOCH.search(line[-21:])
    if epoch and not line[: -len(epoch[0])].rstrip().endswith((":", "=")):
        line = line[: -len(epoch[0])] + f" time={epoch[1]}"
    before, *parts = _KEY.split(line)
    keys = [spaced or word for spaced, word in zip(parts[::4], parts[1::4], strict=True)]
    values = [
        (quoted or bare).strip(_BETWEEN + '"')
        for quoted, bare in zip(parts[2::4], parts[3::4], strict=True)
    ]
    if all(map(is_text, filter(None, values))):
        return {}
    before = before.strip(_BETWEEN)
    ends = [mark.start() for mark in re.finditer(f"[{_BETWEEN}]|$", before[:100])]
    end = next((end for end in reversed(ends) if is_timestamp(before[:end])), 0)
    if any(map(holds_value, re.split(f"[{_BETWEEN}]+", before[end:]))):
        return {}
    if end:
        keys, values = ["time", *keys], [before[:end], *values]
    return dict(zip(distinct(keys), values, strict=True))
