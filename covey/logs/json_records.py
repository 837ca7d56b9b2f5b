"""Reads JSON as columns named like "energy.power".

The records may be one to a line, in one long array, or in a table that was saved as one object.
"""

import codecs
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from covey.errors import InputError
from covey.logs.frame import Frame, SkipCounts, text_column
from covey.logs.limits import (
    MAX_COLUMNS,
    MAX_LINE_BYTES,
    MAX_NESTING,
    RECORD,
    line_too_long,
    too_deep,
    too_many_columns,
)
from covey.logs.numbers import decimal_mark, number_text
from covey.logs.text import BLOCK_BYTES, open_bytes, peek, read_bytes, to_utf8
from covey.logs.time_units import is_time_name

_FRAME_CELLS = 1 << 17
_MAX_TABLE_DEPTH = 3
_LONGEST_VECTOR = 4
"""With no time of their own, this few items are the axes of one reading."""
_MOST_IN_A_READING = 16
"""The same, in an object that has a time."""
_KEYED = re.compile(rb'\{\s*"(?:[^"\\]|\\.)*"\s*:')
_DOCUMENT = re.compile(rb'\s*(?:\[\s*\{\s*"|\{\s*\n\s*")')
_BETWEEN = re.compile(r"[\s\0,\[\]]*")

Row = dict[str, Any]
Record = tuple[int, Row]
"""A line's number, and its flattened values."""


def is_json_document(head: bytes) -> bool:
    """Whether the file is an array of records, or records that each span lines."""
    return _DOCUMENT.match(head) is not None


def is_json_lines(head: bytes) -> bool:
    lines = [line for line in head.split(b"\n")[:20] if line.strip()]
    return bool(lines) and 2 * sum(bool(_KEYED.search(line)) for line in lines) >= len(lines)


def is_one_table(path: Path, head: bytes, encoding: str) -> bool:
    """Whether the file is a single line, which holds many rows."""
    if not head.lstrip().startswith(b"{") or b"\n" in head.strip():
        return False
    raw = to_utf8(peek(path, 0, MAX_LINE_BYTES), encoding).strip()
    try:
        value = None if b"\n" in raw else decode(raw, str(path))
    except InputError:  # It is too deep. Lines that follow it may not be.
        return False
    return isinstance(value, dict) and _table_rows(value, alone=True) is not None


def decode(raw: bytes, place: str) -> Any:
    """The JSON value, or None if it is not JSON."""
    try:
        try:
            return msgspec.json.decode(raw)
        except msgspec.DecodeError:
            return json.loads(raw)  # Slower, but it takes NaN, as loggers write it.
    except ValueError:
        return None
    except RecursionError:
        raise too_deep(place) from None


def flatten(value: Any, place: str) -> dict[str, Any]:
    """A nested value as one level, with keys such as "energy.power" and "phases.0"."""
    flat: dict[str, Any] = {}

    def walk(inner: Any, prefix: str, depth: int) -> None:
        if depth > MAX_NESTING:
            raise too_deep(place)
        if len(inner) + len(flat) > MAX_COLUMNS:
            raise too_many_columns(place)
        for key, item in inner.items() if isinstance(inner, dict) else enumerate(inner):
            if isinstance(item, dict | list):
                walk(item, f"{prefix}{key}.", depth + 1)
            else:
                flat[f"{prefix}{key}"] = item

    walk(value, "", 1)
    return flat


def line_records(text: bytes, first: int, tally: SkipCounts) -> Iterator[Record]:
    for number, line in enumerate(text.split(b"\n"), first):
        # What comes before the record is a topic or a log prefix.
        start, end = line.find(b"{"), line.rfind(b"}")
        try:
            value = decode(line[start : end + 1], RECORD) if 0 <= start < end else None
            if value is None and (trailing := re.sub(rb",\s*(?=[}\]])", b"", line)) != line:
                value = decode(trailing, RECORD)
            if isinstance(value, dict) and not line.startswith((b"#", b"//")):
                yield number, flatten(value, RECORD)
            elif line.strip():
                tally.add("not a JSON record", number, line[:100].decode(errors="replace"))
        except InputError as error:
            tally.add(error.cause, number, line[:100].decode(errors="replace"))


def document_records(path: Path, encoding: str, tally: SkipCounts) -> Iterator[Record]:
    """The records of a JSON array or table. They are numbered from 1, in place of lines."""
    decoder, number = json.JSONDecoder(), 0
    text_of = codecs.getincrementaldecoder(encoding)(errors="replace")
    text, tables = "", True
    with open_bytes(path) as file:
        while raw := read_bytes(file, BLOCK_BYTES):
            text, at = (text + text_of.decode(raw)).lstrip("\ufeff"), 0
            try:
                while between := _BETWEEN.match(text, at):
                    at = between.end()
                    value, at = decoder.raw_decode(text, at)
                    if not isinstance(value, dict):
                        number += 1
                        continue
                    # The first value shows whether this is a file of rows, or of tables.
                    alone = not number and _BETWEEN.fullmatch(text, at) is not None
                    rows = _table_rows(value, alone) if tables else None
                    tables = tables and (number > 0 or rows is not None)
                    for row in rows or (value,):
                        number += 1
                        try:
                            yield number, flatten(row, RECORD)
                        except InputError as error:
                            tally.add(error.cause, number)
            except RecursionError:
                raise too_deep(str(path)) from None
            except ValueError:
                text = text[at:]
            if len(text) > MAX_LINE_BYTES:
                raise line_too_long(str(path))
    if text.strip():
        tally.add("not a JSON record, nor what follows", number + 1, text)


def record_frames(records: Iterator[Record], tally: SkipCounts, place: str) -> Iterator[Frame]:
    batch: list[Record] = []
    names: dict[str, Any] = {}
    for record in records:
        batch.append(record)
        names.update(record[1])
        if len(names) > MAX_COLUMNS:
            raise too_many_columns(place)
        if len(batch) * len(names) >= _FRAME_CELLS or len(batch) >= 4096:
            yield _frame(batch, list(names), tally)
            batch = []
    if batch:
        yield _frame(batch, list(names), tally)


def _frame(batch: list[Record], names: list[str], tally: SkipCounts) -> Frame:
    columns, commas = {}, set()
    for key in names:
        cells = [values.get(key) for _, values in batch]
        name = key.encode(errors="replace").decode()  # JSON can spell half a character.
        try:
            if not {str, bool}.isdisjoint(map(type, cells)):
                raise TypeError
            columns[name] = np.array(cells, np.float64)
        except (TypeError, OverflowError):
            texts = [_as_text(cell) for cell in cells]
            columns[name] = text_column(texts)
            if decimal_mark(texts[:50]) == ",":
                commas.add(name)
    lines = np.array([line for line, _ in batch])
    return Frame(columns, lines, tally, frozenset(commas), marks_known=False)


def _as_text(cell: Any) -> str:
    if isinstance(cell, str | bool):
        return str(cell)
    small = cell is not None and abs(cell) < 1e300
    return number_text(float(cell) if small else math.nan)


def _table_rows(value: Row, alone: bool) -> Iterator[Row] | None:
    """The rows of a table saved as one object, or None if the object is itself a row.

    `alone` says that the file holds nothing else.
    """
    plain = {key: item for key, item in value.items() if not isinstance(item, dict | list)}
    if len(plain) == len(value):
        return None
    shared = {key: item for key, item in plain.items() if not is_time_name(key)}
    has_time = len(shared) < len(plain)
    if has_time and not alone:
        return None
    most = _MOST_IN_A_READING if has_time else _LONGEST_VECTOR
    tables = [rows for rows in _tables(value, 1) if _is_timed(rows) or (alone and len(rows) > most)]
    if not tables:
        return None
    return (shared | row for row in max(tables, key=lambda rows: (_is_timed(rows), len(rows))))


def _is_timed(rows: list[Row]) -> bool:
    return any(map(is_time_name, rows[0]))


def _tables(value: Row, depth: int) -> Iterator[list[Row]]:
    names = value.get("columns")
    lists = {key: item for key, item in value.items() if isinstance(item, list) and item}
    objects = {key: item for key, item in value.items() if isinstance(item, dict) and item}
    for items in lists.values():
        if all(isinstance(item, dict) for item in items):
            yield items
        elif isinstance(names, list) and all(isinstance(item, list) for item in items):
            rows = [dict(zip(map(str, names), item, strict=False)) for item in items]
            index = lists.get("index", ())
            yield list(map(_indexed, index, rows)) if len(index) == len(rows) else rows
            return
    columns = {key: items for key, items in lists.items() if not isinstance(items[0], dict)}
    if len(columns) > 1 and len(set(map(len, columns.values()))) == 1:
        cells = zip(*columns.values(), strict=True)
        yield [dict(zip(columns, row, strict=True)) for row in cells]
    if objects and len(objects) == len(value):
        first = next(iter(objects.values()))
        if _is_index(objects):
            yield [_indexed(key, row) for key, row in objects.items()]
            return
        if _is_index(first) and all(item.keys() == first.keys() for item in objects.values()):
            by_column = not any(isinstance(item, dict) for item in first.values())
            if by_column or len(objects) > 1:
                yield [_indexed(at, {key: objects[key][at] for key in objects}) for at in first]
                return
    if depth < _MAX_TABLE_DEPTH:
        for inner in objects.values():
            yield from _tables(inner, depth + 1)


def _is_index(keys: Row) -> bool:
    return all(key[:1].isdigit() for key in keys)


def _indexed(key: Any, row: Row) -> Row:
    """The row, with its key as the time if that is longer than a row's number would be."""
    return {"time": key} | row if len(str(key)) > 8 else row
