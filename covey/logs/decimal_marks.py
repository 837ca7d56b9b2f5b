"""Settles whether 1.250 is a little over one or over a thousand, where a log's start does not.

A number such as 20.5 or 0,125 anywhere in the log shows its decimal mark. With none, the mark is
taken for a decimal one only if that is the custom, and its column never goes without it: in
950, 1.250, 1.300 it may well mark thousands.
"""

import re
from dataclasses import replace

import msgspec

from covey.errors import InputError
from covey.logs.cells import is_comment, split
from covey.logs.frame import Frame
from covey.logs.names import excerpt
from covey.logs.numbers import decimal_mark, number_body

_SHAPE = bytes.maketrans(b"012345678\1", b"9999999990")
_MARKED = re.compile(rb"[.,](?<!:\d\d.)(?<![ ;\t|\n]\d\d\.\d\d.)\d(?!\d?\.\d\d)")
"""A mark in a number, and not in a time or a date."""
_GROUPED = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_MILLIONS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})+")
_DOTTED_DATE = re.compile(r"\d\d?\.\d\d?\.(?:\d{4}|\d\d \d\d?:)")
_OTHER = {".": ",", ",": "."}


class MarkSigns(msgspec.Struct):
    """What a log's rows have shown of its decimal mark. Columns go by their positions."""

    separator: str
    shown: str = ""
    """The decimal mark, once it is certain."""
    taken: str = ""
    """The mark by which rows have been read while it was not."""
    grouped: dict[int, str] = {}
    """A cell like 1.250 from each column that has one."""
    unmarked: set[str] = set()
    """The columns that have a cell like 950, each after its sign."""
    millions: set[int] = set()
    dotted_dates: bool = False

    def may_change_with(self, text: bytes) -> bool:
        """A quick test, so that logs of whole numbers are read at full speed."""
        if self.grouped or self.separator == ",":
            return bool(self.grouped) or b'"' in text
        return (b"." in text or b"," in text) and _MARKED.search(text) is not None

    def add(self, text: bytes, least: int, whole: bool = True) -> None:
        """A line with under `least` cells, or that is not `whole`, may be torn."""
        shapes = text.replace(b"0.", b"\1.").replace(b"0,", b"\1,").translate(_SHAPE)
        votes = {".": 0, ",": 0}
        # Lines that differ only in their digits show the same.
        for raw in dict(zip(shapes.split(b"\n"), text.split(b"\n"), strict=True)).values():
            cells = split(line := raw.decode(errors="replace"), self.separator)
            if len(cells) >= least and not is_comment(line):
                for at, cell in enumerate(cells):
                    if mark := self._add_cell(at, cell.strip(), whole):
                        votes[mark] += 1
        if any(votes.values()) and whole:
            self.shown = max(votes, key=lambda mark: votes[mark])
        for at in self.millions.intersection(self.grouped):
            self.shown = self.shown or _OTHER[_mark_of(self.grouped[at])]

    def mark(self, names: list[str], place: str) -> str:
        """The decimal mark to read by, or "" if it makes no difference. Refuses one in doubt."""
        if not self.grouped or (self.shown and self.taken in ("", self.shown)):
            return self.shown
        marks = set(map(_mark_of, self.grouped.values()))
        for at, cell in self.grouped.items():
            mark, mixed = _mark_of(cell), f"{'-' * cell.startswith('-')}{at}" in self.unmarked
            if self.dotted_dates:
                usual = mark == ","
            else:
                usual = (mark == "." or self.separator == ";") and not mixed
            if self.shown or len(marks) > 1 or not usual:
                raise _ambiguous(place, cell, names[min(at, len(names) - 1)])
        self.taken = marks.pop()
        return self.taken

    def _add_cell(self, at: int, cell: str, whole: bool) -> str:
        """Returns the decimal mark that the cell shows, or ""."""
        body = number_body(cell)
        if _DOTTED_DATE.match(cell):
            self.dotted_dates = True
        elif body.isdigit():
            if 1 < len(body) <= 3 and whole:
                self.unmarked.add(f"{'-' * cell.startswith('-')}{at}")
        elif _MILLIONS.fullmatch(body):
            self.millions.add(at)
        elif _GROUPED.fullmatch(body) and (self.separator != "," or "," in body):
            self.grouped.setdefault(at, cell)
        elif body:
            return _shown_by(body)
        return ""


def with_decimal_mark(
    frame: Frame, column: str, stated: str | None, marks: dict[str, str], place: str
) -> Frame:
    """A frame of JSON or Parquet, with the mark of a column of text such as "20,5" settled.

    `marks` has the mark that each column has shown so far, and is added to.
    """
    cells = frame.columns.get(column)
    if frame.marks_known or cells is None or cells.dtype.kind != "S":
        return frame
    mark = stated or marks.get(column)
    if not mark and (b"," in (raw := cells.tobytes()) or b"." in raw):
        texts = frame.categories(column).texts
        if (mark := decimal_mark(texts)) == "?":
            cell = next(text for text in texts if decimal_mark([text]))
            raise _ambiguous(place, cell, column)
        marks[column] = mark
    return replace(frame, commas=frozenset([column] if mark == "," else []))


def _shown_by(body: str) -> str:
    last = max(".,", key=body.rfind)
    return last if body.count(last) == 1 else ""


def _mark_of(cell: str) -> str:
    return "," if "," in cell else "."


def _ambiguous(place: str, cell: str, column: str) -> InputError:
    return InputError(
        f'{place}: "{excerpt(cell)}" in "{excerpt(column)}" is ambiguous: '
        f"its {'comma' if ',' in cell else 'point'} could mark decimals or thousands",
        'Set data.decimal to "," or "." in the job, or pass --set data.decimal=,',
    )
