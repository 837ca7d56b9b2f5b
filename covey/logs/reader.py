"""One log file as frames of timed rows. A reader's place can be saved, and taken up later."""

import copy
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from covey.errors import InputError
from covey.job.data import Data
from covey.logs import json_records, parquet
from covey.logs.clock import LogClock
from covey.logs.date_order import AmbiguousDates
from covey.logs.delimited import parse_block
from covey.logs.frame import Frame, SkipCounts, text_column
from covey.logs.layout import Layout, find_layout
from covey.logs.limits import PAST_A_LIMIT
from covey.logs.partitions import is_column, partitions_of
from covey.logs.text import (
    Block,
    NotText,
    count_lines,
    first_bytes,
    first_lines,
    log_encoding,
    read_blocks,
    to_utf8,
)

SAMPLE_ROWS = 200
UPLOAD_SUFFIX = ".covey.csv"
_FRAME_CELLS = 100_000
_WRAPPED_OR_PAIRS = re.compile(
    rb'=| -> |[^\d\s] ?: ?[-+\w]|[a-z_]\d+:[-\d ]|^"[^"\n]*(?:""[^"\n]*)*"$', re.M
)
"""Signs of wrapped lines or named values. `line_formats` is imported only for those."""

Format = Literal["delimited", "json lines", "json", "parquet"]


class Place(msgspec.Struct):
    """A reader's saved state: the log's format, layout and clock, and how far it has been read."""

    format: Format
    encoding: str
    layout: Layout | None = None
    """A delimited log has none if its lines name each value."""
    clock: LogClock | None = None
    timed: bool = False
    """Whether a clock has been looked for."""
    offset: int = 0
    line: int = 0
    rows: int = 0
    tally: SkipCounts = msgspec.field(default_factory=SkipCounts)
    units: dict[str, str] = {}
    wrappings: list[str] = []
    """What to take off each line before it is parsed."""


class Log:
    """Reads one log file as frames of timed rows, from its start or from a saved `Place`."""

    def __init__(self, path: Path, data: Data, place: Place | None = None) -> None:
        if path.name.lower().endswith(UPLOAD_SUFFIX):  # Covey wrote it, not the job's logger.
            data = Data(channels=data.channels, time=() if data.time == () else None, time_unit="s")
        self.path, self._data = path, data
        self.place = place or _identify(path, data)
        self.order_hint: str | None = None
        """The order of day and month in neighbouring logs, for if this one does not show it."""
        self.partitions = partitions_of(path)
        """The columns in the log's path. Set them if `path` is only a copy."""
        self._unfinished: Block | None = None

    def frames(self) -> Iterator[Frame]:
        """The whole lines after the reader's place. Save the place only once they end."""
        for frame in self._untimed():
            if timed := self._timed(frame):
                yield timed

    def last_line(self) -> Iterator[Frame]:
        """The last line, if it has no line end. Refuses a file whose every line is past a limit.

        Call it after `frames`, and save the place first: the line may still grow.
        """
        block, self._unfinished = self._unfinished, None
        for frame in self._parse(block) if block else ():
            if timed := self._timed(frame):
                yield timed
        for reason in () if self.place.rows else self.place.tally.skips:
            if reason.startswith(PAST_A_LIMIT):
                fix = "Write one row, or one flat JSON record, on each line."
                raise InputError(f"{self.path} has only {reason}", fix)

    def skip_to_last_block(self) -> None:
        """Pass over nearly all of a text file without parsing it."""
        place, waiting = self.place, None
        if place.format in ("delimited", "json lines"):
            for block in read_blocks(self.path, place.encoding, place.offset):
                if block.whole and waiting:
                    lines = count_lines(waiting.text)
                    place.offset = waiting.end
                    place.line, place.rows = place.line + lines, place.rows + lines
                waiting = block

    def _untimed(self) -> Iterator[Frame]:
        place, name = self.place, str(self.path)
        if place.format in ("parquet", "json"):
            records = json_records.document_records(self.path, place.encoding, place.tally)
            for frame in (
                parquet.parquet_frames(self.path, place.tally)
                if place.format == "parquet"
                else json_records.record_frames(records, place.tally, name)
            ):
                # These can't be entered in the middle, so they are read again from their start.
                if fresh := frame.select(frame.lines > place.line):
                    place.line = int(fresh.lines[-1])
                    yield fresh
            return
        for block in read_blocks(self.path, place.encoding, place.offset):
            if block.whole:
                yield from self._parse(block)
            else:
                self._unfinished = block

    def _parse(self, block: Block) -> Iterator[Frame]:
        place, text, first = self.place, block.text, self.place.line + 1
        lines = count_lines(text)
        for at, reason in block.skipped:
            place.tally.add(reason, first + at)
        text = _unwrapped(text, place.wrappings)
        if place.layout is None:
            if place.format == "delimited":
                from covey.logs.line_formats import pair_records

                records = pair_records(text, first, place.tally)
            else:
                records = json_records.line_records(text, first, place.tally)
            yield from json_records.record_frames(records, place.tally, str(self.path))
            place.offset, place.line = block.end, place.line + lines
            return
        if (preamble := place.layout.body_line - place.line) > 0:
            *above, text = text.split(b"\n", preamble)
            for number, line in enumerate(above, first):
                if number != place.layout.header_line and line.strip(b",;\t "):
                    place.tally.add(
                        "title, units or comment", number, line.decode(errors="replace")
                    )
            first += len(above)
        self._settle_decimal_mark(place.layout, text, block.whole)
        place.offset, place.line = block.end, place.line + lines
        most = 1 + _FRAME_CELLS // len(place.layout.names)
        if lines <= most:
            yield from parse_block(text, first, place.layout, place.tally, block.whole)
            return
        every = text.splitlines(keepends=True)
        for at in range(0, len(every), most):
            part = b"".join(every[at : at + most])
            yield from parse_block(part, first + at, place.layout, place.tally, block.whole)

    def _settle_decimal_mark(self, layout: Layout, text: bytes, whole: bool) -> None:
        signs, place = layout.signs, self.place
        if signs is None or not signs.may_change_with(text):
            return
        signs.add(text, layout.least, whole)
        if signs.grouped and not (signs.shown or signs.taken):
            # The first number in doubt. Any other line of the file may settle it.
            above = layout.body_line
            for block in read_blocks(self.path, place.encoding):
                rows = _unwrapped(block.text, place.wrappings).split(b"\n", above)
                above -= len(rows) - 1
                signs.add(rows[-1], layout.least, block.whole)
                if signs.shown:
                    break
        if mark := signs.mark(layout.names, str(self.path)):
            layout.take_mark(mark)
        if signs.shown:
            layout.signs = None

    def _timed(self, frame: Frame) -> Frame:
        place, name = self.place, str(self.path)
        if not len(frame):
            return frame
        if not place.timed:
            place.timed = True
            place.clock = LogClock.find(frame.head(SAMPLE_ROWS), self._data, name)
        elif (
            place.layout
            and place.clock
            and not frame.columns.keys() >= {*place.clock.columns.names}
        ):
            # A later header has renamed the time.
            place.clock = LogClock.find(frame.head(SAMPLE_ROWS), self._data, name) or place.clock
        if place.clock is not None:
            untallied = frame.head(len(frame))
            try:
                frame.times = place.clock.read(untallied, name)
            except AmbiguousDates as doubt:
                self._find_date_order(place.clock)
                if place.clock.order is None and self.order_hint in doubt.orders:
                    place.clock.order = self.order_hint
                frame.times = place.clock.read(untallied, name)
            if (untimed := ~np.isfinite(frame.times)).any():
                row = int(untimed.argmax())
                cell = frame.text(place.clock.columns.names[0])[row].decode(errors="replace")
                place.tally.add("no readable time", frame.lines[row], cell, int(untimed.sum()))
                frame = frame.select(~untimed)
        for key, value in self.partitions.items():
            if key not in frame.columns and is_column(key, self._data):
                frame.columns[key] = text_column([value]).repeat(len(frame))
        frame.missing, frame.units = self._data.missing, place.units
        place.rows += len(frame)
        return frame

    def _find_date_order(self, clock: LogClock) -> None:
        """Look further down the file for a date that can be read only one way."""
        ahead = Log(self.path, self._data, copy.deepcopy(self.place))
        if not any(map(clock.learn_date_order, ahead._untimed())) and ahead._unfinished:
            any(map(clock.learn_date_order, ahead._parse(ahead._unfinished)))


def _identify(path: Path, data: Data) -> Place:
    """The state of a reader that has seen the file's format and is at its start."""
    head = first_bytes(path)
    if not head.strip(b"\0\xef\xbb\xbf \r\n"):
        raise InputError(f"{path} is empty", "Has the logger written to it yet?")
    if head.startswith(parquet.MAGIC + b"\x15"):
        return Place("parquet", "utf-8")
    encoding = _encoding(path, head, data.encoding)
    text = to_utf8(head, encoding).replace(b"\r", b"\n")
    if json_records.is_json_document(text) or json_records.is_one_table(path, text, encoding):
        return Place("json", encoding)
    sample = first_lines(path, encoding)
    if json_records.is_json_lines(sample):
        return Place("json lines", encoding)
    place = Place("delimited", encoding)
    if _WRAPPED_OR_PAIRS.search(b"\n".join(sample.rstrip().rsplit(b"\n", 4)[-4:])):
        from covey.logs.line_formats import find_wrappings, is_pairs

        place.wrappings = find_wrappings(sample)
        if is_pairs(_unwrapped(sample, place.wrappings)):
            return place
    blocks = read_blocks(path, encoding, size=1 << 13)
    lines = (_unwrapped(block.text, place.wrappings) for block in blocks)
    place.layout = find_layout(lines, data, str(path))
    return place


def _encoding(path: Path, head: bytes, stated: str | None) -> str:
    try:
        return log_encoding(head, str(path), stated)
    except NotText:  # Unless it is one long line of junk that makes it seem so.
        lines = first_lines(path, "utf-8")
        if not lines or b"\n" in head[len(head) // 2 :]:
            raise
        return log_encoding(lines, str(path), stated)


def _unwrapped(text: bytes, wrappings: list[str]) -> bytes:
    if not wrappings:
        return text
    from covey.logs.line_formats import unwrap

    return unwrap(text, wrappings)
