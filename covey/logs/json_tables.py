"""Finds the rows of a table that was saved as one JSON object."""

from collections.abc import Iterator
from typing import Any

from covey.logs.time_names import is_time_name

Row = dict[str, Any]

_MAX_DEPTH = 3
_LONGEST_VECTOR = 4
"""With no time of their own, this few items are the axes of one reading."""
_MOST_IN_A_READING = 16
"""The same, in an object that has a time."""


def table_rows(value: Row, alone: bool) -> Iterator[Row] | None:
    """The rows, or None if the object is itself a row. `alone`: the file holds nothing else."""
    plain = {key: item for key, item in value.items() if not isinstance(item, dict | list)}
    shared = {key: item for key, item in plain.items() if not is_time_name(key)}
    has_time = len(shared) < len(plain)
    if has_time and not alone:
        return None
    most = _MOST_IN_A_READING if has_time else _LONGEST_VECTOR
    tables = [
        (timed, len(rows), rows)
        for rows in _tables(value, 1)
        if (timed := any(map(is_time_name, rows[0]))) or (alone and len(rows) > most)
    ]
    if not tables:
        return None
    return (shared | row for row in max(tables, key=lambda table: table[:2])[-1])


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
    if depth < _MAX_DEPTH:
        for inner in objects.values():
            yield from _tables(inner, depth + 1)


def _is_index(keys: Row) -> bool:
    return all(key[:1].isdigit() for key in keys)


def _indexed(key: Any, row: Row) -> Row:
    """The row, with its key as the time if that is longer than a row's number would be."""
    return {"time": key} | row if len(str(key)) > 8 else row
